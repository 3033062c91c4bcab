#include "python/native/groups.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/text.h"
#include "optimizer/algorithm.h"
#include "optimizer/groups.h"
#include "runtime/config/names.h"
#include "runtime/state/step_state.h"

namespace fp8opt::python {
namespace {

// A group without momentum beside one with it still has the slot, so `momentum` is the largest of all.
OptimizerConfig optimizer_of(const Group& group, double momentum, bool bias_correction) {
  const auto& [rule, values, own_correction, form] = group;
  OptimizerConfig optimizer{hyperparameters_from(values), OptimizerType::sgd,
                            own_correction.value_or(bias_correction)};
  if (rule == "momentum" || rule == "nesterov") {
    optimizer.momentum = momentum;
    optimizer.nesterov = rule == "nesterov";
  } else {
    optimizer.type = detail::kOptimizerNames.find(rule).value();
  }
  return optimizer;
}

// With its name, and what its last part says.
ParameterGroup formed(std::size_t number, const Group& group) {
  const auto& [rule, values, own_correction, form] = group;
  if (form.empty()) return {.name = std::to_string(number)};
  const std::string document =
      fmt::format(R"({{"fp8opt": {{"groups": [{{"name": "{}", "optimizer": {{"type": "{}"}}, {}]}}}})",
                  number, rule == "muon" ? rule : "adamw", form.substr(1));
  ParameterGroup read = ResolvedConfig::from_json(document).config.groups.at(0);
  if (read.muon) read.muon->momentum = hyperparameters_from(values).beta1;
  return read;
}

nb::dict describe_muon(const MuonConfig& muon) {
  nb::dict result;
  result["scaling"] = std::string(detail::kMuonScalingNames.name(muon.scaling));
  result["extra_scale"] = muon.extra_scale;
  result["coefficients"] = std::string(detail::kMuonCoefficientNames.name(muon.coefficients));
  result["own_coefficients"] = muon.own_coefficients;
  result["steps"] = muon.steps;
  result["eps"] = muon.eps;
  result["fp32_products"] = muon.fp32_products;
  return result;
}

}  // namespace

Hyperparameters hyperparameters_from(const Values& values) {
  return {values[0], values[1], values[2], values[3], values[4]};
}

Values values_of(const Hyperparameters& hyperparameters) {
  const auto& [lr, weight_decay, beta1, beta2, eps] = hyperparameters;
  return {lr, weight_decay, beta1, beta2, eps};
}

void check_group(std::size_t number, const Group& group) {
  detail::check_hyperparameters(hyperparameters_from(std::get<Values>(group)), number);
  formed(number, group);
}

std::size_t set_groups(Config& config, const std::vector<Group>& groups) {
  double momentum = 0;
  for (const Group& group : groups)
    momentum = std::max(momentum, hyperparameters_from(std::get<Values>(group)).beta1);
  config.groups.clear();
  for (std::size_t number = 0; number < groups.size(); ++number) {
    const OptimizerConfig own = optimizer_of(groups[number], momentum, config.optimizer.bias_correction);
    ParameterGroup& group = config.groups.emplace_back(formed(number, groups[number]));
    group.lr = own.lr;
    group.weight_decay = own.weight_decay;
    group.optimizer = own;
  }
  const ParameterGroup first = config.groups.at(0);
  config.groups.erase(config.groups.begin());
  const double configured_lr = config.optimizer.lr;
  config.optimizer = std::get<OptimizerConfig>(first.optimizer);
  if (config.schedule.type != ScheduleType::constant)
    config.optimizer.lr = configured_lr;  // it scales by that
  config.muon = first.muon.value_or(MuonConfig{});
  if (!first.state && first.split.empty()) return 0;
  config.groups.push_back(first);
  return config.groups.size();
}

nb::list describe_groups(Config config) {
  const std::size_t written = config.groups.size();
  detail::complete_groups(config);
  nb::list all;
  for (int number = 0; number < detail::group_count(config); ++number) {
    const detail::GroupSettings settings = detail::settings_of_group(config, number);
    const ParameterGroup own = number == 0 ? ParameterGroup{} : config.groups[number - 1];
    nb::dict group;
    group["name"] = settings.name;
    group["needs_naming"] = number != 0 && static_cast<std::size_t>(number) <= written &&
                            own.patterns.empty() && !own.min_dims && !own.max_dims;
    group["optimizer"] = std::string(detail::kOptimizerNames.name(settings.optimizer.type));
    group["values"] = values_of(detail::hyperparameters_of(settings.optimizer));
    group["nesterov"] = settings.optimizer.nesterov;
    group["bias_correction"] = settings.optimizer.bias_correction;
    const bool has_state = own.state || settings.state != config.state;
    group["state"] = has_state ? std::string(detail::kStateNames.name(settings.state)) : "";
    group["split"] = settings.split;
    group["muon"] = describe_muon(settings.muon);
    group["leaves_to"] = settings.is_muon()
                             ? detail::group_index(config, detail::adamw_group_name(settings.name), "Muon")
                             : -1;
    all.append(group);
  }
  return all;
}

std::vector<int> choose_groups(const std::string& settings,
                               const std::vector<std::tuple<int, std::string, Shape>>& parameters) {
  Config config = ResolvedConfig::from_json(settings).config;
  detail::complete_groups(config);
  std::vector<int> chosen;
  chosen.reserve(parameters.size());
  for (const auto& [named, name, shape] : parameters)
    chosen.push_back(detail::choose_group(config, named, {name}, shape));
  return chosen;
}

}  // namespace fp8opt::python
