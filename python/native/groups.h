// Between PyTorch's parameter groups and the library's.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "fp8opt/config.h"
#include "python/native/memory.h"

namespace fp8opt::python {

using Shape = std::vector<std::int64_t>;

// The rate, the decay, both betas and eps.
using Values = std::array<double, 5>;
Hyperparameters hyperparameters_from(const Values& values);
Values values_of(const Hyperparameters& hyperparameters);

// A built-in optimizer's name, where SGD has "momentum" and "nesterov" too; its values; its own bias
// correction; and its "state", "muon" and "split" as a configuration has them, or nothing.
using Group = std::tuple<std::string, Values, std::optional<bool>, std::string>;

// Throws ConfigError for a setting out of range.
void check_group(std::size_t number, const Group& group);

// Replaces the configuration's optimizer and groups. Each group keeps its number, and the first is the
// unnamed one, whose rate the reports give. That one cannot have a state or a split, so for those its
// parameters go to a copy of it. Returns the number of the group that has them.
std::size_t set_groups(Config& config, const std::vector<Group>& groups);

// For the settings of a file: what each group comes to, with those that take what Muon leaves.
nb::list describe_groups(Config config);

// The number in that list of each parameter, given as the number that it asks for, its name and its shape.
std::vector<int> choose_groups(const std::string& settings,
                               const std::vector<std::tuple<int, std::string, Shape>>& parameters);

}  // namespace fp8opt::python
