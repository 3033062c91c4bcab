#include "optimizer/groups.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/text.h"
#include "fp8opt/optimizer.h"
#include "optimizer/matrices.h"

namespace fp8opt::detail {
namespace {

OptimizerConfig chosen_or(const OptimizerChoice& choice, const OptimizerConfig& otherwise) {
  if (const auto* built_in = std::get_if<OptimizerConfig>(&choice)) return *built_in;
  if (const auto* rule = std::get_if<Rule>(&choice)) return {rule->hyperparameters};
  const auto* subclass = std::get_if<std::shared_ptr<Optimizer>>(&choice);
  return subclass != nullptr && *subclass ? OptimizerConfig{(*subclass)->hyperparameters()} : otherwise;
}

const ParameterGroup& group_at(const Config& config, int group) {
  static const ParameterGroup kUnnamed;
  return group == 0 ? kUnnamed : config.groups.at(group - 1);
}

const MuonConfig& muon_of(const Config& config, int group) {
  const std::optional<MuonConfig>& own = group_at(config, group).muon;
  return own ? *own : config.muon;
}

bool any_match(const std::vector<std::string>& patterns, const std::vector<std::string>& names) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return std::ranges::any_of(
        names, [&](const std::string& name) { return fnmatch(pattern.c_str(), name.c_str(), 0) == 0; });
  });
}

bool selects(const ParameterGroup& group, const std::vector<std::string>& names, int dims) {
  if (group.patterns.empty() && !group.min_dims && !group.max_dims) return false;
  return dims >= group.min_dims.value_or(dims) && dims <= group.max_dims.value_or(dims) &&
         (group.patterns.empty() || any_match(group.patterns, names));
}

// A group of that name which the configuration already has keeps what it sets.
void add_adamw_group(Config& config, int group) {
  const GroupSettings settings = settings_of_group(config, group);
  OptimizerConfig adamw{settings.optimizer, OptimizerType::adamw, settings.optimizer.bias_correction};
  if (!group_at(config, group).lr) adamw.lr = settings.muon.adamw_lr.value_or(adamw.lr);

  const std::string name = adamw_group_name(settings.name);
  auto twin = std::ranges::find(config.groups, name, &ParameterGroup::name);
  if (twin == config.groups.end()) {
    const std::optional<StatePrecision> state = group_at(config, group).state;
    twin = config.groups.insert(twin, {.name = name, .state = state});
  }
  if (std::holds_alternative<std::monostate>(twin->optimizer)) twin->optimizer = adamw;
  if (chosen_or(twin->optimizer, adamw).type == OptimizerType::muon) {
    fail<ConfigError>("group {} takes what Muon leaves, so it needs another optimizer", quote(name));
  }
}

}  // namespace

OptimizerConfig optimizer_of_group(const Config& config, int group) {
  const ParameterGroup& own = group_at(config, group);
  OptimizerConfig optimizer = chosen_or(own.optimizer, config.optimizer);
  optimizer.lr = own.lr.value_or(optimizer.lr);
  optimizer.weight_decay = own.weight_decay.value_or(optimizer.weight_decay);
  optimizer.beta1 = own.beta1.value_or(optimizer.beta1);
  optimizer.beta2 = own.beta2.value_or(optimizer.beta2);
  optimizer.eps = own.eps.value_or(optimizer.eps);
  if (optimizer.type == OptimizerType::muon) {
    optimizer.momentum = muon_of(config, group).momentum;
    optimizer.nesterov = muon_of(config, group).nesterov;
  }
  return optimizer;
}

GroupSettings settings_of_group(const Config& config, int group) {
  const ParameterGroup& own = group_at(config, group);
  return {own.name, optimizer_of_group(config, group), own.state.value_or(config.state),
          muon_of(config, group), own.split};
}

bool uses_muon(const Config& config) {
  for (int group = 0; group < group_count(config); ++group) {
    if (optimizer_of_group(config, group).type == OptimizerType::muon) return true;
  }
  return false;
}

int group_index(const Config& config, const std::string& name, std::string_view what) {
  if (name.empty()) return 0;
  const auto group = std::ranges::find(config.groups, name, &ParameterGroup::name);
  if (group == config.groups.end()) fail("{}: Config::groups has no group {}", what, quote(name));
  return 1 + static_cast<int>(group - config.groups.begin());
}

std::string adamw_group_name(const std::string& muon_group) {
  return muon_group.empty() ? "adamw" : muon_group + ".adamw";
}

void complete_groups(Config& config) {
  // Shorter names first, so that the group which takes another's rest is not itself taken for one of Muon's.
  std::vector<int> groups(group_count(config));
  for (int group = 0; group < std::ssize(groups); ++group) groups[group] = group;
  std::ranges::stable_sort(groups, {}, [&](int group) { return group_at(config, group).name.size(); });
  for (const int group : groups) {
    const GroupSettings settings = settings_of_group(config, group);
    if (settings.is_muon()) add_adamw_group(config, group);
    if (group == 0) continue;
    ParameterGroup& own = config.groups[group - 1];
    if (std::holds_alternative<std::monostate>(own.optimizer) ||
        std::holds_alternative<OptimizerConfig>(own.optimizer)) {
      continue;
    }
    own.lr = settings.optimizer.lr;
    own.weight_decay = settings.optimizer.weight_decay;
    own.beta1 = settings.optimizer.beta1;
    own.beta2 = settings.optimizer.beta2;
    own.eps = settings.optimizer.eps;
  }
}

int choose_group(const Config& config, int named, const std::vector<std::string>& names,
                 const std::vector<std::int64_t>& whole_shape) {
  int group = named;
  for (int candidate = 1; group == 0 && candidate < group_count(config); ++candidate) {
    if (selects(config.groups[candidate - 1], names, static_cast<int>(whole_shape.size()))) group = candidate;
  }
  if (optimizer_of_group(config, group).type != OptimizerType::muon) return group;
  if (matrices_in(whole_shape) && !any_match(muon_of(config, group).adamw_patterns, names)) return group;
  return group_index(config, adamw_group_name(group_at(config, group).name), "Muon");
}

}  // namespace fp8opt::detail
