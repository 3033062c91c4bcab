// Takes the place of fp8opt/detail/tensor/cuda/ptx.h, with a model of each instruction.
#pragma once

#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>

#include "fp8opt/tensor.h"
#include "tests/emulation/conversions.h"
#include "tests/emulation/fault.h"
#include "tests/emulation/runtime.h"

namespace fp8opt::detail::ptx {

inline bool has_fp8_conversion() { return emulation::machine().compute_capability >= 89; }

inline void mark_general_loop() { ++emulation::counters().general_loops; }

inline void require_fp8_conversion() {
  if (!has_fp8_conversion()) emulation::fault("illegal instruction: FP8 conversion needs sm_89");
}

template <DType Type>
std::uint32_t encode_pair(float first, float second) {
  constexpr emulation::NarrowFormat kFormat = Type == DType::f16    ? emulation::kF16
                                              : Type == DType::bf16 ? emulation::kBf16
                                              : Type == DType::e4m3 ? emulation::kE4m3
                                                                    : emulation::kE5m2;
  if (kFormat.bits == 8) require_fp8_conversion();
  return convert_from_float(kFormat, first) | convert_from_float(kFormat, second) << kFormat.bits;
}

inline std::uint32_t halves_toward_zero(float first, float second) {
  return emulation::convert_to_half_toward_zero(first) | emulation::convert_to_half_toward_zero(second) << 16;
}

inline const std::array<std::uint32_t, 256> kE4m3Halves = [] {
  std::array<std::uint32_t, 256> halves{};
  for (std::uint32_t code = 0; code < halves.size(); ++code)
    halves[code] = emulation::convert_e4m3_to_half(code);
  return halves;
}();

inline std::uint32_t e4m3_pair_to_halves(std::uint16_t pair) {
  require_fp8_conversion();
  return kE4m3Halves[pair & 0xFF] | kE4m3Halves[pair >> 8] << 16;
}

inline float max_magnitude(float amax, float x) {
  return std::isunordered(amax, x) ? std::bit_cast<float>(0x7FFFFFFF) : std::max(amax, std::fabs(x));
}

inline float min_magnitude(float limit, float x) { return std::fmin(limit, std::fabs(x)); }

inline float divide(float a, float b) { return emulation::as_result(a / b); }
inline float square_root(float a) { return emulation::as_result(std::sqrt(a)); }

// A refinement is right only if its estimate and its result are normal numbers, and its remainder is exact.
// The remainder's last place lies 47 binades below the dividend, or the operand of the root.
inline bool has_exact_remainder(float a) { return std::isfinite(a) && std::fabs(a) >= 0x1p-102F; }

inline float quick_divide(float a, float b) {
  const bool is_right = b > 0 && std::isnormal(b) && std::isnormal(1 / b) &&
                        (a == 0 || (has_exact_remainder(a) && std::isnormal(a / b)));
  if (!is_right) emulation::fault("a quick division of operands that it cannot round");
  return a / b;
}

inline float quick_square_root(float a) {
  if (std::signbit(a) || (a != 0 && !has_exact_remainder(a))) {
    emulation::fault("a quick root of an operand that it cannot round");
  }
  return std::sqrt(a);
}

inline void prefetch(const void* address) { emulation::check_access(address, 1); }

inline float if_greater(float a, float b, float then, float otherwise) { return a > b ? then : otherwise; }

inline std::uint64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace fp8opt::detail::ptx
