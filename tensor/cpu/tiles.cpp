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

// A format as wide as a remainder.
template <class F>
constexpr DType kRemainderCode = F::kRemainderBytes == 2 ? DType::f16 : DType::e4m3;

// Whole blocks, whose memory starts at the tile's first element.
struct Blocks {
  std::uint8_t* codes;
  std::uint8_t* scales;
  std::uint8_t* remainders;
  int count;  // of elements

  // A whole tile is most likely one of many in a row. Fetching a block at a time keeps memory busy.
  template <class F>
  HWY_INLINE void prefetch(int start) const {
    if (count != kTile) return;
    prefetch_ahead<F::kCode>(codes, start);
    if constexpr (F::kSplit) prefetch_ahead<kRemainderCode<F>>(remainders, start);
  }
};

template <class F>
HWY_INLINE Blocks blocks_of(const TensorRef& tensor, TileSpan span) {
  FP8OPT_CHECK(span.count <= kTile && !has_matrix_blocks(tensor.scaling));
  return {tensor.codes_at(span.begin), F::kScaled ? tensor.flat_scale_at(span.begin) : nullptr,
          F::kSplit ? tensor.remainder_at(span.begin) : nullptr, span.padded()};
}

// A tile that ends inside a block goes through this copy, so that no vector touches memory past the end.
template <class F>
struct PaddedCopy {
  alignas(64) std::uint8_t codes[kTile * F::kBytes];
  alignas(64) std::uint8_t remainders[F::kSplit ? kTile * F::kRemainderBytes : 1];

  Blocks in_place_of(const Blocks& blocks) { return {codes, blocks.scales, remainders, blocks.count}; }
};

template <class F>
void copy_codes(const Blocks& from, const Blocks& to, std::size_t count) {
  std::memcpy(to.codes, from.codes, count * F::kBytes);
  if constexpr (F::kSplit) std::memcpy(to.remainders, from.remainders, count * F::kRemainderBytes);
}

template <class F>
HWY_INLINE void load_block(Blocks blocks, int start, Float multiplier, float* HWY_RESTRICT values) {
#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0
  if constexpr (F::kCode == DType::e4m3) {
#pragma GCC unroll 8
    for (int i = 0; i < kStateBlock; i += kPairLanes) {
      const Pair halves = with_e4m3_nans(load_byte_pair<F::kCode>(blocks.codes + start + i));
      const auto value = [&](Half half)
                             HWY_ATTR { return mul(mul(from_half(half), splat(256)), multiplier); };
      store_floats(value(hn::LowerHalf(HalfTag(), halves)), values + i);
      store_floats(value(hn::UpperHalf(HalfTag(), halves)), values + i + kLanes);
    }
    return;
  }
#endif
#pragma GCC unroll 16
  for (int i = 0; i < kStateBlock; i += kLanes) {
    Float value = load_values<F::kCode>(blocks.codes, start + i);
    if constexpr (F::kSplit) {
      const std::uint8_t* remainders = blocks.remainders + (start + i) * kCodeBytes<kRemainderCode<F>>;
      value = join_master<F>(
          value, widen(F::kRemainderBytes == 2 ? load_halves(remainders) : load_bytes(remainders)));
    }
    store_floats(mul(value, multiplier), values + i);
  }
}

template <class F>
HWY_NOINLINE void load_blocks(Blocks blocks, float scale, float* HWY_RESTRICT values) {
  for (int start = 0; start < blocks.count; start += kStateBlock) {
    blocks.prefetch<F>(start);
    const float multiplier = F::kScaled ? scalar::e8m0_value(blocks.scales[start / kStateBlock]) : scale;
    load_block<F>(blocks, start, splat(multiplier), values + start);
  }
}

void multiply(float* values, int count, float factor) {
  if (factor == 1) return;
  for (int i = 0; i < count; i += kLanes)
    store_floats(mul(load_floats(values + i), splat(factor)), values + i);
}

template <class F>
void load_as(const TensorRef& source, TileSpan span, float factor, float* values) {
  Blocks blocks = blocks_of<F>(source, span);
  PaddedCopy<F> copy;
  if (span.count != blocks.count) {
    std::memset(&copy, 0, sizeof copy);
    copy_codes<F>(blocks, copy.in_place_of(blocks), span.count);
    blocks = copy.in_place_of(blocks);
  }

  // The loops multiply once: by the block's scale, or else by the first of these two that is not 1.
  float scale = source.scale_inv != nullptr ? *source.scale_inv : 1;
  if (scale == 1) std::swap(scale, factor);
  load_blocks<F>(blocks, scale, values);
  if constexpr (F::kScaled) multiply(values, blocks.count, scale);
  multiply(values, blocks.count, factor);
  std::fill(values + span.count, values + blocks.count, 0.0F);
}

void load(const TensorRef& source, TileSpan span, float factor, float* values) {
  const auto kernel = visit<(kPlainStorages & ~kRecipeStorages) | kWritableStorages>(
      set_of(source.storage()), [](auto form) { return &load_as<decltype(form)>; });
  kernel(source, span, factor, values);
}

HWY_INLINE Bits amax_in_every_lane(const float* values, int count) {
  Bits amax = splat_bits(0);
  for (int start = 0; start < count; start += kStateBlock) amax = max_bits(amax, amax_lanes(values + start));
  return max_across_lanes(amax);
}

std::uint32_t amax_bits(const float* values, int count) {
  return first_lane(amax_in_every_lane(values, count));
}

