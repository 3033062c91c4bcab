// The scalar part of a step: skip or apply, the clip factor, the next loss scale and the counters. It runs
// where the state is, so that a GPU never waits for the host.
#pragma once

#include <cmath>
#include <cstdint>

#include "fp8opt/detail/optimizer/error_feedback.h"
#include "fp8opt/detail/optimizer/loss_scaler.h"
#include "fp8opt/detail/optimizer/plan.h"
#include "fp8opt/detail/optimizer/schedule.h"
#include "fp8opt/detail/optimizer/spike_guard.h"
#include "fp8opt/detail/tensor/noise.h"

namespace fp8opt::detail {

// A larger gradient would overflow its own square in fp32.
inline constexpr double kMaxAppliedNorm = 0x1p60;

// Added to the norm before clipping, as DeepSpeed, Megatron and PyTorch do.
inline constexpr double kClipEpsilon = 1e-6;

// A limit of 0 is none.
FP8OPT_HOST_DEVICE inline double clip_factor(double norm, double limit) {
  return limit > 0 && norm + kClipEpsilon > limit ? limit / (norm + kClipEpsilon) : 1;
}

FP8OPT_HOST_DEVICE inline Hyperparameters next_hyperparameters(const StepScalars& scalars,
                                                               const GroupState& group) {
  return scheduled(scalars.settings.schedule, scalars.settings.reference_lr, group.base,
                   scalars.counts.applied);
}

// The mean of the ranks' ReportedLoss words, in their order.
FP8OPT_HOST_DEVICE inline void take_loss(const std::uint64_t* words, int rank_count, StepRecord& record) {
  int count = 0;
  for (int rank = 0; rank < rank_count; ++rank) {
    if (words[rank] == 0) continue;
    record.loss += scalar::to_float(static_cast<std::uint32_t>(words[rank]));
    ++count;
  }
  record.has_loss = count != 0;
  if (record.has_loss) record.loss /= count;
}

// What the step would do, given the tally of all ranks. It changes nothing.
FP8OPT_HOST_DEVICE inline StepRecord assess(const StepScalars& scalars, const GroupState& default_group,
                                            const std::uint64_t* tally, int rank_count) {
  StepRecord record;
  record.step = scalars.counts.applied + scalars.counts.skipped + 1;
  record.loss_scale = scalars.loss_scale;
  record.lr = next_hyperparameters(scalars, default_group).lr;
  take_loss(tally + kTallyHeaderWords + rank_count, rank_count, record);

  for (int rank = 0; rank < rank_count; ++rank) {
    const auto id = static_cast<std::uint32_t>(~tally[kTallyHeaderWords + rank]);
    if (id < record.overflow_id) {
      record.overflow_id = id;
      record.overflow_rank = rank;
    }
  }
  if (record.overflow_id != kNoTensor || scalars.overflow_elsewhere != 0) {
    record.skip_reason = SkipReason::overflow;
    record.grad_norm = record.dense_norm = record.expert_norm = HUGE_VAL;
    return record;
  }

  const Tally& sums = *reinterpret_cast<const Tally*>(tally);
  ExactSum total = sums.dense;
  total.add(sums.expert);
  record.grad_norm = sqrt(total.value()) / record.loss_scale;
  record.dense_norm = sqrt(sums.dense.value()) / record.loss_scale;
  record.expert_norm = sqrt(sums.expert.value()) / record.loss_scale;
  record.clip_factor = clip_factor(record.grad_norm, scalars.settings.gradient_clipping);
  if (record.grad_norm * record.clip_factor > kMaxAppliedNorm) {
    record.skip_reason = SkipReason::norm_too_large;
  } else if (is_spike(scalars.recent_norms, scalars.settings.spike_threshold, record.grad_norm)) {
    record.skip_reason = SkipReason::spike;
  }
  return record;
}

// Puts the step into the history and the counters, and moves the loss scale.
FP8OPT_HOST_DEVICE inline void record_step(const StepPlan& plan, const StepRecord& record) {
  StepScalars& scalars = *plan.scalars;
  plan.history[(record.step - 1) % plan.history_length] = record;
  const bool applied = record.skip_reason == SkipReason::none;
  ++(applied ? scalars.counts.applied : scalars.counts.skipped);
  if (record.skip_reason == SkipReason::overflow || record.overflow_id != kNoTensor) {
    if (!record_overflow(scalars.settings.loss_scale, scalars.scaler)) scalars.fault = 1;
  } else if (applied) {
    record_clean_step(scalars.settings.loss_scale, scalars.scaler);
  }
  if (applied || record.skip_reason == SkipReason::spike) {
    remember_norm(scalars.recent_norms, scalars.settings.spike_threshold, record.grad_norm);
  }
  scalars.loss_scale = scale_in_use(scalars.scaler);
  scalars.overflow_elsewhere = 0;
}

inline constexpr float kNoNorm = -1;  // of a tensor without a gradient

FP8OPT_HOST_DEVICE inline float tensor_norm(const TensorSum& sum, float loss_scale) {
  if (sum.is_nonfinite != 0) return HUGE_VALF;
  return sum.is_measured == 0 ? kNoNorm : static_cast<float>(sqrt(sum.squares.value()) / loss_scale);
}

// Follows record_step, for each of the TensorSums.
FP8OPT_HOST_DEVICE inline void record_tensor_norm(const StepPlan& plan, int id) {
  if (plan.scalars->recorded == 0) return;
  const std::int64_t earlier_steps = plan.scalars->counts.applied + plan.scalars->counts.skipped - 1;
  plan.tensor_norms[earlier_steps % plan.tensor_norm_steps * plan.tensor_sum_count + id] =
      tensor_norm(plan.tensor_sums[id], plan.history[earlier_steps % plan.history_length].loss_scale);
}

FP8OPT_HOST_DEVICE inline void decide(const StepPlan& plan, bool veto) {
  StepScalars& scalars = *plan.scalars;
  scalars.applying = 0;
  scalars.recorded = scalars.fault == 0 ? 1 : 0;
  if (scalars.recorded == 0) return;

  StepRecord record = assess(scalars, plan.groups[0], plan.tally, plan.rank_count);
  if (veto && record.skip_reason == SkipReason::none) record.skip_reason = SkipReason::vetoed;
  if (record.skip_reason == SkipReason::none) {
    for (int group = 0; group < plan.group_count; ++group) {
      plan.groups[group].current = next_hyperparameters(scalars, plan.groups[group]);
    }
    scalars.applying = 1;
    scalars.grad_factor = static_cast<float>(record.clip_factor / record.loss_scale);
  }
  record_step(plan, record);
}

// By repeated squaring, since pow differs between math libraries.
FP8OPT_HOST_DEVICE inline double integer_power(double base, std::int64_t exponent) {
  double power = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) {
    if ((exponent & 1) != 0) power *= base;
  }
  return power;
}

