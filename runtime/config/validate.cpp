#include <fmt/ranges.h>

#include <climits>
#include <set>

#include "base/require.h"
#include "base/spelling.h"
#include "fp8opt/config.h"
#include "fp8opt/detail/tensor/format.h"
#include "runtime/config/names.h"

namespace fp8opt {
namespace detail {
namespace {

constexpr std::int64_t kMaxHistory = 1'000'000;
// These keep to_json's text within what from_json reads.
constexpr std::size_t kMaxGroups = 4096;
constexpr std::size_t kMaxNameBytes = 256;

template <class Enum, std::size_t Count>
void require_named(std::string_view setting, Enum value, const EnumNames<Enum, Count>& names) {
  const auto index = static_cast<std::size_t>(value);
  require(index < Count, setting, index, fmt::format("one of {}", fmt::join(names.names, ", ")));
}

void check(const OptimizerConfig& optimizer) {
  require_named("optimizer.type", optimizer.type, kOptimizerNames);
  require_not_negative("optimizer.lr", optimizer.lr);
  require_not_negative("optimizer.weight_decay", optimizer.weight_decay);
  require_below_one("optimizer.beta1", optimizer.beta1);
  require_below_one("optimizer.beta2", optimizer.beta2);
  require_positive("optimizer.eps", optimizer.eps);
  require_below_one("optimizer.momentum", optimizer.momentum);
  if (optimizer.type == OptimizerType::sgd && optimizer.nesterov) {
    require(optimizer.momentum > 0, "optimizer.momentum", optimizer.momentum, "positive with nesterov");
  }
}

void check(const std::vector<ParameterGroup>& groups) {
  require(groups.size() <= kMaxGroups, "the number of groups", groups.size(),
          fmt::format("at most {}", kMaxGroups));
  std::set<std::string_view> seen;
  for (const ParameterGroup& group : groups) {
    const std::string name = excerpt(group.name);
    const std::string setting = fmt::format("groups[{}].name", seen.size());
    require(!group.name.empty() && printable(group.name) == group.name, setting, name,
            "printable and not empty");
    require(group.name.size() <= kMaxNameBytes, setting, name,
            fmt::format("at most {} bytes", kMaxNameBytes));
    require(seen.insert(group.name).second, setting, name, "unique");
    if (group.lr) require_not_negative("lr of group " + name, *group.lr);
    if (group.weight_decay) require_not_negative("weight_decay of group " + name, *group.weight_decay);
  }
}

void check_ranges(const ScheduleConfig& schedule) {
  require_named("schedule.type", schedule.type, kScheduleNames);
  require_steps("schedule.steps_before", schedule.steps_before, 0);
  require_steps("schedule.warmup_steps", schedule.warmup_steps, 1);
  require_steps("schedule.total_steps", schedule.total_steps, 0);
  require_not_negative("schedule.min_lr", schedule.min_lr);
  require_not_negative("schedule.max_lr", schedule.max_lr);
  require_not_negative("schedule.warmup_min_ratio", schedule.warmup_min_ratio);
  require_not_negative("schedule.cosine_min_ratio", schedule.cosine_min_ratio);
  require_steps("schedule.step_size", schedule.step_size, 0);
  require_between("schedule.rising_stairs", schedule.rising_stairs, 0, INT_MAX);
  require_between("schedule.falling_stairs", schedule.falling_stairs, 0, INT_MAX);
  require_not_negative("schedule.step_rate", schedule.step_rate);
  require_below_one("schedule.min_momentum", schedule.min_momentum);
  require_below_one("schedule.max_momentum", schedule.max_momentum);
  require_not_negative("schedule.momentum_step_rate", schedule.momentum_step_rate);
  require_steps("schedule.stage", schedule.stage, 1);
  require_steps("schedule.stage_start", schedule.stage_start, 0);
}

void check(const ScheduleConfig& schedule) {
  check_ranges(schedule);
  switch (schedule.type) {
    case ScheduleType::warmup_decay:
    case ScheduleType::warmup_cosine: require_steps("schedule.total_steps", schedule.total_steps, 1); break;
    case ScheduleType::one_cycle:
      require_steps("schedule.total_steps", schedule.total_steps, schedule.warmup_steps);
      break;
    case ScheduleType::range_test:
      require_steps("schedule.step_size", schedule.step_size, 1);
      require_positive("schedule.min_lr", schedule.min_lr);
      break;
    default: break;
  }
}

void check(const LossScaleConfig& scale) {
  require_positive("loss_scale.initial", scale.initial);
  require_positive("loss_scale.min", scale.min);
  require_positive("loss_scale.max", scale.max);
  require(scale.factor > 1 && scale.factor <= FLT_MAX, "loss_scale.factor", scale.factor,
          "finite and above 1");
  require_steps("loss_scale.window", scale.window, 1);
  require(scale.hysteresis >= 1, "loss_scale.hysteresis", scale.hysteresis, "at least 1");
  if (!scale.dynamic) return;
  require(scale.min <= scale.initial && scale.initial <= scale.max, "loss_scale.initial", scale.initial,
          fmt::format("from loss_scale.min ({}) to loss_scale.max ({})", scale.min, scale.max));
}

void check(const BatchSizes& batch) {
  if (batch.total) require_between("batch.total", *batch.total, 1, INT_MAX);
  if (batch.micro) require_between("batch.micro", *batch.micro, 1, INT_MAX);
  if (batch.accumulation_steps)
    require_between("batch.accumulation_steps", *batch.accumulation_steps, 1, INT_MAX);
  const std::int64_t per_rank = batch.micro.value_or(1) * batch.accumulation_steps.value_or(1);
  require_between("the micro-batch times the accumulation steps", per_rank, 1, INT_MAX);
  if (!batch.total) return;
  require(*batch.total % per_rank == 0, "batch.total", *batch.total,
          fmt::format("a multiple of the micro-batch times the accumulation steps ({})", per_rank));
}

void check_communication(DType dtype) {
  const bool wide = dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
  require(wide || dtype == DType::e4m3 || dtype == DType::e5m2, "communication_dtype", name_of(dtype),
          "f32, f16, bf16, e4m3 or e5m2");
}

void check_gradients(const Config& config) {
  require_named("gradients", config.gradients, kGradientModeNames);
  const DType held = config.held_dtype;
  require(held == DType::f32 || held == DType::f16 || held == DType::bf16 || held == DType::e4m3,
          "held_dtype", name_of(held), "f32, f16, bf16 or e4m3");
  const double multiple = config.tensor_clipping;
  require(multiple == 0 || (multiple > 1 && multiple <= FLT_MAX), "tensor_clipping", multiple,
          "0, or finite and above 1");
  if (config.gradients != GradientMode::released) {
    require(multiple == 0, "tensor_clipping", multiple,
            "0 unless gradients are released; gradient_clipping clips the others");
    return;
  }
  require(config.gradient_clipping == 0, "gradient_clipping", config.gradient_clipping,
          "0 when gradients are released, since updates begin before the global norm is known; "
          "set tensor_clipping, or hold the gradients");
  const std::int64_t micro_batches = config.batch.accumulation_steps.value_or(1);
  require(micro_batches == 1, "batch.accumulation_steps", micro_batches,
          "1 when gradients are released, since nothing adds them up; hold them instead");
}

}  // namespace
}  // namespace detail

void Config::validate() const {
  detail::check(optimizer);
  detail::check(groups);
  detail::check(schedule);
  detail::check(loss_scale);
  detail::require_not_negative("gradient_clipping", gradient_clipping);
  detail::require_named("state", state, detail::kStateNames);
  detail::require_between("history_length", history_length, 1, detail::kMaxHistory);
  detail::require_between("delayed_scaling.margin", delayed_scaling.margin, 0, detail::kMaxDelayedMargin);
  detail::require_between("delayed_scaling.history_length", delayed_scaling.history_length, 1,
                          detail::kMaxDelayedHistory);
  detail::require_between("zero_stage", zero_stage, 0, 2);
  if (communication_dtype) detail::check_communication(*communication_dtype);
  recipe.validate();
  detail::check(batch);
  detail::check_gradients(*this);
  detail::require(offload >= 0 && offload <= 1, "offload", offload, "from 0 to 1");
}

}  // namespace fp8opt
