#include <fmt/ranges.h>

#include <climits>
#include <cmath>
#include <set>

#include "base/encoding.h"
#include "base/require.h"
#include "base/spelling.h"
#include "fp8opt/config.h"
#include "fp8opt/detail/tensor/format.h"
#include "optimizer/groups.h"
#include "optimizer/matrix_passes.h"
#include "runtime/config/document/hjson.h"
#include "runtime/config/group_keys.h"
#include "runtime/config/names.h"

namespace fp8opt {
namespace detail {
namespace {

constexpr std::int64_t kMaxHistory = 1'000'000;
constexpr double kMaxAverageDecay = 0.99999;  // beyond it, an fp32 average hardly moves
constexpr std::size_t kMaxGroups = 4096;
constexpr std::size_t kMaxNameBytes = 256;
constexpr std::size_t kMaxPatterns = 256;
constexpr std::int64_t kMaxMuonSteps = 99;
// What from_json reads, less the most that to_json writes beside the groups.
constexpr std::int64_t kMaxGroupValues = kMaxValues - 2000;
constexpr std::size_t kMaxGroupBytes = kMaxDocumentBytes - (std::size_t{256} << 10);

template <class Enum, std::size_t Count>
void require_named(std::string_view setting, Enum value, const EnumNames<Enum, Count>& names) {
  const auto index = static_cast<std::size_t>(value);
  require(index < Count, setting, index, fmt::format("one of {}", fmt::join(names.names, ", ")));
}

// `of` is empty, or names a group.
void check(const OptimizerConfig& optimizer, const std::string& of = {}) {
  require_named("optimizer.type" + of, optimizer.type, kOptimizerNames);
  require_not_negative("optimizer.lr" + of, optimizer.lr);
  require_not_negative("optimizer.weight_decay" + of, optimizer.weight_decay);
  require_below_one("optimizer.beta1" + of, optimizer.beta1);
  require_below_one("optimizer.beta2" + of, optimizer.beta2);
  require_positive("optimizer.eps" + of, optimizer.eps);
  require_below_one("optimizer.momentum" + of, optimizer.momentum);
  if (optimizer.type == OptimizerType::sgd && optimizer.nesterov) {
    require(optimizer.momentum > 0, "optimizer.momentum" + of, optimizer.momentum, "positive with nesterov");
  }
  if (optimizer.type == OptimizerType::muon) {
    require(optimizer.momentum == 0, "optimizer.momentum" + of, optimizer.momentum,
            "0 under Muon, which has muon.momentum");
    require(!optimizer.nesterov, "optimizer.nesterov" + of, true,
            "false under Muon, which has muon.nesterov");
  }
}

void check_patterns(const std::string& setting, const std::vector<std::string>& patterns) {
  require(patterns.size() <= kMaxPatterns, std::string(kLengthOf) + setting, patterns.size(),
          fmt::format("at most {}", kMaxPatterns));
  for (const std::string& pattern : patterns) {
    require(!pattern.empty() && pattern.size() <= kMaxNameBytes && printable(pattern) == pattern, setting,
            excerpt(pattern), fmt::format("printable, not empty, and at most {} bytes", kMaxNameBytes));
  }
}

void check(const MuonConfig& muon, const std::string& of = {}) {
  require_below_one("muon.momentum" + of, muon.momentum);
  require_named("muon.scaling" + of, muon.scaling, kMuonScalingNames);
  require_positive("muon.extra_scale" + of, muon.extra_scale);
  require_named("muon.coefficients" + of, muon.coefficients, kMuonCoefficientNames);
  require_between(fmt::format("{}muon.own_coefficients{}", kLengthOf, of), std::ssize(muon.own_coefficients),
                  0, kMaxMuonSteps);
  for (const std::array<double, 3>& step : muon.own_coefficients) {
    for (const double value : step)
      require(std::abs(value) <= FLT_MAX, "muon.own_coefficients" + of, value, "finite");
  }
  require_between("muon.steps" + of, muon.steps, 0, kMaxMuonSteps);
  require_positive("muon.eps" + of, muon.eps);
  check_patterns("muon.adamw_patterns" + of, muon.adamw_patterns);
  if (muon.adamw_lr) require_not_negative("muon.adamw_lr" + of, *muon.adamw_lr);
}

void check_options(const ParameterGroup& group, const std::string& of) {
  if (group.lr) require_not_negative("lr" + of, *group.lr);
  if (group.weight_decay) require_not_negative("weight_decay" + of, *group.weight_decay);
  if (group.beta1) require_below_one("beta1" + of, *group.beta1);
  if (group.beta2) require_below_one("beta2" + of, *group.beta2);
  if (group.eps) require_positive("eps" + of, *group.eps);
  if (group.state) require_named("state" + of, *group.state, kStateNames);
  if (const auto* built_in = std::get_if<OptimizerConfig>(&group.optimizer)) check(*built_in, of);
  check_patterns("patterns" + of, group.patterns);
  if (group.min_dims) require_between("min_dims" + of, *group.min_dims, 0, INT_MAX);
  if (group.max_dims) require_between("max_dims" + of, *group.max_dims, group.min_dims.value_or(0), INT_MAX);
  if (group.muon) check(*group.muon, of);
  require_between(fmt::format("{}split{}", kLengthOf, of), std::ssize(group.split), 0, kMostInBatch);
  for (const std::int64_t size : group.split) require_between("split" + of, size, 1, INT_MAX);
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
    check_options(group, of_group(group));
  }
}

std::int64_t count_values(const Value& value) {
  std::int64_t count = 1;
  for (const Value& item : value.items) count += count_values(item);
  return count;
}

void check_text_of_groups(const Config& config) {
  if (config.groups.empty()) return;
  const Value groups = groups_value(config.groups, config.muon);
  const std::int64_t values = count_values(groups);
  require(values <= kMaxGroupValues, "the number of values in all groups", values,
          fmt::format("at most {}, for a checkpoint to hold them", kMaxGroupValues));
  const std::size_t bytes = json_text(groups).size();
  require(bytes <= kMaxGroupBytes, "the text of all groups", bytes_text(static_cast<double>(bytes)),
          fmt::format("at most {}, for a checkpoint to hold it", bytes_text(kMaxGroupBytes)));
}

void check_ranges(const ScheduleConfig& schedule) {
  require_named("schedule.type", schedule.type, kScheduleNames);
  require_steps("schedule.steps_before", schedule.steps_before, 0);
  require_steps("schedule.warmup_steps", schedule.warmup_steps,
                schedule.type == ScheduleType::warmup_stable_decay ? 0 : 1);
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
  require_steps("schedule.decay_steps", schedule.decay_steps, 0);
  require_named("schedule.decay_shape", schedule.decay_shape, kDecayShapeNames);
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
    case ScheduleType::warmup_stable_decay:
      if (schedule.total_steps == 0 && schedule.decay_steps == 0) break;
      require_steps("schedule.decay_steps", schedule.decay_steps, 1);
      require_steps("schedule.total_steps", schedule.total_steps,
                    schedule.warmup_steps + schedule.decay_steps);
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
            "0 unless gradients are released; to clip borrowed or held ones, set gradient_clipping");
    return;
  }
  require(config.gradient_clipping == 0, "gradient_clipping", config.gradient_clipping,
          "0 when gradients are released, since updates begin before the global norm is known; "
          "set tensor_clipping, or hold the gradients (gradients = \"held\")");
  require(config.spike_threshold == 0, "spike_threshold", config.spike_threshold,
          "0 when gradients are released, since updates begin before the global norm is known; "
          "set tensor_clipping, or hold the gradients (gradients = \"held\")");
  const std::int64_t micro_batches = config.batch.accumulation_steps.value_or(1);
  require(micro_batches == 1, "batch.accumulation_steps", micro_batches,
          "1 when gradients are released, since nothing adds up the micro-batches; hold them instead "
          "(gradients = \"held\")");
}

void check_splits(const Config& config) {
  for (int index = 1; index < group_count(config); ++index) {
    const ParameterGroup& group = config.groups[index - 1];
    if (optimizer_of_group(config, index).type == OptimizerType::muon) continue;
    require(group.split.empty(), "split" + of_group(group), fmt::format("[{}]", fmt::join(group.split, ", ")),
            "empty, since only Muon splits matrices");
  }
}

}  // namespace
}  // namespace detail

void Config::validate() const {
  detail::check(optimizer);
  detail::check(muon);
  detail::check(groups);
  detail::check_splits(*this);
  detail::check_text_of_groups(*this);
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
  detail::require(weight_average >= 0 && weight_average <= detail::kMaxAverageDecay, "weight_average",
                  weight_average, fmt::format("from 0 to {}", detail::kMaxAverageDecay));
  detail::require(spike_threshold == 0 || (spike_threshold > 1 && spike_threshold <= FLT_MAX),
                  "spike_threshold", spike_threshold, "0, or finite and above 1");
  detail::require_between("tensor_norm_history", tensor_norm_history, 0, detail::kMaxHistory);
}

}  // namespace fp8opt
