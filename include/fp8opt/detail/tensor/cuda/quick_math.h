// Correctly rounded roots and quotients of several numbers, behind one test of their range. The instructions
// test and branch for each number, and take their slow way for a zero, which every unused embedding row has.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/cuda/ptx.h"
#include "fp8opt/detail/tensor/cuda/words.h"
#include "fp8opt/detail/tensor/scalar_lanes.h"

namespace fp8opt::detail::gpu {

// The extremes of several floats' bits, as unsigned numbers. A negative float or a NaN is above all others.
struct Extremes {
  std::uint32_t least = 0xFFFFFFFF;
  std::uint32_t most = 0;

  FP8OPT_DEVICE void take(std::uint32_t low, std::uint32_t high) {
    least = low < least ? low : least;
    most = high > most ? high : most;
  }
  FP8OPT_DEVICE bool within(std::uint32_t low, std::uint32_t high) const {
    return (least >= low) & (most <= high);  // one branch
  }
};

FP8OPT_DEVICE constexpr std::uint32_t bits_of_power(int exponent) { return (127U + exponent) << 23; }

// The slow way is rare, so it is a loop, which keeps a kernel small. Registers cannot be indexed, so the
// operands pass through the first place in turn.
template <int N, class Operation>
FP8OPT_DEVICE void one_by_one(float (&out)[N], const float (&a)[N], const float (&b)[N],
                              const Operation& operation) {
  float others[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    out[i] = a[i];
    others[i] = b[i];
  }
#pragma unroll 1
  for (int turn = 0; turn < N; ++turn) {
    const float result = operation(out[0], others[0]);
#pragma unroll
    for (int i = 0; i + 1 < N; ++i) {
      out[i] = out[i + 1];
      others[i] = others[i + 1];
    }
    out[N - 1] = result;
  }
}

// Quick for +0, and from 2^-101 up, which is the range of sqrt.rn's own quick way.
template <int N>
FP8OPT_DEVICE void square_roots(float (&out)[N], const float (&a)[N]) {
  Extremes range;
#pragma unroll
  for (int i = 0; i < N; ++i) range.take(scalar::to_bits(a[i]) - 1, scalar::to_bits(a[i]));  // a zero wraps
  if (__builtin_expect(range.within(bits_of_power(-101) - 1, scalar::kInfinityBits - 1), true)) {
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] = ptx::quick_square_root(a[i]);
  } else {
    one_by_one(out, a, a, [](float operand, float /*same*/) { return ptx::square_root(operand); });
  }
}

// Quick where b is in [2^-60, 2^40], and |a| is 0 or in [2^-85, 2^60]. Then the quotient is a normal number,
// and its remainder is exact.
template <int N>
FP8OPT_DEVICE void quotients(float (&out)[N], const float (&a)[N], const float (&b)[N]) {
  Extremes above;
  Extremes below;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const std::uint32_t doubled = 2 * scalar::to_bits(a[i]);  // loses the sign
    above.take(doubled - 1, doubled);
    below.take(scalar::to_bits(b[i]), scalar::to_bits(b[i]));
  }
  const bool is_quick = above.within(2 * bits_of_power(-85) - 1, 2 * bits_of_power(60)) &
                        below.within(bits_of_power(-60), bits_of_power(40));
  if (__builtin_expect(is_quick, true)) {
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] = ptx::quick_divide(a[i], b[i]);
  } else {
    one_by_one(out, a, b, [](float dividend, float divisor) { return ptx::divide(dividend, divisor); });
  }
}

}  // namespace fp8opt::detail::gpu
