#include "runtime/resume/settings.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.h"
#include "optimizer/muon/iteration.h"
#include "runtime/config/fields.h"

namespace fp8opt::detail {
namespace {

OptimizerConfig with_rates_of(const OptimizerConfig& configured, const OptimizerConfig& saved) {
  return saved.type == configured.type ? saved : configured;
}

// Which parameters Muon takes, and how precise its products are, stay as configured.
MuonConfig with_update_of(const MuonConfig& configured, MuonConfig saved) {
  saved.adamw_patterns = configured.adamw_patterns;
  saved.fp32_products = configured.fp32_products;
  return saved;
}

// Its kind of optimizer, its members and its state stay as configured.
void take_trajectory(ParameterGroup& group, const MuonConfig& configured_muon, const ParameterGroup& theirs,
                     const Config& saved) {
  group.lr = theirs.lr;
  group.weight_decay = theirs.weight_decay;
  group.beta1 = theirs.beta1;
  group.beta2 = theirs.beta2;
  group.eps = theirs.eps;
  group.split = theirs.split;
  if (group.muon || theirs.muon)
    group.muon = with_update_of(group.muon.value_or(configured_muon), theirs.muon.value_or(saved.muon));
  if (auto* own = std::get_if<OptimizerConfig>(&group.optimizer)) {
    const auto* their_own = std::get_if<OptimizerConfig>(&theirs.optimizer);
    *own = with_rates_of(*own, their_own != nullptr ? *their_own : saved.optimizer);
  }
}

}  // namespace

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

std::string variant_text(GroupSettings own, GroupSettings other) {
  if (!own.is_muon()) return own.optimizer.nesterov ? " and Nesterov momentum" : "";
  other.muon = with_update_of(own.muon, other.muon);
  other.muon.momentum = own.muon.momentum;
  other.muon.adamw_lr = own.muon.adamw_lr;
  if (coefficients_of(own.muon) == coefficients_of(other.muon)) {
    other.muon.coefficients = own.muon.coefficients;
    other.muon.own_coefficients = own.muon.own_coefficients;
    other.muon.steps = own.muon.steps;
  }
  std::string text;
  const std::vector<Field> others = fields_of(other.muon, true);
  const std::vector<Field> owns = fields_of(own.muon, true);
  for (std::size_t index = 0; index < owns.size(); ++index) {
    if (owns[index].text() != others[index].text())
      text += fmt::format(" and {} {}", owns[index].name, owns[index].text());
  }
  if (own.split != other.split) text += fmt::format(" and split [{}]", fmt::join(own.split, ", "));
  return printable(text);
}

void plan_decay(ScheduleConfig& saved, const ScheduleConfig& configured, std::int64_t applied) {
  if (saved.type != ScheduleType::warmup_stable_decay || configured.type != saved.type) return;
  if (saved.total_steps != 0 || configured.total_steps == 0) return;
  const std::int64_t counted = saved.steps_before + std::max<std::int64_t>(applied - saved.stage_start, 0);
  const std::int64_t left = configured.total_steps - std::max(counted, saved.warmup_steps);
  if (left <= 0) {
    fail<CheckpointError>(
        "the configured schedule ends after {} steps, which leaves none to decay in after {} steps of warmup "
        "and training; raise schedule.total_steps",
        configured.total_steps, std::max(counted, saved.warmup_steps));
  }
  saved.total_steps = configured.total_steps;
  saved.decay_steps = std::min(configured.decay_steps, left);
  saved.decay_shape = configured.decay_shape;
}

Config with_trajectory_of(Config configured, const Config& saved) {
  configured.optimizer = with_rates_of(configured.optimizer, saved.optimizer);
  if (uses_muon(saved)) configured.muon = with_update_of(configured.muon, saved.muon);
  for (int index = 1; index < group_count(configured); ++index) {
    ParameterGroup& group = configured.groups[index - 1];
    const std::optional<int> found = find_group(saved, group.name);
    if (found && optimizer_of_group(saved, *found).type == optimizer_of_group(configured, index).type)
      take_trajectory(group, configured.muon, saved.groups[*found - 1], saved);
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
