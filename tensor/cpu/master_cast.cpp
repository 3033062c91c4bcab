#include "tensor/cpu/master_cast.h"

#include <algorithm>
#include <cstring>

#include "tensor/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/cpu/master_cast.cpp"
#include <hwy/foreach_target.h>

#include "tensor/cpu/integers-inl.h"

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

template <DType Master>
HWY_NOINLINE void encode_as_floats(const std::uint8_t* halves, const std::uint8_t* scale, std::uint8_t* codes,
                                   int count, float multiplier) {
  const Float master_scale = splat(scalar::e8m0_value(*scale));
  for (int i = 0; i < count; i += kLanes) {
    const Float value = mul(load_values<Master>(halves, i), master_scale);
    store_bytes(encode_nearest<kType>(value, splat(multiplier)), codes + i);
  }
}

// The encoding_exponent of a block. If that is not finite, one so large that all of it goes through floats.
HWY_INLINE Bits block_exponent(Bits amax, Float multiplier) {
  return if_above(splat_bits(kInfinityBits), amax, encoding_exponent(multiplier), splat_bits(0xFFFF));
}

// The argument of the master's cast to E4M3. Masters that might be subnormal as floats go through floats.
template <DType Master>
HWY_INLINE Bits boundary_of(Bits exponent, Bits master_scale_code) {
  const Bits binades =
      if_above(splat_bits(kMinScaleCode), master_scale_code, splat_bits(31), exponent - master_scale_code);
  return Master == DType::f16 ? last_subnormal_after(binades) : least_normal_field(binades);
}

template <DType Master, int Count>
HWY_INLINE void encode(Cursor at, std::uint32_t boundary, const float& multiplier) {
  const auto slowly = [&](int begin, int end) {
    encode_as_floats<Master>(at.halves + 2 * begin, at.scales, at.codes + begin, end - begin, multiplier);
  };
  if constexpr (Master == DType::f16) {
    cast_halves_to_e4m3<Count>(at.halves, boundary, at.codes, slowly);
  } else {
    cast_integers_to_e4m3<Count>(at.halves, boundary, at.codes, slowly);
  }
}

// The largest of Count magnitudes, spread over the halves of the lanes.
template <DType Master, int Count>
HWY_INLINE Pair code_maxima(const std::uint8_t* halves) {
  return Master == DType::f16 ? half_maxima<Count>(halves) : integer_maxima<Count>(halves);
}

template <DType Master>
HWY_INLINE Float value_of_larger_half(Pair magnitudes) {
  const Bits larger = larger_half(magnitudes);
  return Master == DType::f16 ? from_half(narrow(larger)) : from_integer(larger);
}

