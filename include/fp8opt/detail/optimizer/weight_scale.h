// How a working weight's per-tensor scale follows the master, and which weights have to be cast again.
#pragma once

#include "fp8opt/detail/optimizer/plan.h"
#include "fp8opt/detail/tensor/scales.h"

namespace fp8opt::detail {

// Work on a parameter may be cut at multiples of this.
inline std::int64_t granule_of(const ParameterPlan& parameter) {
  if (parameter.transposed.empty()) return granule_of(parameter.weight);
  return panel_granule(parameter.weight, transposing_into(parameter.transposed));
}

// A plan drops the scale_inv of a 16-bit weight. That of any other weight that needs none is set to 1.
FP8OPT_HOST_DEVICE inline bool has_tensor_scale(const ParameterPlan& parameter) {
  const TensorRef& weight = parameter.weight;
  return weight.scale_inv != nullptr && takes_tensor_scale(weight.dtype, weight.scaling);
}

// The bits of ParameterState::recast.
inline constexpr std::uint32_t kRecastWeight = 1;
inline constexpr std::uint32_t kRecastTransposed = 2;

// The transposed copy is cast from this, with the weight's scale. Its blocks are then its own.
FP8OPT_HOST_DEVICE inline const TensorRef& source_of_transposed(const ParameterPlan& parameter) {
  return parameter.weight_is_master() ? parameter.weight : parameter.master;
}

// Follows the update, or any other change of the master, once weight_amax is complete. `reached` is the
// latest WeightWrite that this backend's update pass carries out.
FP8OPT_HOST_DEVICE inline void settle_weight(const StepPlan& plan, int index, WeightWrite reached) {
  const ParameterPlan& parameter = plan.parameters[index];
  ParameterState& state = plan.states[index];
  const Change change = state.change;
  state.change = Change::none;
  state.recast = 0;
  if (change == Change::none) return;

  bool written = change == Change::updated && parameter.policy.weight <= reached;
  if (has_tensor_scale(parameter)) {
    const float amax = scalar::to_float(plan.weight_amax[parameter.amax_slot]);
    const float target = default_amax_target(parameter.weight.dtype);
    const bool delayed = parameter.weight.scaling == Scaling::delayed;
    if (change == Change::updated && (parameter.weight_is_master() || delayed)) {
      state.scale = state.next_scale;
      state.next_scale =
          parameter.weight_is_master()
              ? scale_with_headroom(parameter.weight.dtype, amax, state.scale)
              : advance_delayed_scale(plan.scalars->settings.delayed_scaling, target, parameter.amax_history,
                                      state.updates, amax, state.scale);
    } else if (!parameter.weight_is_master() && !(delayed && change == Change::restored)) {
      const float fitted = current_scale(parameter.weight.scaling, amax, target);
      written = written && fitted == state.next_scale;
      state.scale = state.next_scale = fitted;
    }
    // The fastest update kernels take the masters to be finite.
    written = written && is_finite(amax);
    *parameter.weight.scale_inv = 1 / state.scale;
    if (parameter.transposed.scale_inv != nullptr) *parameter.transposed.scale_inv = 1 / state.scale;
  }
  state.recast = written || parameter.weight_is_master() ? 0 : kRecastWeight;
  if (!parameter.transposed.empty()) state.recast |= kRecastTransposed;
}

}  // namespace fp8opt::detail
