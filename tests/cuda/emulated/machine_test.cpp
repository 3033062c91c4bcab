// What the backend says and does on machines that a test cannot count on having.
#include <gmock/gmock.h>

#include "fp8opt/error.h"
#include "tensor/cuda/staging.h"
#include "tests/emulation/emulation.h"
#include "tests/support/backend.h"

namespace fp8opt::test {
namespace {

using emulation::machine;
using testing::HasSubstr;
using testing::ThrowsMessage;

class CudaMachine : public testing::Test {
 protected:
  void expect_refusal(const std::string& message) {
    EXPECT_THAT([&] { detail::make_device(context_); }, ThrowsMessage<DeviceError>(HasSubstr(message)));
  }

  emulation::MachineGuard guard_;
  Context context_ = test_context();
};

TEST_F(CudaMachine, NoDriver) {
  machine().has_driver = false;
  expect_refusal("no NVIDIA driver for CUDA 13.0");
}

TEST_F(CudaMachine, NoDevice) {
  machine().device_count = 0;
  expect_refusal("no usable GPU");
}

TEST_F(CudaMachine, NoSuchDevice) {
  machine().device_count = 2;
  context_.device = 2;
  expect_refusal("device 2, but the devices are 0 to 1");
}

TEST_F(CudaMachine, ADeviceThatIsTooOld) {
  machine().compute_capability = 75;
  expect_refusal("is sm_75, but fp8opt needs sm_80");
}

TEST_F(CudaMachine, ABuildForAnotherArchitecture) {
  machine().compute_capability = 100;
  machine().has_kernel_image = false;
  expect_refusal("add 100 to CMAKE_CUDA_ARCHITECTURES");
}

TEST_F(CudaMachine, AFailedDeviceIsAnError) {
  const auto buffer = make_buffer(std::vector<int>{1});
  machine().failure = cudaErrorLaunchFailure;
  EXPECT_THAT([&] { buffer.read(); }, ThrowsMessage<DeviceError>(HasSubstr("cudaErrorLaunchFailure")));
}

TEST_F(CudaMachine, TheCallersDeviceIsRestored) {
  ASSERT_EQ(cudaSetDevice(3), cudaSuccess);
  EXPECT_EQ(make_buffer(std::vector<int>{5}).read(0), 5);
  EXPECT_THROW(detail::make_device(context_)->allocate(std::size_t{1} << 50, "a test", detail::Memory::own),
               DeviceError);
  int current = 0;
  cudaGetDevice(&current);
  EXPECT_EQ(current, 3);
  cudaSetDevice(0);
}

TEST_F(CudaMachine, MemoryOfAnotherDeviceIsRefused) {
  const auto buffer = make_buffer(std::vector<int>{1});
  context_.device = 1;
  EXPECT_THAT([&] { detail::make_device(context_)->check_pointer(buffer.data(), "the gradient"); },
              ThrowsMessage<ArgumentError>(HasSubstr("CUDA device 0, but the context is device 1")));
}

TEST_F(CudaMachine, PinnedMemoryIsBounded) {
  const std::vector<char> values(5 * detail::Staging::kBufferBytes);
  emulation::take_counters();
  make_buffer(values).read();
  EXPECT_EQ(emulation::take_counters().pinned_bytes, 2 * detail::Staging::kBufferBytes);
}

}  // namespace
}  // namespace fp8opt::test