template <class F>
void store_with_block_scales(Blocks blocks, std::int64_t begin, const TileRounding& rounding,
                             const float* HWY_RESTRICT values) {
  // The reductions come first and together, so that their latencies overlap.
  Bits amax[kTile / kStateBlock];
  for (int block = 0; block < blocks.count; block += kStateBlock) {
    amax[block / kStateBlock] = amax_in_every_lane(values + block, kStateBlock);
  }
  for (int block = 0; block < blocks.count; block += kStateBlock) {
    const Bits scale_code = block_scale_code<F::kCode>(amax[block / kStateBlock]);
    const Float multiplier = e8m0_inverse(scale_code);
    blocks.scales[block / kStateBlock] = static_cast<std::uint8_t>(first_lane(scale_code));
    if (HWY_UNLIKELY(first_lane(amax[block / kStateBlock]) >= kInfinityBits)) {
      std::memset(blocks.codes + block * kCodeBytes<F::kCode>, 0xFF, kStateBlock * F::kBytes);
      continue;
    }
    const bool stochastic = rounding.stochastic;
    NoiseSequence noise(rounding.noise, rounding.placement.whole_index(begin + block));
#pragma GCC unroll 8
    for (int i = block; i < block + kStateBlock; i += kLanes) {
      Float scaled = mul(load_floats(values + i), multiplier);
      if constexpr (F::kFloor == Floor::raised)
        scaled = raised(scaled, block_floor<F::kCode>(amax[block / kStateBlock]));
      if (HWY_LIKELY(stochastic)) {
        store_codes<F::kCode>(stochastic_in_block<F>(scaled, noise.next()), blocks.codes, i);
      } else {
        store_codes<F::kCode>(nearest_in_block<F>(scaled), blocks.codes, i);
      }
    }
  }
}

template <class F, bool Finite>
void store_with_remainder(Blocks blocks, std::int64_t begin, const TileRounding& rounding,
                          const float* HWY_RESTRICT values) {
  const Bits remainder_mask = splat_bits((1U << 8 * F::kRemainderBytes) - 1);
  const NoiseKey key = rounding.stochastic ? rounding.noise : NoiseKey{0, kNoNoise};
  for (int start = 0; start < blocks.count; start += kStateBlock) {
    NoiseSequence noise(key, F::kRemainderBytes == 1 ? rounding.placement.whole_index(begin + start) : 0);
    for (int run = start; run < start + kStateBlock; run += kRunLanes) {
      const auto at = [&](int i) HWY_ATTR {
        return split_master<F, Finite>(load_floats(values + run + i * kLanes), noise.next());
      };
      const SplitMaster splits[] = {at(0), at(1), at(2), at(3)};
      store_four_codes<F::kCode>([&](int i) HWY_ATTR { return splits[i].code; }, blocks.codes, run);
      store_four_codes<kRemainderCode<F>>(
          [&](int i) HWY_ATTR { return splits[i].remainder & remainder_mask; }, blocks.remainders, run);
    }
  }
}

template <class F, bool Finite>
__attribute__((flatten)) void store_with_one_scale(Blocks blocks, std::int64_t begin,
                                                   const TileRounding& rounding,
                                                   const float* HWY_RESTRICT values) {
  const Float scale = splat(rounding.scale);
  for (int start = 0; start < blocks.count; start += kStateBlock) {
    blocks.prefetch<F>(start);
    const auto store_block = [&](const auto& encode) HWY_ATTR {
      for (int run = start; run < start + kStateBlock; run += kRunLanes) {
        store_four_codes<F::kCode>([&](int i)
                                       HWY_ATTR { return encode(load_floats(values + run + i * kLanes)); },
                                   blocks.codes, run);
      }
    };
    if (rounding.stochastic) {
      NoiseSequence noise(rounding.noise, rounding.placement.whole_index(begin + start));
      store_block([&](Float x)
                      HWY_ATTR { return encode_stochastic<F::kCode, Finite>(x, scale, noise.next()); });
    } else {
      store_block([&](Float x) HWY_ATTR { return encode_nearest<F::kCode, Finite>(x, scale); });
    }
  }
}

// Looking first costs less than the encoders' own care for Inf and NaN.
bool all_finite(const float* values, int count, float scale) {
  return std::max(amax_bits(values, count), scalar::magnitude_bits(scale)) < kInfinityBits;
}

template <class F>
void store_as(const TensorRef& destination, TileSpan span, const TileRounding& rounding, float* values) {
  const Blocks whole = blocks_of<F>(destination, span);
  PaddedCopy<F> copy;
  const Blocks blocks = span.count == whole.count ? whole : copy.in_place_of(whole);
  if constexpr (F::kScaled) {
    store_with_block_scales<F>(blocks, span.begin, rounding, values);
  } else if constexpr (F::kSplit) {
    const bool finite = all_finite(values, blocks.count, 1);
    const auto kernel = finite ? store_with_remainder<F, true> : store_with_remainder<F, false>;
    kernel(blocks, span.begin, rounding, values);
  } else {
    const bool finite = F::kCode == DType::f32 || all_finite(values, blocks.count, rounding.scale);
    const auto kernel = finite ? store_with_one_scale<F, true> : store_with_one_scale<F, false>;
    kernel(blocks, span.begin, rounding, values);
  }
  if (F::kScaled && rounding.read_back) load_blocks<F>(blocks, 1, values);
  if (span.count != whole.count) copy_codes<F>(blocks, whole, span.count);
}

void store(const TensorRef& destination, TileSpan span, const TileRounding& rounding, float* values) {
  const auto kernel = visit<kWritableStorages>(set_of(destination.storage()),
                                               [](auto form) { return &store_as<decltype(form)>; });
  kernel(destination, span, rounding, values);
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
