// recipe_codec-inl.h with one lane: what a GPU thread uses, and a CPU without vectors.
#pragma once

#include "fp8opt/detail/tensor/scalar_lanes.h"

#define FP8OPT_LANE FP8OPT_HOST_DEVICE static inline

namespace fp8opt::detail::scalar {

#include "fp8opt/detail/tensor/recipe_codec-inl.h"

// The factor that a stored scale of a matrix block stands for. An element's value is
// (code * block_scale_value) * scale_inv.
FP8OPT_LANE float block_scale_value(Scaling scaling, const std::uint8_t* stored) {
  if (scaling == Scaling::mxfp8) return e8m0_value(*stored);
  if (is_nvfp4(scaling)) return decode<DType::e4m3>(Half{*stored});
  return *reinterpret_cast<const float*>(stored);
}

}  // namespace fp8opt::detail::scalar

#undef FP8OPT_LANE
