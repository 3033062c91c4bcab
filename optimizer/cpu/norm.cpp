// Every backend sums a block of 128 squares in this order: partial j, for j below 32, chains the elements j,
// j + 32, j + 64 and j + 96 by FMA; then neighbouring partials are added, five times over.
#include "optimizer/cpu/norm.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "optimizer/cpu/gradient_scales.h"
#include "tensor/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimizer/cpu/norm.cpp"
#include <hwy/foreach_target.h>

#include "tensor/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {
namespace {

constexpr int kPartials = 32;
constexpr int kBatchBlocks = 32;  // reduced together, so that the last additions still fill a vector
constexpr int kBatch = kBatchBlocks * kNormBlock;
constexpr int kPrefetchBytes = 4096;

using Sums = float[kBatchBlocks];

struct Scales {
  float of_all;
  const std::uint8_t* of_blocks = nullptr;

  HWY_INLINE float of(int block) const {
    return of_blocks == nullptr ? of_all : of_all * scalar::e8m0_value(of_blocks[block]);
  }
};

template <DType Type, bool Scaled>
HWY_INLINE Float partial_sums(const std::uint8_t* codes, int index, Float scale) {
  Float sums = splat(0);
#pragma GCC unroll 4
  for (int offset = 0; offset < kNormBlock; offset += kPartials) {
    const Float value = load_values<Type>(codes, index + offset);
    const Float x = Scaled ? mul(value, scale) : value;
    sums = mul_add(x, x, sums);
  }
  return sums;
}

// The partials that start at `index`, two vectors of them, with neighbours added.
template <DType Type, bool Scaled>
HWY_INLINE Float paired_sums(const std::uint8_t* codes, int index, Float scale) {
  if constexpr (Type == DType::bf16) {
    // Neighbours share a lane, so no shuffle is needed.
    Float even = splat(0);
    Float odd = splat(0);
#pragma GCC unroll 4
    for (int offset = 0; offset < kNormBlock; offset += kPartials) {
      const Bits both = to_bits(load_floats(codes + (index + offset) * kCodeBytes<Type>));
      const Float low = to_float(shift_left<16>(both));
      const Float high = to_float(both & splat_bits(0xFFFF0000));
      even = mul_add(low, low, even);
      odd = mul_add(high, high, odd);
    }
    return add(even, odd);
  }
  return add_neighbours(partial_sums<Type, Scaled>(codes, index, scale),
                        partial_sums<Type, Scaled>(codes, index + kLanes, scale));
}

template <DType Type>
HWY_INLINE void prefetch_beyond(const std::uint8_t* block) {
#pragma GCC unroll 8
  for (int line = 0; line < kNormBlock * kCodeBytes<Type>; line += 64) {
    __builtin_prefetch(block + line + kPrefetchBytes);
  }
}

// `source` is the gradient's own memory, which `codes` may be a wider copy of.
template <DType Type, bool Scaled, DType Source = Type>
HWY_INLINE void sum_codes(const std::uint8_t* codes, const std::uint8_t* source, int blocks, Scales scales,
                          Sums& sums) {
  alignas(64) float level[kBatchBlocks * kPartials / 2];
  for (int block = 0; block < blocks; ++block) {
    const int start = block * kNormBlock;
    prefetch_beyond<Source>(source + start * kCodeBytes<Source>);
    const Float scale = splat(Scaled ? scales.of(block) : 1);
    for (int j = 0; j < kPartials; j += 2 * kLanes) {
      store_floats(paired_sums<Type, Scaled>(codes, start + j, scale), level + (block * kPartials + j) / 2);
    }
  }
  const int padded = static_cast<int>(round_up(blocks, kLanes));
  std::fill(level + blocks * kPartials / 2, level + padded * kPartials / 2, 0.0F);
  for (int count = padded * kPartials / 2; count > padded; count /= 2) {
    for (int i = 0; i < count; i += 2 * kLanes) {
      store_floats(add_neighbours(load_floats(level + i), load_floats(level + i + kLanes)), level + i / 2);
    }
  }
  for (int block = 0; block < padded; block += kLanes) store_floats(load_floats(level + block), sums + block);
}

// For FP8, a sum that is not finite only says that the batch has to be decoded.
template <DType Type, bool Scaled>
void sum_blocks(const std::uint8_t* codes, int blocks, Scales scales, Sums& sums) {
#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0
  if constexpr (kCodeBytes<Type> == 1) {
    // FP8 is first widened to FP16 in pairs, which fill the registers.
    alignas(64) std::uint8_t halves[2 * kBatch];
    Pair largest = splat_pair(0);
    for (int start = 0; start < blocks * kNormBlock; start += kNormBlock) {
      Pair largest_here = splat_pair(0);
#pragma GCC unroll 16
      for (int i = 0; i < kNormBlock; i += kPairLanes) {
        // E4M3's NaN is the largest magnitude, and a square needs no sign.
        const Pair pair = load_byte_pair<Type>(codes + start + i);
        const Pair kept = Type == DType::e4m3 ? half_magnitudes(pair) : pair;
        largest_here = i == 0 ? kept : hn::Max(largest_here, kept);
        store_pair(kept, halves + 2 * (start + i));
      }
      largest = hn::Max(largest, largest_here);
    }
    sum_codes<DType::f16, true, Type>(halves, codes, blocks,
                                      {scales.of_all / kHalfAlignment<Type>, scales.of_blocks}, sums);
    if (Type == DType::e4m3 && !hn::AllFalse(PairTag(), hn::Eq(largest, splat_pair(0x3F80)))) sums[0] = NAN;
    return;
  }
#endif
  sum_codes<Type, Scaled>(codes, codes, blocks, scales, sums);
}

void sum_decoded_blocks(const float* values, int blocks, float prescale, Sums& sums) {
  sum_blocks<DType::f32, true>(reinterpret_cast<const std::uint8_t*>(values), blocks, {prescale}, sums);
}

// Sums whole blocks straight from the gradient's memory. Returns false for a gradient that has to be decoded.
bool sum_in_place(const TensorRef& grad, std::int64_t begin, int blocks, Sums& sums) {
  const Scales scales{grad.scale_inv != nullptr ? *grad.scale_inv : 1,
                      has_foldable_scales(grad) ? grad.flat_scale_at(begin) : nullptr};
  const bool is_plain = !has_blocks(grad.scaling) && is_among(grad.storage(), kCommonStorages) &&
                        (scales.of_all == 1 || format_of(grad.dtype).bits == 8);
  if (!is_plain && scales.of_blocks == nullptr) return false;
  const auto kernel = visit<kCommonStorages | kScaledGradients>(set_of(grad.storage()), [](auto form) {
    using F = decltype(form);
    return &sum_blocks < F::kCode, F::kBytes == 1 || F::kScaled > ;
  });
  kernel(grad.codes_at(begin), blocks, scales, sums);
  return true;
}

// Unused embedding rows and idle experts are common. A sum of zero may also be one of tiny values.
bool are_ordinary_or_zeros(const TensorRef& grad, std::int64_t begin, int blocks, const Sums& sums) {
  static constexpr std::uint8_t kZeros[kNormBlock * sizeof(float)] = {};
  for (int block = 0; block < blocks; ++block) {
    if (HWY_LIKELY(is_ordinary_sum(scalar::to_bits(sums[block])))) continue;
    const std::uint8_t* codes = grad.codes_at(begin + block * kNormBlock);
    if (sums[block] != 0 || std::memcmp(codes, kZeros, code_bytes(grad.dtype, kNormBlock)) != 0) return false;
  }
  return true;
}

// A tail, a gradient with block scales, or a batch with a block whose sum is tiny, huge or not finite.
bool add_decoded_batch(const Caster& caster, const TensorRef& grad, Range batch, ExactSum& total) {
  alignas(64) float values[kBatch];
  for_each_tile(batch,
                [&](TileSpan span) { caster.load(grad, span, 1, values + (span.begin - batch.begin)); });
  const int blocks = static_cast<int>(ceil_div(batch.size(), kNormBlock));
  Sums sums;
  Sums small;
  Sums large;
  sum_decoded_blocks(values, blocks, 1, sums);
  bool have_small = false;
  bool have_large = false;
  for (int block = 0; block < blocks; ++block) {
    if (is_ordinary_sum(scalar::to_bits(sums[block]))) {
      total.add(ExactSum::term(scalar::to_bits(sums[block]), 0));
    } else if (sums[block] < kSmallBlockSum) {
      if (!std::exchange(have_small, true)) sum_decoded_blocks(values, blocks, kSmallPrescale, small);
      total.add(ExactSum::term(scalar::to_bits(small[block]), kSmallSumExponent));
    } else {
      if (!std::exchange(have_large, true)) sum_decoded_blocks(values, blocks, kLargePrescale, large);
      if (scalar::magnitude_bits(large[block]) >= scalar::kInfinityBits) return false;
      total.add(ExactSum::term(scalar::to_bits(large[block]), kLargeSumExponent));
    }
  }
  return true;
}

// Ordinary sums that lie within a digit of each other, as nearly all do, make one integer without rounding.
bool add_together(const Sums& sums, int blocks, ExactSum& total) {
  std::uint32_t least = ~0U;
  std::uint32_t most = 0;
  for (int block = 0; block < blocks; ++block) {
    least = std::min(least, scalar::to_bits(sums[block]));
    most = std::max(most, scalar::to_bits(sums[block]));
  }
  const std::uint32_t field = least >> 23;
  if (!is_ordinary_sum(least) || !is_ordinary_sum(most) || (most >> 23) - field > ExactSum::kDigitBits)
    return false;

  std::uint64_t units = 0;
  for (int block = 0; block < blocks; ++block) {
    const std::uint32_t bits = scalar::to_bits(sums[block]);
    units += std::uint64_t{(bits & 0x7FFFFF) | 0x800000} << ((bits >> 23) - field);
  }
  // The least sum's power of two is 2^23 of those units.
  const ExactSum::Term power = ExactSum::term(field << 23, 0);
  const std::uint64_t unit = power.digits >> 23;
  total.add(ExactSum::Term{power.word, (units & ExactSum::kDigitMask) * unit});
  total.add(ExactSum::Term{power.word + 1, (units >> ExactSum::kDigitBits) * unit});
  return true;
}

bool add_squares(const Caster& caster, const TensorRef& grad, Range range, ExactSum& total) {
  FP8OPT_CHECK(range.begin % kNormBlock == 0);
  for (std::int64_t begin = range.begin; begin < range.end; begin += kBatch) {
    const Range batch{begin, std::min(begin + kBatch, range.end)};
    const int blocks = static_cast<int>(batch.size() / kNormBlock);
    Sums sums;
    const bool has_sums = batch.size() % kNormBlock == 0 && sum_in_place(grad, begin, blocks, sums);
    if (has_sums && add_together(sums, blocks, total)) continue;
    if (has_sums && are_ordinary_or_zeros(grad, begin, blocks, sums)) {
      for (int block = 0; block < blocks; ++block) total.add(ExactSum::term(scalar::to_bits(sums[block]), 0));
    } else if (!add_decoded_batch(caster, grad, batch, total)) {
      return false;
    }
  }
  return true;
}

}  // namespace
}  // namespace fp8opt::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8opt::detail {

AddSquares add_squares_for(InstructionSet instruction_set) {
  return FP8OPT_FOR_INSTRUCTION_SET(instruction_set, add_squares);
}

}  // namespace fp8opt::detail
#endif
