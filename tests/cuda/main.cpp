// Runs the tests on CUDA device 0, real or emulated, on a stream of their own.
#include <cuda_runtime.h>
#include <gmock/gmock.h>
#include <spdlog/spdlog.h>

#include <iostream>

#include "fp8opt/detail/tensor/cuda/stream.h"
#include "fp8opt/error.h"
#include "tests/support/backend.h"

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  testing::InitGoogleMock(&argc, argv);
  spdlog::set_level(spdlog::level::off);

  fp8opt::Context context;
  context.backend = fp8opt::Backend::cuda;
  try {
    const fp8opt::detail::CudaStream probe(context);
  } catch (const fp8opt::DeviceError& error) {
    std::cout << "Skipped: " << error.what() << '\n';
    return kSkipped;
  }
  cudaStream_t stream = nullptr;
  fp8opt::detail::check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  context.stream = stream;
  fp8opt::test::set_test_context(context);
  return RUN_ALL_TESTS();
}
