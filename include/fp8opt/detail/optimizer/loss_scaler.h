// The one state machine behind DeepSpeed's, Megatron's and PyTorch's dynamic loss scalers.
#pragma once

#include "fp8opt/detail/optimizer/plan.h"

namespace fp8opt::detail {

FP8OPT_HOST_DEVICE inline bool scale_adapts(const LossScaleConfig& config, const ScalerState& state) {
  return config.dynamic && state.override_scale == 0;
}

FP8OPT_HOST_DEVICE inline float scale_in_use(const ScalerState& state) {
  return state.override_scale != 0 ? state.override_scale : state.scale;
}

// Returns false if the scale is due to fall and is already at its floor.
FP8OPT_HOST_DEVICE inline bool record_overflow(const LossScaleConfig& config, ScalerState& state) {
  if (!scale_adapts(config, state)) return true;
  state.clean_steps = 0;
  if (state.overflows_left > 1) {
    --state.overflows_left;
    return true;
  }
  if (state.scale <= static_cast<float>(config.min)) return false;
  const double lowered = state.scale / config.factor;
  state.scale = static_cast<float>(lowered > config.min ? lowered : config.min);
  return true;
}

FP8OPT_HOST_DEVICE inline void record_clean_step(const LossScaleConfig& config, ScalerState& state) {
  if (!scale_adapts(config, state)) return;
  if (config.consecutive_hysteresis) state.overflows_left = config.hysteresis;
  const int extra_steps = config.grow_after_window ? 0 : 1;
  if (++state.clean_steps - extra_steps < config.window) return;
  state.clean_steps = extra_steps;
  state.overflows_left = config.hysteresis;
  const double raised = state.scale * config.factor;
  state.scale = static_cast<float>(raised < config.max ? raised : config.max);
}

}  // namespace fp8opt::detail
