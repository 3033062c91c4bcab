#include "tensor/cpu/tiles.h"

#include <algorithm>
#include <cstring>

#include "tensor/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/cpu/tiles.cpp"
#include <hwy/foreach_target.h>

#include "tensor/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {
namespace {

// Whole blocks, whose memory starts at the tile's first element.
struct Blocks {
  std::uint8_t* codes;
  std::uint8_t* scales;
  std::int16_t* remainder;
  int count;  // of elements

  // A whole tile is most likely one of many in a row. Fetching a block at a time keeps memory busy
  // throughout.
  template <DType Type>
  HWY_INLINE void prefetch(int start) const {
    if (count != kTile) return;
    prefetch_ahead<Type>(codes, start);
    if (kCodeBytes<Type> == 2 && remainder != nullptr) prefetch_ahead<Type>(remainder, start);
  }
};

Blocks blocks_of(const TensorRef& tensor, TileSpan span) {
  return {tensor.codes_at(span.begin),
          tensor.scaling == Scaling::flat_128 ? tensor.flat_scale_at(span.begin) : nullptr,
          tensor.remainder != nullptr ? tensor.remainder + (span.begin - tensor.first) : nullptr,
          span.padded()};
}

// A tile that ends inside a block goes through this copy, so that no vector touches memory past the end.
struct PaddedCopy {
  alignas(64) std::uint8_t codes[kTile * sizeof(float)];
  alignas(64) std::int16_t remainder[kTile];

