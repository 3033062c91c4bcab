#pragma once

#include "comm/reduce/jobs.h"
#include "fp8opt/detail/tensor/cuda/stream.h"

namespace fp8opt::detail::gpu {

void preload_hold_kernels(const CudaStream& stream);
void launch_hold(const CudaStream& stream, const HoldJob& job);

}  // namespace fp8opt::detail::gpu
