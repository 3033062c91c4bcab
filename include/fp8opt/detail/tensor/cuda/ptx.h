// Single GPU instructions. They are assembly so that no compiler flag changes what they compute. The first of
// a pair of codes is in the low bits.
#pragma once

#include <cstdint>

#include "fp8opt/tensor.h"

namespace fp8opt::detail::ptx {

#if __CUDA_ARCH__ >= 890
#define FP8OPT_FP8_ASM(...) asm(__VA_ARGS__)
__device__ constexpr bool has_fp8_conversion() { return true; }
#else
#define FP8OPT_FP8_ASM(...) __trap()
__device__ constexpr bool has_fp8_conversion() { return false; }
#endif

// To nearest, ties to even. FP8 needs has_fp8_conversion(), and saturates even an infinity.
template <DType Type>
__device__ __forceinline__ std::uint32_t encode_pair(float first, float second) {
  std::uint32_t wide = 0;
  std::uint16_t narrow = 0;
  if constexpr (Type == DType::f16) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(wide) : "f"(first), "f"(second));
  } else if constexpr (Type == DType::bf16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(wide) : "f"(first), "f"(second));
  } else if constexpr (Type == DType::e4m3) {
    FP8OPT_FP8_ASM("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(narrow) : "f"(first), "f"(second));
  } else {
    static_assert(Type == DType::e5m2);
    FP8OPT_FP8_ASM("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(narrow) : "f"(first), "f"(second));
  }
  return wide | narrow;
}

__device__ __forceinline__ std::uint32_t halves_toward_zero(float first, float second) {
  std::uint32_t halves = 0;
  asm("cvt.rz.f16x2.f32 %0, %2, %1;" : "=r"(halves) : "f"(first), "f"(second));
  return halves;
}

// Needs has_fp8_conversion().
__device__ __forceinline__ std::uint32_t e4m3_pair_to_halves([[maybe_unused]] std::uint16_t pair) {
  std::uint32_t halves = 0;
  FP8OPT_FP8_ASM("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

#undef FP8OPT_FP8_ASM

// The larger of amax and |x|, or NaN if either is.
__device__ __forceinline__ float max_magnitude(float amax, float x) {
  asm("{ .reg .f32 t; abs.f32 t, %1; max.NaN.f32 %0, %0, t; }" : "+f"(amax) : "f"(x));
  return amax;
}

// The smaller of limit and |x|, for an x that is not NaN.
__device__ __forceinline__ float min_magnitude(float limit, float x) {
  asm("{ .reg .f32 t; abs.f32 t, %0; min.f32 %0, t, %1; }" : "+f"(x) : "f"(limit));
  return x;
}

__device__ __forceinline__ float divide(float a, float b) {
  asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float square_root(float a) {
  asm("sqrt.rn.f32 %0, %0;" : "+f"(a));
  return a;
}

// The next two are the refinements that div.rn and sqrt.rn make of the hardware's estimates, without their
// tests and branches. They round correctly for the operands that quick_math.h allows.

// The remainder is taken with its sign turned, so that -0 / b stays -0.
__device__ __forceinline__ float quick_divide(float a, float b) {
  asm("{ .reg .f32 r, q, e, n;\n"
      "rcp.approx.ftz.f32 r, %1; // refined\n"
      "neg.f32 n, %1; fma.rn.f32 e, n, r, 0f3F800000; fma.rn.f32 r, r, e, r;\n"
      "mul.rn.f32 q, %0, r; neg.f32 n, %0; fma.rn.f32 e, %1, q, n;\n"
      "neg.f32 n, r; fma.rn.f32 %0, n, e, q; }"
      : "+f"(a)
      : "f"(b));
  return a;
}

// Adding 2^-126 keeps the estimate for zero finite, and changes no other operand.
__device__ __forceinline__ float quick_square_root(float a) {
  asm("{ .reg .f32 r, s, e, n;\n"
      "add.rn.f32 r, %0, 0f00800000;\n"
      "rsqrt.approx.ftz.f32 r, r; // refined\n"
      "mul.rn.f32 s, %0, r; mul.rn.f32 r, r, 0f3F000000;\n"
      "neg.f32 n, s; fma.rn.f32 e, n, s, %0; fma.rn.f32 %0, e, r, s; }"
      : "+f"(a));
  return a;
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// A comment in the PTX, and no instruction. The emulation counts the threads that pass it.
__device__ __forceinline__ void mark_general_loop() { asm volatile("// the update's general loop"); }

__device__ __forceinline__ float if_greater(float a, float b, float then, float otherwise) {
  asm("{ .reg .pred p; setp.gt.f32 p, %1, %2; selp.f32 %0, %3, %0, p; }"
      : "+f"(otherwise)
      : "f"(a), "f"(b), "f"(then));
  return otherwise;
}

__device__ __forceinline__ std::uint64_t nanoseconds() {
  std::uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

}  // namespace fp8opt::detail::ptx