FP8OPT_HOST_DEVICE inline double bias_of(double beta, std::int64_t t, bool bias_correction) {
  return bias_correction ? 1 - integer_power(beta, t) : 1;
}

// Adam's denominator is in proportion to the root of v plus this.
FP8OPT_HOST_DEVICE inline float root_offset(const Hyperparameters& group, std::int64_t t,
                                            bool bias_correction) {
  return static_cast<float>(group.eps * sqrt(bias_of(group.beta2, t, bias_correction)));
}

// Follows decide, for each parameter.
FP8OPT_HOST_DEVICE inline void begin_update(const StepPlan& plan, int parameter) {
  ParameterState& state = plan.states[parameter];
  const bool updating = plan.scalars->applying != 0 && !plan.parameters[parameter].grad.empty();
  state.change = updating ? Change::updated : Change::none;
  if (updating) {
    const GroupState& own = plan.groups[plan.parameters[parameter].group];
    const Hyperparameters& group = own.current;
    ++state.updates;
    state.momentum_kept = momentum_kept(state.feedback_lr, group.lr);
    state.feedback_lr =
        next_carried_lr(state.feedback_lr, group, plan.parameters[parameter].policy.feeds_back_error);
    if (plan.parameters[parameter].has_packed_moments()) {
      state.last_root_offset = state.root_offset;
      state.root_offset = root_offset(group, state.updates, own.bias_correction);
    }
  }
  if (plan.scalars->recorded != 0 && state.nonfinite != 0) ++state.overflows;
}

FP8OPT_HOST_DEVICE inline RuleStep<float> rule_step(const Hyperparameters& group, std::int64_t t,
                                                    bool bias_correction) {
  const double bias1 = bias_of(group.beta1, t, bias_correction);
  const double bias2 = bias_of(group.beta2, t, bias_correction);
  return {static_cast<float>(group.lr),        static_cast<float>(group.weight_decay),
          static_cast<float>(group.beta1),     static_cast<float>(group.beta2),
          static_cast<float>(1 - group.beta1), static_cast<float>(1 - group.beta2),
          static_cast<float>(group.eps),       static_cast<float>(bias1),
          static_cast<float>(1 / sqrt(bias2)), static_cast<float>(t)};
}

// What packed_adam-inl.h needs besides.
struct PackedStep {
  float last_offset;
  float offset;
  float payback;  // the movement of all later steps together, for a stored direction of 1
  float gain;     // that, and this step's own
};

FP8OPT_HOST_DEVICE inline PackedStep packed_step(const RuleStep<float>& step, const Hyperparameters& group,
                                                 const ParameterState& state) {
  const double root_bias = 1.0 / step.inv_sqrt_bias2;
  const double payback = root_bias * (group.beta1 / (1 - group.beta1));
  return {state.last_root_offset, state.root_offset, static_cast<float>(payback),
          static_cast<float>(payback + root_bias / step.bias1)};
}

// Everything that the update of one parameter needs besides its plan.
struct UpdateScalars {
  RuleStep<float> step;
  float grad_factor;
  float weight_scale;
  NoiseKey noise;       // an element's master and moments share it
  float feedback_gain;  // 0 for none
  PackedStep packed;
  float average_decay;  // 0 in the first update, which the average starts from
};

FP8OPT_HOST_DEVICE inline UpdateScalars update_scalars(const StepPlan& plan, int index) {
  const ParameterPlan& parameter = plan.parameters[index];
  const ParameterState& state = plan.states[index];
  const StepSettings& settings = plan.scalars->settings;
  const Hyperparameters& group = plan.groups[parameter.group].current;
  RuleStep<float> step = rule_step(group, state.updates, plan.groups[parameter.group].bias_correction);
  step.beta1 *= state.momentum_kept;
  return {step,
          plan.scalars->grad_factor,
          state.next_scale,
          noise_key(settings.seed, parameter.noise_id, state.updates),
          feedback_gain(state.feedback_lr, group, parameter.policy.feeds_back_error),
          parameter.has_packed_moments() ? packed_step(step, group, state) : PackedStep{},
          state.updates == 1 ? 0 : settings.average_decay};
}

}  // namespace fp8opt::detail
