// The scalar part of a step whose gradients are released: a decision for each tensor, and the step's record.
// Like decide.h, it runs where the state is.
#pragma once

#include "fp8opt/detail/optimizer/decide.h"

namespace fp8opt::detail {

// The mean is a plain one at first, and then forgets at this rate.
inline constexpr double kNewestNormWeight = 0.01;

// It follows the clipped norms, so that a spike does not lift the next limit. Zeros, as of an idle expert,
// would pull the limit below any real gradient.
FP8OPT_HOST_DEVICE inline void follow_norm(ParameterState& state, double clipped_norm) {
  if (clipped_norm == 0) return;
  const double plain_weight = state.mean_grad_norm == 0 ? 1 : 1 / static_cast<double>(state.updates + 1);
  const double weight = plain_weight > kNewestNormWeight ? plain_weight : kNewestNormWeight;
  state.mean_grad_norm =
      static_cast<float>(state.mean_grad_norm + weight * (clipped_norm - state.mean_grad_norm));
}

FP8OPT_HOST_DEVICE inline void raise_word(std::uint64_t& word, std::uint32_t value) {
  if (word < value) word = value;
}

// Once the parameter's gradient has been measured into StepPlan::tensor_tally, which this clears again. It
// stands for `decide`, and begin_update follows.
FP8OPT_HOST_DEVICE inline void decide_tensor(const StepPlan& plan, int index) {
  StepScalars& scalars = *plan.scalars;
  const ParameterPlan& parameter = plan.parameters[index];
  ParameterState& state = plan.states[index];
  const auto sum_in = [&](std::uint64_t* words) -> ExactSum& {
    Tally& tally = *reinterpret_cast<Tally*>(words);
    return parameter.is_expert ? tally.expert : tally.dense;
  };
  ExactSum& squares = sum_in(plan.tensor_tally);
  const double norm = sqrt(squares.value()) / scalars.loss_scale;
  const double limit = scalars.settings.tensor_clipping * state.mean_grad_norm;
  const double factor = limit > 0 && norm > limit ? limit / norm : 1;
  if (norm * factor > kMaxAppliedNorm) state.nonfinite = 1;

  scalars.recorded = scalars.fault == 0 ? 1 : 0;
  scalars.applying = scalars.recorded != 0 && state.nonfinite == 0 ? 1 : 0;
  if (state.nonfinite != 0) raise_word(plan.tally[kTallyHeaderWords + plan.rank], ~parameter.id);
  if (scalars.applying != 0) {
    if (parameter.counts_in_norm) sum_in(plan.tally).add(squares);
    raise_word(plan.tally[plan.clip_words() + plan.rank], ~scalar::to_bits(static_cast<float>(factor)));
    follow_norm(state, norm * factor);
    plan.groups[parameter.group].current = next_hyperparameters(scalars, plan.groups[parameter.group]);
    scalars.grad_factor = static_cast<float>(factor / scalars.loss_scale);
    plan.weight_amax[parameter.amax_slot] = 0;
  }
  for (std::uint64_t& word : squares.words) word = 0;
}

// Given the tally of all ranks. An overflow lowers the loss scale, but the step counts as skipped only if it
// has updated nothing.
FP8OPT_HOST_DEVICE inline void record_released_step(const StepPlan& plan) {
  plan.scalars->recorded = plan.scalars->fault == 0 ? 1 : 0;
  if (plan.scalars->recorded == 0) return;
  StepRecord record = assess(*plan.scalars, plan.groups[0], plan.tally, plan.rank_count);
  std::uint64_t least_factor = 0;
  for (int rank = 0; rank < plan.rank_count; ++rank) {
    raise_word(least_factor, static_cast<std::uint32_t>(plan.tally[plan.clip_words() + rank]));
  }
  if (least_factor != 0) {
    record.skip_reason = SkipReason::none;
    record.clip_factor = scalar::to_float(~static_cast<std::uint32_t>(least_factor));
  }
  record_step(plan, record);
}

// Then, for each parameter.
FP8OPT_HOST_DEVICE inline void forget_released(const StepPlan& plan, int index) {
  plan.parameters[index].grad.data = nullptr;
  plan.states[index].nonfinite = 0;
}

}  // namespace fp8opt::detail
