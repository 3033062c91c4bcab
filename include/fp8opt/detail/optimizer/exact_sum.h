// A sum of squares that does not depend on the order of its terms: a wide fixed-point integer.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/scalar_lanes.h"

namespace fp8opt::detail {

// Elements whose squares are summed in a fixed tree.
inline constexpr int kNormBlock = 128;
static_assert(kNormBlock == kStateBlock, "work is cut, and tiles are padded, to the state's blocks");

// A block's sum of squares is taken in fp32. One outside [kSmallBlockSum, Inf) is taken again from values
// multiplied by a power of two, so that any finite gradients have a finite, accurate norm.
inline constexpr float kSmallBlockSum = 0x1p-90F;
inline constexpr float kSmallPrescale = 0x1p90F;
inline constexpr int kSmallSumExponent = -180;
inline constexpr float kLargePrescale = 0x1p-70F;
inline constexpr int kLargeSumExponent = 140;

// Whether the bits of a sum lie in that range. Below it, the unsigned difference wraps to a large number.
FP8OPT_HOST_DEVICE inline bool is_ordinary_sum(std::uint32_t bits) {
  return bits - scalar::to_bits(kSmallBlockSum) < scalar::kInfinityBits - scalar::to_bits(kSmallBlockSum);
}

// Each word gathers 24-bit digits and carries nothing, so words add independently, across threads and ranks,
// for up to 2^40 blocks.
struct ExactSum {
  static constexpr int kDigitBits = 24;
  static constexpr std::uint64_t kDigitMask = (1U << kDigitBits) - 1;
  static constexpr int kWords = 26;
  static constexpr int kLowestExponent = -336;  // of the first word's unit; a multiple of kDigitBits

  // value = digits * 2^(kLowestExponent + word * kDigitBits), where digits spans two words.
  struct Term {
    int word;
    std::uint64_t digits;
  };

  // `bits` is a float that stands for itself times 2^exponent.
  FP8OPT_HOST_DEVICE static Term term(std::uint32_t bits, int exponent) {
    FP8OPT_CHECK(bits < scalar::kInfinityBits);
    const std::uint32_t field = bits >> 23;
    const std::uint64_t significand = (bits & 0x7FFFFF) | (field != 0 ? 0x800000 : 0);
    // The significand is an integer in units of 2^(field - 127 - 23), and a subnormal's field counts as 1.
    const std::uint32_t position = (field != 0 ? field : 1) + (exponent - 150 - kLowestExponent);
    return {static_cast<int>(position / kDigitBits), significand << (position % kDigitBits)};
  }

  FP8OPT_HOST_DEVICE void add(Term term) {
    words[term.word] += term.digits & kDigitMask;
    words[term.word + 1] += term.digits >> kDigitBits;
  }

  FP8OPT_HOST_DEVICE void add(const ExactSum& other) {
    for (int i = 0; i < kWords; ++i) words[i] += other.words[i];
  }

  // Carries first, so that equal sums round alike however their digits were spread over the words.
  FP8OPT_HOST_DEVICE double value() const {
    double total = 0;
    double unit = 0x1p-336;
    std::uint64_t carry = 0;
    for (const std::uint64_t word : words) {
      carry += word;
      total += static_cast<double>(carry & kDigitMask) * unit;
      carry >>= kDigitBits;
      unit *= 1U << kDigitBits;
    }
    return total + static_cast<double>(carry) * unit;
  }

  std::uint64_t words[kWords] = {};
};

}  // namespace fp8opt::detail
