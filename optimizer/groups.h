// What a Config's groups come to. They go by number: 0 for the unnamed one, then those of Config::groups.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fp8opt/config.h"

namespace fp8opt::detail {

struct GroupSettings {
  std::string name;
  OptimizerConfig optimizer;  // Muon's has its momentum; a rule's or a subclass's has only hyperparameters
  StatePrecision state;
  MuonConfig muon;
  std::vector<std::int64_t> split;

  bool is_muon() const { return optimizer.type == OptimizerType::muon; }
};

inline int group_count(const Config& config) { return 1 + static_cast<int>(config.groups.size()); }
GroupSettings settings_of_group(const Config& config, int group);
// Its `optimizer` alone, which allocates nothing.
OptimizerConfig optimizer_of_group(const Config& config, int group);

// The rule or subclass that it has, if any. `given` stands for Config::optimizer.
OptimizerChoice choice_of_group(const Config& config, int group, const OptimizerChoice& given);
bool uses_muon(const Config& config);

std::optional<int> find_group(const Config& config, std::string_view name);
// Throws ArgumentError, starting with `what`, if there is none.
int group_index(const Config& config, const std::string& name, std::string_view what);

// The group that has what a group under Muon leaves to AdamW.
std::string adamw_group_name(const std::string& muon_group);

// Adds those groups, with only their names, and writes out the hyperparameters that rules and subclasses
// bring, so that to_json has them. Doing it again changes nothing.
void complete_groups(Config& config);

// The group of a parameter with these names, which has asked for `named`, or for none with 0. The groups are
// complete.
int choose_group(const Config& config, int named, const std::vector<std::string>& names,
                 const std::vector<std::int64_t>& whole_shape);

}  // namespace fp8opt::detail
