#include "tensor/cpu/master_cast.h"

#include <algorithm>
#include <cstring>

#include "tensor/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/cpu/master_cast.cpp"
#include <hwy/foreach_target.h>

#include "tensor/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {
namespace {

#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0

constexpr DType kType = DType::e4m3;
constexpr int kMxBlock = block_of(Scaling::mxfp8).cols;
constexpr int kBlocksAcross = 32;
constexpr int kPrefetchBytes = 2048;

// Consecutive elements, from the start of a block of the master.
struct Cursor {
  const std::uint8_t* halves;
  const std::uint8_t* scales;
  std::uint8_t* codes;

  HWY_INLINE Cursor after(std::size_t count) const {
    return {halves + 2 * count, scales + count / kStateBlock, codes + count};
  }
};

HWY_INLINE Float master_scale(Cursor at) { return splat(scalar::e8m0_value(*at.scales)); }

HWY_NOINLINE void encode_as_floats(const std::uint8_t* halves, const std::uint8_t* scale, std::uint8_t* codes,
                                   int count, float multiplier) {
  const Float master_scale = splat(scalar::e8m0_value(*scale));
  for (int i = 0; i < count; i += kLanes) {
    const Float value = mul(load_values<DType::f16>(halves, i), master_scale);
    store_bytes(encode_nearest<kType>(value, splat(multiplier)), codes + i);
  }
}

// The encoding_exponent of a block. If that is not finite, one so large that all of it goes through floats.
HWY_INLINE Bits block_exponent(Bits amax, Float multiplier) {
  return if_above(splat_bits(kInfinityBits), amax, encoding_exponent(multiplier), splat_bits(0xFFFF));
}

// The argument of cast_halves_to_e4m3. Masters that might be subnormal as floats go through floats.
HWY_INLINE Bits last_subnormal_of(Bits exponent, Bits master_scale_code) {
  return last_subnormal_after(
      if_above(splat_bits(kMinScaleCode), master_scale_code, splat_bits(31), exponent - master_scale_code));
}

template <int Count>
HWY_INLINE void encode(Cursor at, std::uint32_t last_subnormal, const float& multiplier) {
  cast_halves_to_e4m3<Count>(at.halves, last_subnormal, at.codes, [&](int begin, int end) {
    encode_as_floats(at.halves + 2 * begin, at.scales, at.codes + begin, end - begin, multiplier);
  });
}

// Two FP16 candidates in a lane for each block.
template <int Blocks>
HWY_INLINE Pair mx_maxima(const std::uint8_t* halves) {
  if constexpr (Blocks == 1) {
    return half_maxima<kMxBlock>(halves);
  } else {
    const Float low = hn::BitCast(FloatTag(), mx_maxima<Blocks / 2>(halves));
    const Float high = hn::BitCast(FloatTag(), mx_maxima<Blocks / 2>(halves + Blocks * kMxBlock));
    return hn::Max(hn::BitCast(PairTag(), even_lanes(low, high)),
                   hn::BitCast(PairTag(), odd_lanes(low, high)));
  }
}

// The master's scale code for each of kLanes blocks. Four share one, so lane i shifts byte i / 4 down.
HWY_INLINE Bits mx_master_scale_codes(Cursor at) {
  static_assert(kStateBlock == 4 * kMxBlock && kLanes <= 16);
  std::uint32_t codes = 0;
  std::memcpy(&codes, at.scales, kLanes / 4);
  return (splat_bits(codes) >> shift_left<3>(shift_right<2>(lane_numbers()))) & splat_bits(0xFF);
}

std::int64_t cast_mx(Cursor at, std::uint8_t* scales, std::int64_t count) {
  constexpr int kGroup = kLanes * kMxBlock;
  // The scales of a batch come first, so that the encoding never waits for their long chain of instructions.
  constexpr int kBatch = 8;
  for (std::int64_t left = count / kGroup; left > 0; left -= kBatch) {
    const std::size_t blocks = kLanes * std::min<std::int64_t>(left, kBatch);
    alignas(64) float multipliers[kBatch * kLanes];
    alignas(64) std::uint32_t last_subnormals[kBatch * kLanes];
    for (std::size_t block = 0; block < blocks; block += kLanes) {
      const Cursor group = at.after(block * kMxBlock);
      for (int line = 0; line < kGroup; line += 64)
        __builtin_prefetch(group.codes + kPrefetchBytes + line, 1);
      const Bits both = hn::BitCast(BitsTag(), mx_maxima<kLanes>(group.halves));
      const Half largest = narrow(max_bits(both & splat_bits(0xFFFF), shift_right<16>(both)));
      const Bits master_codes = mx_master_scale_codes(group);
      const Bits amax = magnitude_bits(mul(from_half(largest), e8m0_value(master_codes)));
      const BlockScale scale = mxfp8_scale<kType>(amax);
      store_bytes(scale.stored, scales + block);
      store_floats(scale.multiplier, multipliers + block);
      hn::Store(last_subnormal_of(block_exponent(amax, scale.multiplier), master_codes), BitsTag(),
                last_subnormals + block);
    }
#pragma GCC unroll 4
    for (std::size_t block = 0; block < blocks; ++block) {
      encode<kMxBlock>(at.after(block * kMxBlock), last_subnormals[block], multipliers[block]);
    }
    at = at.after(blocks * kMxBlock);
    scales += blocks;
  }
  return count / kGroup * kGroup;
}

// Up to kBlocksAcross blocks of 128x128 that stand side by side. Both passes go along the rows.
void cast_squares(Cursor corner, std::int64_t rows, std::int64_t cols, std::ptrdiff_t blocks, float* scales) {
  static_assert(kBlockwise == kStateBlock, "a row of a square has one scale of the master");
  Bits maxima[kBlocksAcross];
  for (std::ptrdiff_t block = 0; block < blocks; ++block) maxima[block] = splat_bits(0);
  for (std::int64_t row = 0; row < rows; ++row) {
    Cursor at = corner.after(row * cols);
    for (std::ptrdiff_t block = 0; block < blocks; ++block, at = at.after(kStateBlock)) {
      __builtin_prefetch(at.codes, 1, 2);
      __builtin_prefetch(at.codes + 64, 1, 2);
      const Float largest = folded_maxima(half_maxima<kStateBlock>(at.halves));
      maxima[block] = max_bits(maxima[block], magnitude_bits(mul(largest, master_scale(at))));
    }
  }
  float multipliers[kBlocksAcross];
  std::uint32_t exponents[kBlocksAcross];
  for (std::ptrdiff_t block = 0; block < blocks; ++block) {
    const Bits amax = max_across_lanes(maxima[block]);
    const BlockScale scale = blockwise_scale<kType>(amax);
    scales[block] = scalar::to_float(first_lane(scale.stored));
    multipliers[block] = hn::GetLane(scale.multiplier);
    exponents[block] = first_lane(block_exponent(amax, scale.multiplier));
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    Cursor at = corner.after(row * cols);
    for (std::ptrdiff_t block = 0; block < blocks; ++block, at = at.after(kStateBlock)) {
      const Bits last_subnormal = last_subnormal_of(splat_bits(exponents[block]), splat_bits(*at.scales));
      encode<kStateBlock>(at, first_lane(last_subnormal), multipliers[block]);
    }
  }
}

std::int64_t master_cast(const TensorRef& source, const TensorRef& destination, Range range) {
  const bool is_master = source.storage() == Storage::scaled_f16 && source.scale_inv == nullptr;
  if (!is_master || destination.dtype != kType) return range.begin;
  const auto cursor = [&](std::int64_t element) {
    return Cursor{source.codes_at(element), source.flat_scale_at(element), destination.codes_at(element)};
  };
  const std::int64_t cols = destination.cols;
  if (destination.scaling == Scaling::mxfp8 && cols % kMxBlock == 0) {
    return range.begin +
           cast_mx(cursor(range.begin), destination.block_scale_at(0, range.begin), range.size());
  }
  if (destination.scaling != Scaling::block_128x128 || cols % kStateBlock != 0) return range.begin;
  for (std::int64_t row = range.begin / cols; row < range.end / cols; row += kStateBlock) {
    for (std::int64_t col = 0; col < cols; col += std::int64_t{kBlocksAcross} * kStateBlock) {
      cast_squares(cursor(row * cols + col), std::min<std::int64_t>(range.end / cols - row, kStateBlock),
                   cols, std::min<std::int64_t>((cols - col) / kStateBlock, kBlocksAcross),
                   reinterpret_cast<float*>(destination.block_scale_at(row, col)));
    }
  }
  return range.end;
}

#else

std::int64_t master_cast(const TensorRef& /*source*/, const TensorRef& /*destination*/, Range range) {
  return range.begin;
}

#endif

}  // namespace
}  // namespace fp8opt::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8opt::detail {

MasterCast master_cast_for(InstructionSet instruction_set) {
  return FP8OPT_FOR_INSTRUCTION_SET(instruction_set, master_cast);
}

}  // namespace fp8opt::detail
#endif
