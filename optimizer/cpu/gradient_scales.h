// Which gradients with block scales the kernels read in place.
#pragma once

#include "fp8opt/detail/tensor/scales.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {

// The library's own have no scale below 2^-100. So a kernel may multiply a block's scale by scale_inv first,
// read E4M3 2^8 too small, and make up for that in `factor`, all without changing a bit.
inline bool has_foldable_scales(const TensorRef& grad, float factor = 1) {
  const float scale_inv = grad.scale_inv != nullptr ? *grad.scale_inv : 1;
  return is_among(grad.kept, kScaledGradients) && scale_inv >= 0x1p-9F && scale_inv <= 1 &&
         is_finite(factor * 0x1p8F);
}

}  // namespace fp8opt::detail
