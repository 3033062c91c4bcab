// The number types of codec-inl.h with one lane: what a GPU thread uses, and a CPU without vectors.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "fp8opt/detail/macros.h"
#include "fp8opt/detail/tensor/noise.h"
#include "fp8opt/detail/tensor/scalar_arithmetic.h"
#include "fp8opt/detail/tensor/storage.h"

#define FP8OPT_LANE FP8OPT_HOST_DEVICE static inline

namespace fp8opt::detail::scalar {

using Float = float;
using Bits = std::uint32_t;
using Half = std::uint16_t;

FP8OPT_LANE Float splat(float value) { return value; }
FP8OPT_LANE Bits splat_bits(std::uint32_t value) { return value; }
FP8OPT_LANE Half splat_half(std::uint16_t value) { return value; }

FP8OPT_LANE Bits to_bits(Float value) {
  Bits bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

FP8OPT_LANE Float to_float(Bits bits) {
  Float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <int Count, class Unsigned>
FP8OPT_LANE Unsigned shift_left(Unsigned value) {
  return static_cast<Unsigned>(value << Count);
}

template <int Count>
FP8OPT_LANE Bits shift_right(Bits value) {
  return value >> Count;
}

// These three compare as signed integers, which orders floats that are not negative.
FP8OPT_LANE Bits if_above(Bits a, Bits b, Bits then, Bits otherwise) {
  return static_cast<std::int32_t>(a) > static_cast<std::int32_t>(b) ? then : otherwise;
}
FP8OPT_LANE Bits max_bits(Bits a, Bits b) { return if_above(a, b, a, b); }
FP8OPT_LANE Bits min_bits(Bits a, Bits b) { return if_above(a, b, b, a); }

FP8OPT_LANE Bits widen(Half value) { return value; }

// The high halves of two lanes, side by side.
FP8OPT_LANE Bits high_halves(Bits low, Bits high) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, 0x7632);
#else
  return low >> 16 | (high & 0xFFFF0000);
#endif
}

#ifdef __CUDA_ARCH__
FP8OPT_LANE Bits nearest_integer(Float value) {
  Bits integer;
  asm("cvt.rni.s32.f32 %0, %1;" : "=r"(integer) : "f"(value));
  return integer;
}

FP8OPT_LANE Float from_half(Half half) {
  Float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

FP8OPT_LANE Half to_half(Float value) {
  Half half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

FP8OPT_LANE Half to_half_toward_zero(Float value) {
  Half half;
  asm("cvt.rz.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}
#else
// Ties to even, for a value within the range of a signed integer.
FP8OPT_LANE Bits nearest_integer(Float value) { return static_cast<Bits>(lrintf(value)); }

FP8OPT_LANE Float from_half(Half half) {
  const Bits sign = Bits{half & 0x8000U} << 16;
  const Bits magnitude = half & 0x7FFFU;
  if (magnitude >= 0x7C00) return to_float(sign | 0x7F800000 | magnitude << 13);
  if (magnitude < 0x400) return to_float(sign | to_bits(mul(static_cast<float>(magnitude), 0x1p-24F)));
  return to_float(sign | ((magnitude << 13) + (112U << 23)));  // the biases are 127 and 15
}

// Rounds to nearest, ties to even.
FP8OPT_LANE Half to_half(Float value) {
  const Bits magnitude = to_bits(value) & 0x7FFFFFFF;
  Bits code = 0;
  if (magnitude >= to_bits(65520.0F)) {
    code = magnitude > 0x7F800000 ? 0x7FFF : 0x7C00;
  } else if (magnitude < to_bits(0x1p-14F)) {
    code = to_bits(add(to_float(magnitude), 0.5F)) - to_bits(0.5F);  // the sum's last place is 2^-24
  } else {
    code = (magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;  // a tie carries only if odd
  }
  return static_cast<Half>(code | (to_bits(value) >> 16 & 0x8000));
}

FP8OPT_LANE Half to_half_toward_zero(Float value) {
  const Half nearest = to_half(value);
  return fabsf(from_half(nearest)) > fabsf(value) ? nearest - 1 : nearest;
}
#endif

#include "fp8opt/detail/tensor/codec-inl.h"
#include "fp8opt/detail/tensor/packed_codec-inl.h"
#include "fp8opt/detail/tensor/recipe_codec-inl.h"
#include "fp8opt/detail/tensor/split_codec-inl.h"

// The factor that a matrix block's stored scale stands for: a value is (code * factor) * scale_inv.
FP8OPT_LANE float block_scale_value(Scaling scaling, const std::uint8_t* stored) {
  if (scaling == Scaling::mxfp8) return e8m0_value(*stored);
  if (is_nvfp4(scaling)) return decode<DType::e4m3>(Half{*stored});
  return *reinterpret_cast<const float*>(stored);
}

}  // namespace fp8opt::detail::scalar

#undef FP8OPT_LANE