  Blocks in_place_of(const Blocks& blocks) {
    return {codes, blocks.scales, blocks.remainder != nullptr ? remainder : nullptr, blocks.count};
  }
};

void copy_codes(const Blocks& from, const Blocks& to, DType dtype, int count) {
  std::memcpy(to.codes, from.codes, code_bytes(dtype, count));
  if (from.remainder != nullptr) std::memcpy(to.remainder, from.remainder, count * sizeof(std::int16_t));
}

template <DType Type>
HWY_INLINE void load_block(Blocks blocks, int start, Float multiplier, float* HWY_RESTRICT values) {
  if constexpr (kCodeBytes<Type> == 2) {
    if (blocks.remainder != nullptr) {
#pragma GCC unroll 16
      for (int i = 0; i < kBlock; i += kLanes) {
        const Bits remainder = widen(load_halves(blocks.remainder + start + i));
        const Float master = join_master<Type>(load_values<Type>(blocks.codes, start + i), remainder);
        store_floats(mul(master, multiplier), values + i);
      }
      return;
    }
  }
#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0
  if constexpr (Type == DType::e4m3) {
#pragma GCC unroll 8
    for (int i = 0; i < kBlock; i += kPairLanes) {
      const Pair halves = with_e4m3_nans(load_e4m3_pair(blocks.codes + start + i));
      const auto value = [&](Half half)
                             HWY_ATTR { return mul(mul(from_half(half), splat(256)), multiplier); };
      store_floats(value(hn::LowerHalf(HalfTag(), halves)), values + i);
      store_floats(value(hn::UpperHalf(HalfTag(), halves)), values + i + kLanes);
    }
    return;
  }
#endif
#pragma GCC unroll 16
  for (int i = 0; i < kBlock; i += kLanes) {
    store_floats(mul(load_values<Type>(blocks.codes, start + i), multiplier), values + i);
  }
}

template <DType Type>
void load_blocks(Blocks blocks, float scale, float* HWY_RESTRICT values) {
  for (int start = 0; start < blocks.count; start += kBlock) {
    blocks.prefetch<Type>(start);
    const float multiplier =
        blocks.scales != nullptr ? scalar::e8m0_value(blocks.scales[start / kBlock]) : scale;
    load_block<Type>(blocks, start, splat(multiplier), values + start);
  }
}

void multiply(float* values, int count, float factor) {
  if (factor == 1) return;
  for (int i = 0; i < count; i += kLanes)
    store_floats(mul(load_floats(values + i), splat(factor)), values + i);
}

void load(const TensorRef& source, TileSpan span, float factor, float* values) {
  Blocks blocks = blocks_of(source, span);
  PaddedCopy copy;
  if (span.count != blocks.count) {
    std::memset(&copy, 0, sizeof copy);
    copy_codes(blocks, copy.in_place_of(blocks), source.dtype, span.count);
    blocks = copy.in_place_of(blocks);
  }

  // The loops multiply once: by the block's scale, or else by the first of these two that is not 1.
  float scale = source.scale_inv != nullptr ? *source.scale_inv : 1;
  if (scale == 1) std::swap(scale, factor);
  switch (source.dtype) {
    case DType::f32: load_blocks<DType::f32>(blocks, scale, values); break;
    case DType::f16: load_blocks<DType::f16>(blocks, scale, values); break;
    case DType::bf16: load_blocks<DType::bf16>(blocks, scale, values); break;
    case DType::e4m3: load_blocks<DType::e4m3>(blocks, scale, values); break;
    case DType::e5m2: load_blocks<DType::e5m2>(blocks, scale, values); break;
    case DType::ue5m3: load_blocks<DType::ue5m3>(blocks, scale, values); break;
    default: break;
  }
  if (blocks.scales != nullptr) multiply(values, blocks.count, scale);
  multiply(values, blocks.count, factor);
  std::fill(values + span.count, values + blocks.count, 0.0F);
}

HWY_INLINE Bits amax_in_every_lane(const float* values, int count) {
  Bits amax = splat_bits(0);
  for (int start = 0; start < count; start += kBlock) amax = max_bits(amax, amax_lanes(values + start));
  return max_across_lanes(amax);
}

std::uint32_t amax_bits(const float* values, int count) {
  return first_lane(amax_in_every_lane(values, count));
}

template <DType Type, bool Floored>
void store_with_block_scales(Blocks blocks, std::int64_t begin, const TileRounding& rounding,
                             const float* HWY_RESTRICT values) {
  // The reductions come first and together, so that their latencies overlap.
  Bits amax[kTile / kBlock];
  for (int block = 0; block < blocks.count; block += kBlock) {
    amax[block / kBlock] = amax_in_every_lane(values + block, kBlock);
  }
  for (int block = 0; block < blocks.count; block += kBlock) {
    const Bits scale_code = block_scale_code<Type>(amax[block / kBlock]);
    const Float multiplier = e8m0_inverse(scale_code);
    const Bits floor = block_floor<Type>(amax[block / kBlock]);
    blocks.scales[block / kBlock] = static_cast<std::uint8_t>(first_lane(scale_code));
    if (HWY_UNLIKELY(first_lane(amax[block / kBlock]) >= kInfinityBits)) {
      std::memset(blocks.codes + block * kCodeBytes<Type>, 0xFF, kBlock * kCodeBytes<Type>);
      continue;
    }
    const bool stochastic = rounding.stochastic;
    NoiseSequence noise(rounding.noise, rounding.placement.whole_index(begin + block));
#pragma GCC unroll 8
    for (int i = block; i < block + kBlock; i += kLanes) {
      Float scaled = mul(load_floats(values + i), multiplier);
      if constexpr (kIsRaised<Type, Floored>) scaled = raised(scaled, floor);
      if (HWY_LIKELY(stochastic)) {
        store_codes<Type>(stochastic_in_block<Type, Floored>(scaled, noise.next()), blocks.codes, i);
      } else {
        store_codes<Type>(nearest_in_block<Type, Floored>(scaled), blocks.codes, i);
      }
    }
  }
}

template <DType Type, bool Finite>
void store_with_remainder(Blocks blocks, const float* HWY_RESTRICT values) {
  auto* const remainders = reinterpret_cast<std::uint8_t*>(blocks.remainder);
  for (int run = 0; run < blocks.count; run += kQuadLanes) {
    const auto at = [&](int i) HWY_ATTR {
      return split_master<Type, Finite>(load_floats(values + run + i * kLanes));
    };
    const SplitMaster splits[] = {at(0), at(1), at(2), at(3)};
    store_four_codes<Type>([&](int i) HWY_ATTR { return splits[i].code; }, blocks.codes, run);
    store_four_codes<Type>([&](int i) HWY_ATTR { return splits[i].remainder & splat_bits(0xFFFF); },
                           remainders, run);
  }
}

template <DType Type, bool Finite>
__attribute__((flatten)) void store_with_one_scale(Blocks blocks, std::int64_t begin,
                                                   const TileRounding& rounding,
                                                   const float* HWY_RESTRICT values) {
  const Float scale = splat(rounding.scale);
  for (int start = 0; start < blocks.count; start += kBlock) {
    blocks.prefetch<Type>(start);
    const auto store_block = [&](const auto& encode) HWY_ATTR {
      for (int run = start; run < start + kBlock; run += kQuadLanes) {
        store_four_codes<Type>([&](int i) HWY_ATTR { return encode(load_floats(values + run + i * kLanes)); },
                               blocks.codes, run);
      }
    };
    if (rounding.stochastic) {
      NoiseSequence noise(rounding.noise, rounding.placement.whole_index(begin + start));
      store_block([&](Float x) HWY_ATTR { return encode_stochastic<Type, Finite>(x, scale, noise.next()); });
    } else {
      store_block([&](Float x) HWY_ATTR { return encode_nearest<Type, Finite>(x, scale); });
    }
  }
}

// Looking first costs less than the encoders' own care for Inf and NaN.
bool all_finite(const float* values, int count, float scale) {
  return std::max(amax_bits(values, count), scalar::magnitude_bits(scale)) < kInfinityBits;
}

template <DType Type>
void store_blocks(Blocks blocks, std::int64_t begin, bool is_floored, const TileRounding& rounding,
                  float* values) {
  if (blocks.scales == nullptr && blocks.remainder == nullptr) {
    const bool finite = Type == DType::f32 || all_finite(values, blocks.count, rounding.scale);
    (finite ? store_with_one_scale<Type, true> : store_with_one_scale<Type, false>)(blocks, begin, rounding,
                                                                                    values);
    return;
  }
  if constexpr (kCodeBytes<Type> == 2) {
    if (blocks.remainder != nullptr) {
      const bool finite = all_finite(values, blocks.count, 1);
      (finite ? store_with_remainder<Type, true> : store_with_remainder<Type, false>)(blocks, values);
    }
  }
  if constexpr (Type != DType::f32 && Type != DType::bf16) {
    if (blocks.scales != nullptr && (is_floored || Type == DType::ue5m3)) {
      store_with_block_scales<Type, true>(blocks, begin, rounding, values);
    } else if (blocks.scales != nullptr) {
      store_with_block_scales<Type, false>(blocks, begin, rounding, values);
    }
  }
  if (rounding.read_back) load_blocks<Type>(blocks, 1, values);
}

void store(const TensorRef& destination, TileSpan span, const TileRounding& rounding, float* values) {
  const Blocks whole = blocks_of(destination, span);
  PaddedCopy copy;
  const Blocks blocks = span.count == whole.count ? whole : copy.in_place_of(whole);
  const bool is_floored = destination.floored;
  switch (destination.dtype) {
    case DType::f32: store_blocks<DType::f32>(blocks, span.begin, is_floored, rounding, values); break;
    case DType::f16: store_blocks<DType::f16>(blocks, span.begin, is_floored, rounding, values); break;
    case DType::bf16: store_blocks<DType::bf16>(blocks, span.begin, is_floored, rounding, values); break;
    case DType::e4m3: store_blocks<DType::e4m3>(blocks, span.begin, is_floored, rounding, values); break;
    case DType::e5m2: store_blocks<DType::e5m2>(blocks, span.begin, is_floored, rounding, values); break;
    case DType::ue5m3: store_blocks<DType::ue5m3>(blocks, span.begin, is_floored, rounding, values); break;
    default: break;
  }
  if (span.count != whole.count) copy_codes(blocks, whole, destination.dtype, span.count);
}

constexpr TileOps kTileOps{load, store, amax_bits};

}  // namespace
}  // namespace fp8opt::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8opt::detail {

const TileOps& tile_ops(InstructionSet instruction_set) {
  return *FP8OPT_FOR_INSTRUCTION_SET(instruction_set, kTileOps);
}

}  // namespace fp8opt::detail
#endif
