// The emulation has to catch what would go wrong on a GPU, or passing on it would mean nothing.
#include <gmock/gmock.h>

#include <numeric>
#include <set>

#include "fp8opt/detail/tensor/cuda/stream.h"
#include "tests/emulation/emulation.h"
#include "tests/support/backend.h"

namespace fp8opt::test {
namespace {

using detail::Buffer;
using detail::CudaStream;

constexpr unsigned kAllLanes = 0xFFFFFFFF;

template <class Kernel>
std::vector<unsigned> run(Kernel kernel, unsigned blocks, unsigned threads, std::size_t outputs) {
  const Buffer<unsigned> output = make_buffer(std::vector<unsigned>(outputs));
  CudaStream(test_context()).launch("testing", +kernel, blocks, threads, output.data());
  return output.read();
}

template <bool kWithBarrier>
__global__ void reverse_kernel(unsigned* output) {
  __shared__ unsigned values[64];
  values[threadIdx.x] = threadIdx.x + 1;
  if (kWithBarrier) __syncthreads();
  output[threadIdx.x] = values[63 - threadIdx.x];
}

TEST(Emulation, SharedMemoryNeedsItsBarrier) {
  std::vector<unsigned> reversed(64);
  std::iota(reversed.rbegin(), reversed.rend(), 1);
  EXPECT_EQ(run(reverse_kernel<true>, 1, 64, 64), reversed);
  EXPECT_NE(run(reverse_kernel<false>, 1, 64, 64), reversed);
}

TEST(Emulation, WarpOperationsKeepToTheirMasks) {
  const auto kernel = [](unsigned* output) {
    const unsigned half = threadIdx.x % 32 < 16 ? 0x0000FFFF : 0xFFFF0000;
    output[threadIdx.x] = __shfl_xor_sync(kAllLanes, threadIdx.x, 5);
    output[64 + threadIdx.x] = __reduce_max_sync(half, threadIdx.x);
    output[128 + threadIdx.x] = __ballot_sync(half, threadIdx.x % 2 == 1);
  };
  const std::vector<unsigned> output = run(kernel, 1, 64, 192);
  for (unsigned thread = 0; thread < 64; ++thread) {
    EXPECT_EQ(output[thread], thread ^ 5);
    EXPECT_EQ(output[64 + thread], thread | 15);
    EXPECT_EQ(output[128 + thread], thread % 32 < 16 ? 0x0000AAAA : 0xAAAA0000);
  }
}

TEST(Emulation, BlocksWarpsAndLanesTakeTurnsAtGoingLast) {
  std::set<unsigned> last;
  for (int launch = 0; launch < 200; ++launch) {
    last.insert(run([](unsigned* output) { *output = 100 * blockIdx.x + threadIdx.x; }, 2, 64, 1)[0]);
  }
  EXPECT_THAT(last, testing::ElementsAre(0, 31, 32, 63, 100, 131, 132, 163));
}

TEST(Emulation, WorkRunsOnlyWhenItsOwnStreamIsAwaited) {
  const CudaStream stream(test_context());
  bool ran = false;
  emulation::enqueue(stream.get(), [&] { return ran = true; });
  cudaStreamSynchronize(nullptr);
  EXPECT_FALSE(ran);
  stream.wait();
  EXPECT_TRUE(ran);
}

TEST(Emulation, AnEventOrdersTwoStreams) {
  const CudaStream first(test_context());
  cudaEvent_t event = nullptr;
  cudaEventCreateWithFlags(&event, 0);
  std::string order;
  emulation::enqueue(first.get(), [&] { return !(order += "a").empty(); });
  cudaEventRecord(event, first.get());
  cudaStreamWaitEvent(nullptr, event);
  emulation::enqueue(nullptr, [&] { return !(order += "b").empty(); });
  cudaStreamSynchronize(nullptr);
  EXPECT_EQ(order, "ab");
  cudaEventDestroy(event);
}

TEST(Emulation, AWaitSpoilsACapture) {
  const CudaStream stream(test_context());
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_EQ(cudaStreamSynchronize(stream.get()), cudaErrorStreamCaptureUnsupported);
  EXPECT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaErrorStreamCaptureInvalidated);
  cudaGetLastError();
}

class EmulationDeathTest : public testing::Test {
 protected:
  EmulationDeathTest() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

TEST_F(EmulationDeathTest, DivergenceIsCaught) {
  const auto skips_barrier = [](unsigned* /*output*/) {
    if (threadIdx.x != 40) __syncthreads();
  };
  EXPECT_DEATH(run(skips_barrier, 1, 64, 1), "divergent barrier");
  const auto skips_shuffle = [](unsigned* output) {
    if (threadIdx.x != 3) *output = __shfl_xor_sync(kAllLanes, 1U, 1);
  };
  EXPECT_DEATH(run(skips_shuffle, 1, 32, 1), "divergent warp operation");
}

TEST_F(EmulationDeathTest, BadAccessesAreCaught) {
  EXPECT_DEATH(run([](unsigned* output) { *output = __ldcg(output + 3); }, 1, 1, 3), "out of bounds");
  EXPECT_DEATH(run([](unsigned* output) { output[3] = 1; }, 1, 1, 3), "out of bounds|use-after-poison");
  const auto misaligned = [](unsigned* output) { __stwb(reinterpret_cast<uint4*>(output + 1), uint4{}); };
  EXPECT_DEATH(run(misaligned, 1, 1, 8), "misaligned");
}

TEST_F(EmulationDeathTest, TheHostCannotReadDeviceMemory) {
  const Buffer<int> buffer = make_buffer(std::vector<int>{1});
  EXPECT_DEATH(std::exit(*buffer.data()), "host code touched device memory");
}

}  // namespace
}  // namespace fp8opt::test
