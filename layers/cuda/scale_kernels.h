// Puts scales into the forms that cuBLASLt reads.
#pragma once

#include "fp8opt/detail/tensor/cuda/stream.h"
#include "layers/cuda/matmul_plan.h"

namespace fp8opt::detail {

void preload_scale_kernels(const CudaStream& stream);

// `theirs` has layout.bytes(), and its padding is already zero.
void arrange_scales(const CudaStream& stream, const ScaleLayout& layout, const void* ours, void* theirs);

// Writes alpha, the product of two scales of which a null one stands for 1, and then beta.
void write_alpha_and_beta(const CudaStream& stream, const float* a_scale, const float* b_scale, float beta,
                          float* alpha_and_beta);

}  // namespace fp8opt::detail
