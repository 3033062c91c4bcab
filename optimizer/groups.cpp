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

bool has_optimizer(const ParameterGroup& group) {
  return !std::holds_alternative<std::monostate>(group.optimizer);
}

// The group under Muon whose rest this one takes, with settings that follow from that one's.
std::optional<int> muon_group_behind(const Config& config, int group) {
  constexpr std::string_view kSuffix = ".adamw";
  const ParameterGroup& own = group_at(config, group);
  const std::string_view name = own.name;
  if (has_optimizer(own) || (name != kSuffix.substr(1) && (name == kSuffix || !name.ends_with(kSuffix))))
    return std::nullopt;
  const std::optional<int> behind =
      find_group(config, name.substr(0, name.size() - std::min(name.size(), kSuffix.size())));
  if (!behind || muon_group_behind(config, *behind)) return std::nullopt;
  const bool is_muon =
      chosen_or(group_at(config, *behind).optimizer, config.optimizer).type == OptimizerType::muon;
  return is_muon ? behind : std::nullopt;
}

// A named group that only inherits Muon also inherits what the unnamed one leaves its rest to.
std::optional<int> model_of_rest(const Config& config, int muon_group) {
  if (muon_group == 0 || has_optimizer(group_at(config, muon_group))) return std::nullopt;
  return find_group(config, "adamw");
}

OptimizerConfig overridden(OptimizerConfig optimizer, const ParameterGroup& group) {
  optimizer.lr = group.lr.value_or(optimizer.lr);
  optimizer.weight_decay = group.weight_decay.value_or(optimizer.weight_decay);
  optimizer.beta1 = group.beta1.value_or(optimizer.beta1);
  optimizer.beta2 = group.beta2.value_or(optimizer.beta2);
  optimizer.eps = group.eps.value_or(optimizer.eps);
  return optimizer;
}

OptimizerConfig optimizer_of_rest(const Config& config, int muon_group) {
  const ParameterGroup& behind = group_at(config, muon_group);
  const OptimizerConfig muon = chosen_or(behind.optimizer, config.optimizer);
  const std::optional<int> model = model_of_rest(config, muon_group);
  OptimizerConfig rest = model ? optimizer_of_group(config, *model)
                               : OptimizerConfig{muon, OptimizerType::adamw, muon.bias_correction};
  const std::optional<double> adamw_lr = muon_of(config, muon_group).adamw_lr;
  if (adamw_lr && (!model || adamw_lr != config.muon.adamw_lr)) rest.lr = *adamw_lr;
  return overridden(rest, behind);
}

StatePrecision state_of_group(const Config& config, int group) {
  if (const std::optional<StatePrecision> own = group_at(config, group).state) return *own;
  const std::optional<int> behind = muon_group_behind(config, group);
  if (!behind) return config.state;
  const std::optional<int> model = model_of_rest(config, *behind);
  return group_at(config, *behind).state.value_or(model ? state_of_group(config, *model) : config.state);
}

}  // namespace

OptimizerChoice choice_of_group(const Config& config, int group, const OptimizerChoice& given) {
  if (const std::optional<int> behind = muon_group_behind(config, group))
    return group_at(config, model_of_rest(config, *behind).value_or(group)).optimizer;
  return has_optimizer(group_at(config, group)) ? group_at(config, group).optimizer : given;
}

OptimizerConfig optimizer_of_group(const Config& config, int group) {
  const ParameterGroup& own = group_at(config, group);
  const std::optional<int> behind = muon_group_behind(config, group);
  OptimizerConfig optimizer = overridden(
      behind ? optimizer_of_rest(config, *behind) : chosen_or(own.optimizer, config.optimizer), own);
  if (optimizer.type == OptimizerType::muon) {
    optimizer.momentum = muon_of(config, group).momentum;
    optimizer.nesterov = muon_of(config, group).nesterov;
  }
  return optimizer;
}

GroupSettings settings_of_group(const Config& config, int group) {
  const ParameterGroup& own = group_at(config, group);
  return {own.name, optimizer_of_group(config, group), state_of_group(config, group), muon_of(config, group),
          own.split};
}

bool uses_muon(const Config& config) {
  for (int group = 0; group < group_count(config); ++group) {
    if (optimizer_of_group(config, group).type == OptimizerType::muon) return true;
  }
  return false;
}

std::optional<int> find_group(const Config& config, std::string_view name) {
  if (name.empty()) return 0;
  const auto group = std::ranges::find(config.groups, name, &ParameterGroup::name);
  if (group == config.groups.end()) return std::nullopt;
  return 1 + static_cast<int>(group - config.groups.begin());
}

int group_index(const Config& config, const std::string& name, std::string_view what) {
  const std::optional<int> group = find_group(config, name);
  if (!group) fail("{}: Config::groups has no group {}", what, quote(name));
  return *group;
}

std::string adamw_group_name(const std::string& muon_group) {
  return muon_group.empty() ? "adamw" : muon_group + ".adamw";
}

void complete_groups(Config& config) {
  for (int group = 0; group < group_count(config); ++group) {
    const OptimizerConfig optimizer = optimizer_of_group(config, group);
    if (optimizer.type == OptimizerType::muon) {
      const std::string name = adamw_group_name(group_at(config, group).name);
      if (!find_group(config, name)) config.groups.push_back({name});
      if (optimizer_of_group(config, group_index(config, name, "Muon")).type != OptimizerType::muon) continue;
      fail<ConfigError>(
          "group {} holds the parameters that Muon cannot update, such as biases and embeddings, so it needs "
          "another optimizer, such as AdamW",
          quote(name));
    }
    const ParameterGroup& given = group_at(config, group);
    if (!has_optimizer(given) || std::holds_alternative<OptimizerConfig>(given.optimizer)) continue;
    ParameterGroup& own = config.groups[group - 1];
    own.lr = optimizer.lr;
    own.weight_decay = optimizer.weight_decay;
    own.beta1 = optimizer.beta1;
    own.beta2 = optimizer.beta2;
    own.eps = optimizer.eps;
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
