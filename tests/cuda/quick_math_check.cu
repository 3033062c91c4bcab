#include "fp8opt/detail/tensor/cuda/quick_math.h"
#include "tests/cuda/quick_math_check.h"

namespace fp8opt::test {
namespace {

namespace gpu = detail::gpu;
namespace ptx = detail::ptx;
namespace scalar = detail::scalar;

constexpr int kThreads = 128;
constexpr int kBlocksPerMultiprocessor = 8;

template <class Body>
FP8OPT_DEVICE void for_each_float(std::uint32_t stride, const Body& body) {
  const std::uint64_t thread = blockIdx.x * kThreads + threadIdx.x;
  const std::uint64_t step = std::uint64_t{gridDim.x} * kThreads * stride;
  for (std::uint64_t bits = thread * stride; bits >> 32 == 0; bits += step) {
    body(scalar::to_float(static_cast<std::uint32_t>(bits)));
  }
}

FP8OPT_DEVICE void expect_same(float actual, float expected, std::uint32_t* wrong) {
  if (scalar::to_bits(actual) != scalar::to_bits(expected)) atomicOr(wrong, 1U);
}

__global__ void roots_kernel(std::uint32_t stride, std::uint32_t* wrong) {
  for_each_float(stride, [&](float a) {
    float root[1];
    gpu::square_roots(root, {a});
    expect_same(root[0], ptx::square_root(a), wrong);
  });
}

__global__ void quotients_kernel(std::uint32_t stride, std::uint32_t* wrong) {
  for_each_float(stride, [&](float b) {
    const auto check = [&](float a) {
      float quotient[1];
      gpu::quotients(quotient, {a}, {b});
      expect_same(quotient[0], ptx::divide(a, b), wrong);
    };
    const std::uint64_t random = detail::mix64(scalar::to_bits(b));
    const float any = scalar::to_float(static_cast<std::uint32_t>(random));
    const float next = scalar::to_float(scalar::to_bits(any) + 1);
    const std::uint32_t mantissa = random >> 41;
    check(any);
    check(scalar::mul_add(b, any, scalar::mul(b, scalar::mul(scalar::sub(next, any), 0.5F))));  // near a tie
    check(0.0F);
    check(-0.0F);
    check(1);
    check(scalar::to_float(gpu::bits_of_power(-85) | mantissa));  // the ends of the quick range
    check(scalar::to_float(gpu::bits_of_power(59) | mantissa));
  });
}

unsigned full_grid(const detail::CudaStream& stream) {
  return stream.grid_for(INT32_MAX, kBlocksPerMultiprocessor);
}

}  // namespace

void check_roots(const detail::CudaStream& stream, std::uint32_t stride, std::uint32_t* wrong) {
  stream.launch("checking roots", roots_kernel, full_grid(stream), kThreads, stride, wrong);
}

void check_quotients(const detail::CudaStream& stream, std::uint32_t stride, std::uint32_t* wrong) {
  stream.launch("checking quotients", quotients_kernel, full_grid(stream), kThreads, stride, wrong);
}

}  // namespace fp8opt::test
