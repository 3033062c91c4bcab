// A model of the GPU's conversion instructions, from the PTX manual. It shares nothing with our codecs.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace fp8opt::emulation {

struct NarrowFormat {
  int bits;
  int mantissa_bits;
  int min_exponent;
  std::uint32_t overflow_code;  // infinity, or the largest value where the instruction saturates
};

inline constexpr NarrowFormat kF16{16, 10, -14, 0x7C00};
inline constexpr NarrowFormat kBf16{16, 7, -126, 0x7F80};
inline constexpr NarrowFormat kE4m3{8, 3, -6, 0x7E};
inline constexpr NarrowFormat kE5m2{8, 2, -14, 0x7B};

// Whatever its operands, an operation on floats that has no number for a result makes this one NaN.
inline float as_result(float value) { return std::isnan(value) ? std::bit_cast<float>(0x7FFFFFFF) : value; }

inline double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<std::uint64_t>(1023 + exponent) << 52);
}

// cvt.rn: counts the steps of the value's binade, rounding ties to even.
inline std::uint32_t convert_from_float(const NarrowFormat& format, float value) {
  const std::uint32_t sign_bit = 1U << (format.bits - 1);
  if (std::isnan(value)) return sign_bit - 1;
  const std::uint32_t sign = std::signbit(value) ? sign_bit : 0;
  if (std::isinf(value)) return sign | format.overflow_code;
  const int field = static_cast<int>(std::bit_cast<std::uint32_t>(value) >> 23 & 0xFF);
  const int exponent = std::max(field - 127, format.min_exponent);
  const double steps = std::rint(std::fabs(value) * power_of_two(format.mantissa_bits - exponent));
  const auto code =
      static_cast<std::uint32_t>(((exponent - format.min_exponent) << format.mantissa_bits) + steps);
  return sign | std::min(code, format.overflow_code);
}

// Exact, for a finite code.
inline float value_of(const NarrowFormat& format, std::uint32_t code) {
  const std::uint32_t sign_bit = 1U << (format.bits - 1);
  const int magnitude = static_cast<int>(code & (sign_bit - 1));
  const int binade = std::max((magnitude >> format.mantissa_bits) - 1, 0);
  const double value = (magnitude - (binade << format.mantissa_bits)) *
                       power_of_two(binade + format.min_exponent - format.mantissa_bits);
  return static_cast<float>((code & sign_bit) != 0 ? -value : value);
}

// cvt.rz.f16.f32: one step back, if rounding to nearest went away from zero.
inline std::uint32_t convert_to_half_toward_zero(float value) {
  const std::uint32_t nearest = convert_from_float(kF16, value);
  if (!std::isfinite(value)) return nearest;
  const bool overflowed = (nearest & 0x7FFF) == kF16.overflow_code;
  return overflowed || std::fabs(value_of(kF16, nearest)) > std::fabs(value) ? nearest - 1 : nearest;
}

inline std::uint32_t convert_e4m3_to_half(std::uint32_t code) {
  return convert_from_float(kF16, (code & 0x7F) == 0x7F ? NAN : value_of(kE4m3, code));
}

}  // namespace fp8opt::emulation
