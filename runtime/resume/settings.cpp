#include "runtime/resume/settings.h"

#include <algorithm>

#include "runtime/config/fields.h"

namespace fp8opt::detail {

std::vector<SettingChange> compare_settings(Config first, Config second) {
  const std::vector<Field> firsts = fields_of(first);
  const std::vector<Field> seconds = fields_of(second);
  std::vector<SettingChange> changes;
  for (std::size_t index = 0; index < firsts.size(); ++index) {
    SettingChange change{std::string(firsts[index].name), firsts[index].text(), seconds[index].text()};
    const bool in_effect = firsts[index].in_effect || seconds[index].in_effect;
    if (in_effect && change.first != change.second) changes.push_back(std::move(change));
  }
  return changes;
}

DType training_type(const Recipe& recipe, const std::set<DType>& weight_types) {
  if (recipe.dtype() != DType::f32) return recipe.dtype();
  if (weight_types.contains(DType::f16)) return DType::f16;
  return weight_types.contains(DType::bf16) ? DType::bf16 : DType::f32;
}

bool asks_for_another_scaler(const LossScaleConfig& configured, const LossScaleConfig& saved) {
  return configured.dynamic != saved.dynamic && (configured.dynamic || configured.initial != 1);
}

bool clip_alike(const Config& first, const Config& second) {
  return (first.gradients == GradientMode::released) == (second.gradients == GradientMode::released);
}

Config with_trajectory_of(Config configured, const Config& saved) {
  configured.optimizer = saved.optimizer;
  for (ParameterGroup& group : configured.groups) {
    const auto found = std::ranges::find(saved.groups, group.name, &ParameterGroup::name);
    if (found != saved.groups.end()) group = *found;
  }
  configured.schedule = saved.schedule;
  configured.loss_scale = saved.loss_scale;
  if (clip_alike(configured, saved)) {
    configured.gradient_clipping = saved.gradient_clipping;
    configured.tensor_clipping = saved.tensor_clipping;
  }
  configured.seed = saved.seed;
  // The length of the amax history is a matter of memory, like the state's precision.
  configured.delayed_scaling.margin = saved.delayed_scaling.margin;
  configured.delayed_scaling.most_recent = saved.delayed_scaling.most_recent;
  return configured;
}

}  // namespace fp8opt::detail
