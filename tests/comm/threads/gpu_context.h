#pragma once

#include "fp8opt/detail/tensor/cuda/stream.h"

namespace fp8opt::test {

// A real or emulated GPU, with a new stream that is never destroyed. Throws DeviceError without one.
inline Context gpu_context(int device) {
  Context context{.backend = Backend::cuda, .threads = 1, .device = device};
  const detail::DeviceGuard guard(detail::CudaStream(context).device());
  cudaStream_t stream = nullptr;
  detail::check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  context.stream = stream;
  return context;
}

}  // namespace fp8opt::test
