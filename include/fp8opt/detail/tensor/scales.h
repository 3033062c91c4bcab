// How a tensor's amax becomes its scale, which multiplies values before a cast. scale_inv is 1 / scale.
// The rules are Transformer Engine's, and MS-AMP's for Scaling::tensor_pow2.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/scalar_lanes.h"
#include "fp8opt/detail/tensor/tensor_ref.h"
#include "fp8opt/tensor.h"

namespace fp8opt::detail {

FP8OPT_HOST_DEVICE inline bool is_finite(float value) {
  return scalar::magnitude_bits(value) < scalar::kInfinityBits;
}

// Maps amax to `target`, with a finite scale and reciprocal. A zero or non-finite amax gives `fallback`.
FP8OPT_HOST_DEVICE inline float fitted_scale(float amax, float target, float fallback = 1) {
  if (amax == 0 || !is_finite(amax)) return fallback;
  const float scale = target / amax;
  if (scale < 0x1p-126F) return 0x1p-126F;
  return is_finite(scale) ? scale : format_of(DType::f32).max;
}

FP8OPT_HOST_DEVICE inline float round_down_to_pow2(float scale) {
  return scalar::to_float(scalar::to_bits(scale) & scalar::kInfinityBits);  // keeps only the exponent
}

// Where a tensor's scale puts its amax. HiF8 has three mantissa bits only up to 15, and two up to 224.
FP8OPT_HOST_DEVICE inline float default_amax_target(DType dtype) {
  if (dtype == DType::e2m1) return format_of(DType::e2m1).max * format_of(DType::e4m3).max;
  return dtype == DType::hif8 ? 15 : format_of(dtype).max;
}

inline constexpr float kHif8GradientTarget = 224;

// The per-tensor scale for values whose amax is known. Delayed scaling of a weight starts from it too.
FP8OPT_HOST_DEVICE inline float current_scale(Scaling scaling, float amax, float target) {
  const float scale = fitted_scale(amax, target);
  return scaling == Scaling::tensor_pow2 ? round_down_to_pow2(scale) : scale;
}

// Records the amax of cast number `count` in the ring, and returns the scale for the next cast. The largest
// ignores a NaN, but an Inf freezes the scale until it has left the ring.
FP8OPT_HOST_DEVICE inline float advance_delayed_scale(const DelayedScaling& settings, float target,
                                                      float* history, std::int64_t count, float amax,
                                                      float scale) {
  history[count % settings.history_length] = amax;
  if (!settings.most_recent) {
    amax = 0;
    for (int i = 0; i < settings.history_length; ++i) amax = history[i] > amax ? history[i] : amax;
  }
  const float headroom = scalar::to_float((127U - settings.margin) << 23);  // 2^-margin
  return fitted_scale(amax, target * headroom, scale);
}

// For a weight that is its own master and cannot be cast twice: a power of two that leaves room for the amax
// to double. The scale in use stays while the room is between one and three binades.
FP8OPT_HOST_DEVICE inline float scale_with_headroom(DType dtype, float amax, float scale) {
  const float target = format_of(dtype).max / 2;
  if (amax * scale <= target && amax * scale > target / 4) return scale;
  return round_down_to_pow2(fitted_scale(amax, target, scale));
}

// A Quantizer's words in the backend's memory.
struct ScaleState {
  std::uint32_t amax_bits = 0;  // of the casts since the scale was last chosen
  float scale = 1;
  std::int64_t updates = 0;  // of a delayed scale
};

// The scalar step of a cast, which one thread takes where the state is.
struct ScaleTask {
  enum class Kind : std::uint8_t {
    reset,    // the tensor needs no scale
    fit,      // to the amax
    keep,     // the delayed scale
    advance,  // the history, after the casts
  };

  Kind kind = Kind::fit;
  Scaling scaling = Scaling::tensor;
  float target = 1;
  DelayedScaling delayed{};
  ScaleState* state = nullptr;
  float* history = nullptr;
  float* scale_inv = nullptr;  // written by every kind but `advance`
};

FP8OPT_HOST_DEVICE inline void run_scale_task(const ScaleTask& task) {
  ScaleState& state = *task.state;
  const float amax = scalar::to_float(state.amax_bits);
  if (task.kind == ScaleTask::Kind::fit || task.kind == ScaleTask::Kind::advance) state.amax_bits = 0;
  if (task.kind == ScaleTask::Kind::advance) {
    state.scale =
        advance_delayed_scale(task.delayed, task.target, task.history, state.updates, amax, state.scale);
    ++state.updates;
    return;
  }
  if (task.kind == ScaleTask::Kind::fit) state.scale = current_scale(task.scaling, amax, task.target);
  *task.scale_inv = task.kind == ScaleTask::Kind::reset ? 1 : 1 / state.scale;
}

}  // namespace fp8opt::detail