// Two candidates in a lane for each block.
template <DType Master, int Blocks>
HWY_INLINE Pair mx_maxima(const std::uint8_t* halves) {
  if constexpr (Blocks == 1) {
    return code_maxima<Master, kMxBlock>(halves);
  } else {
    const Float low = hn::BitCast(FloatTag(), mx_maxima<Master, Blocks / 2>(halves));
    const Float high = hn::BitCast(FloatTag(), mx_maxima<Master, Blocks / 2>(halves + Blocks * kMxBlock));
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

template <DType Master>
std::int64_t cast_mx(Cursor at, std::uint8_t* scales, std::int64_t count) {
  constexpr int kGroup = kLanes * kMxBlock;
  // The scales of a batch come first, so that the encoding never waits for their long chain of instructions.
  constexpr int kBatch = 8;
  for (std::int64_t left = count / kGroup; left > 0; left -= kBatch) {
    const std::size_t blocks = kLanes * std::min<std::int64_t>(left, kBatch);
    alignas(64) float multipliers[kBatch * kLanes];
    alignas(64) std::uint32_t boundaries[kBatch * kLanes];
    for (std::size_t block = 0; block < blocks; block += kLanes) {
      const Cursor group = at.after(block * kMxBlock);
      for (int line = 0; line < kGroup; line += 64)
        __builtin_prefetch(group.codes + kPrefetchBytes + line, 1);
      const Float largest = value_of_larger_half<Master>(mx_maxima<Master, kLanes>(group.halves));
      const Bits master_codes = mx_master_scale_codes(group);
      const Bits amax = magnitude_bits(mul(largest, e8m0_value(master_codes)));
      const BlockScale scale = mxfp8_scale<kType>(amax);
      store_bytes(scale.stored, scales + block);
      store_floats(scale.multiplier, multipliers + block);
      hn::Store(boundary_of<Master>(block_exponent(amax, scale.multiplier), master_codes), BitsTag(),
                boundaries + block);
    }
#pragma GCC unroll 4
    for (std::size_t block = 0; block < blocks; ++block) {
      encode<Master, kMxBlock>(at.after(block * kMxBlock), boundaries[block], multipliers[block]);
    }
    at = at.after(blocks * kMxBlock);
    scales += blocks;
  }
  return count / kGroup * kGroup;
}

// Up to kBlocksAcross blocks of 128x128 that stand side by side. Both passes go along the rows.
template <DType Master>
void cast_squares(Cursor corner, std::int64_t rows, std::int64_t cols, std::ptrdiff_t blocks, float* scales) {
  static_assert(kBlockwise == kStateBlock, "a row of a square has one scale of the master");
  Bits maxima[kBlocksAcross];
  for (std::ptrdiff_t block = 0; block < blocks; ++block) maxima[block] = splat_bits(0);
  for (std::int64_t row = 0; row < rows; ++row) {
    Cursor at = corner.after(row * cols);
    for (std::ptrdiff_t block = 0; block < blocks; ++block, at = at.after(kStateBlock)) {
      __builtin_prefetch(at.codes, 1, 2);
      __builtin_prefetch(at.codes + 64, 1, 2);
      const Pair both = code_maxima<Master, kStateBlock>(at.halves);
      const Float largest = Master == DType::f16 ? folded_maxima(both) : from_integer(larger_half(both));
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
      const Bits boundary = boundary_of<Master>(splat_bits(exponents[block]), splat_bits(*at.scales));
      encode<Master, kStateBlock>(at, first_lane(boundary), multipliers[block]);
    }
  }
}

template <DType Master>
std::int64_t cast_from(const TensorRef& source, const TensorRef& destination, Range range) {
  const auto cursor = [&](std::int64_t element) {
    return Cursor{source.codes_at(element), source.flat_scale_at(element), destination.codes_at(element)};
  };
  const std::int64_t cols = destination.cols;
  if (destination.scaling == Scaling::mxfp8 && cols % kMxBlock == 0) {
    return range.begin +
           cast_mx<Master>(cursor(range.begin), destination.block_scale_at(0, range.begin), range.size());
  }
  if (destination.scaling != Scaling::block_128x128 || cols % kStateBlock != 0) return range.begin;
  for (std::int64_t row = range.begin / cols; row < range.end / cols; row += kStateBlock) {
    for (std::int64_t col = 0; col < cols; col += std::int64_t{kBlocksAcross} * kStateBlock) {
      cast_squares<Master>(cursor(row * cols + col),
                           std::min<std::int64_t>(range.end / cols - row, kStateBlock), cols,
                           std::min<std::int64_t>((cols - col) / kStateBlock, kBlocksAcross),
                           reinterpret_cast<float*>(destination.block_scale_at(row, col)));
    }
  }
  return range.end;
}

std::int64_t master_cast(const TensorRef& source, const TensorRef& destination, Range range) {
  constexpr StorageSet kMasters = set_of(Storage::scaled_f16, Storage::scaled_i16);
  if (!is_among(source.storage(), kMasters) || source.scale_inv != nullptr || destination.dtype != kType)
    return range.begin;
  const auto cast =
      visit<kMasters>(set_of(source.storage()), [](auto form) { return &cast_from<decltype(form)::kCode>; });
  return cast(source, destination, range);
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
