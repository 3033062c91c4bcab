#pragma once

#include <memory>

#include "fp8opt/detail/tensor/cuda/stream.h"
#include "optimizer/matrix_passes.h"
#include "tensor/device.h"

namespace fp8opt::detail {

std::unique_ptr<MatrixPasses> make_cuda_matrix_passes(const CudaStream& stream,
                                                      const std::shared_ptr<Device>& device);

}  // namespace fp8opt::detail
