#include <gmock/gmock.h>

#include <numeric>

#include "fp8opt/error.h"
#include "tensor/cuda/staging.h"
#include "tests/support/backend.h"

namespace fp8opt::test {
namespace {

using detail::Buffer;
using detail::Staging;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(CudaMemory, CopiesOfEverySizeArriveWhole) {
  constexpr std::size_t kWords = Staging::kBufferBytes / 4;
  for (const std::size_t size : {std::size_t{1}, std::size_t{64}, std::size_t{65}, kWords, 2 * kWords + 1}) {
    std::vector<std::uint32_t> values(size);
    std::iota(values.begin(), values.end(), size);
    EXPECT_TRUE(make_buffer(values).read() == values) << size;
  }
}

TEST(CudaMemory, TheHostBufferIsFreeAgainAfterAnUpload) {
  const auto device = detail::make_device(test_context());
  for (const std::size_t size : {3, 3000}) {
    std::vector<Buffer<int>> buffers;
    std::vector<int> values;
    for (int round = 0; round < 5; ++round) {
      values.assign(size, round);
      buffers.emplace_back(device, values, "a test");
    }
    for (int round = 0; round < 5; ++round) EXPECT_EQ(buffers[round].read(), std::vector<int>(size, round));
  }
}

TEST(CudaMemory, NewMemoryIsZero) {
  EXPECT_EQ(Buffer<int>(detail::make_device(test_context()), 999, "a test").read(), std::vector<int>(999));
}

TEST(CudaMemory, OutOfMemoryGivesTheSizeAndThePurpose) {
  const auto device = detail::make_device(test_context());
  EXPECT_THAT([&] { device->allocate(std::size_t{3} << 40, "the masters", detail::Memory::own); },
              ThrowsMessage<DeviceError>(
                  AllOf(HasSubstr("out of memory"), HasSubstr("3.00 TiB"), HasSubstr("the masters"))));
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  EXPECT_EQ(Buffer<int>(device, std::vector<int>{7}, "a test").read(0), 7);
}

TEST(CudaMemory, AHostPointerIsRefused) {
  const auto device = detail::make_device(test_context());
  const int on_host = 0;
  EXPECT_THAT([&] { device->check_pointer(&on_host, "the weight"); },
              ThrowsMessage<ArgumentError>(HasSubstr("the weight points to host memory")));
  EXPECT_NO_THROW(device->check_pointer(make_buffer(std::vector<int>{1, 2}).data() + 1, "the weight"));
}

}  // namespace
}  // namespace fp8opt::test
