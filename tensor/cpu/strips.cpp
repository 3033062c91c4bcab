#include "tensor/cpu/strips.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "tensor/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/cpu/strips.cpp"
#include <hwy/foreach_target.h>

#include "tensor/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {
namespace {

constexpr StorageSet kNarrow = kRecipeStorages | set_of(DType::e4m3, DType::e5m2);

// Loading

// A byte for each code of the span, in memory that whole vectors may read.
const std::uint8_t* readable_codes(const TensorRef& source, TileSpan span, std::uint8_t* HWY_RESTRICT copy) {
  const std::uint8_t* codes = source.codes_at(span.begin);
  if (source.dtype != DType::e2m1) {
    if (span.count % kLanes == 0) return codes;
    std::memset(copy + span.count, 0, kLanes);
    std::memcpy(copy, codes, span.count);
    return copy;
  }
  const int skipped = static_cast<int>(span.begin % 2);
  const std::ptrdiff_t bytes = (skipped + span.count + 1) / 2;
#pragma omp simd
  for (std::ptrdiff_t i = 0; i < bytes; ++i) {
    copy[2 * i] = codes[i] & 0xF;
    copy[2 * i + 1] = codes[i] >> 4;
  }
  std::memset(copy + 2 * bytes, 0, kLanes);
  return copy + skipped;
}

template <DType Type>
void decode_codes(const std::uint8_t* codes, int count, float* HWY_RESTRICT values) {
  for (int i = 0; i < count; i += kLanes)
    store_floats(decode_narrow<Type>(load_bytes(codes + i)), values + i);
}

HWY_INLINE void scale_values(float* values, int count, float block_scale, float scale_inv, float factor) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Float value = mul(load_floats(values + i), splat(block_scale));
    store_floats(mul(mul(value, splat(scale_inv)), splat(factor)), values + i);
  }
  for (; i < count; ++i) values[i] = values[i] * block_scale * scale_inv * factor;
}

void scale_blocks(const TensorRef& source, TileSpan span, float scale_inv, float factor, float* values) {
  const Scaling scaling = source.scaling;
  const BlockShape block = block_of(scaling);
  std::int64_t row = span.begin / source.cols;
  std::int64_t col = span.begin % source.cols;
  for (int done = 0; done < span.count; ++row, col = 0) {
    const int row_end = static_cast<int>(std::min<std::int64_t>(span.count, done + source.cols - col));
    const std::uint8_t* stored = source.block_scale_at(row, col);
    for (int width = block.cols - static_cast<int>(col % block.cols); done < row_end; width = block.cols) {
      const int count = std::min(width, row_end - done);
      scale_values(values + done, count, scalar::block_scale_value(scaling, stored), scale_inv, factor);
      stored += block.scale_bytes;
      done += count;
    }
  }
}

void load(const TensorRef& source, TileSpan span, float factor, float* values) {
  alignas(64) std::uint8_t copy[kTile + 2 + kLanes];
  const std::uint8_t* codes = readable_codes(source, span, copy);
  const auto decode_all = [](auto form) { return &decode_codes<decltype(form)::kCode>; };
  visit<kNarrow>(set_of(source.dtype), decode_all)(codes, span.count, values);
  const float scale_inv = source.scale_inv != nullptr ? *source.scale_inv : 1;
  if (has_blocks(source.scaling)) {
    scale_blocks(source, span, scale_inv, factor, values);
  } else {
    scale_values(values, span.count, 1, scale_inv, factor);
  }
  std::fill(values + span.count, values + span.padded(), 0.0F);
}

// Scales

void raise_maxima(const float* values, int padded_count, float* HWY_RESTRICT maxima) {
#pragma GCC unroll 4
  for (int i = 0; i < padded_count; i += kLanes) {
    const Bits raised = max_bits(to_bits(load_floats(maxima + i)), magnitude_bits(load_floats(values + i)));
    store_floats(to_float(raised), maxima + i);
  }
}

// The amax of each of Count blocks, spread over kLanes / Count lanes. Reducing blocks together takes three
// operations for each, where a block alone would take eight.
template <int Cols, int Count>
HWY_INLINE Bits block_maxima(const float* values, int begin, int end) {
  if (begin >= end) return splat_bits(0);
  if constexpr (Count == 1) {
    Bits amax = magnitude_bits(load_floats(values + begin));
#pragma GCC unroll 8
    for (int i = kLanes; i < Cols; i += kLanes) {
      amax = max_bits(amax, magnitude_bits(load_floats(values + begin + i)));
    }
    return amax;
  } else if constexpr (Cols * Count > kTile) {
    const Bits all = block_maxima<Cols, Count / 2>(values, begin, end);
    return max_of_neighbours(all, all);
  } else {
    return max_of_neighbours(block_maxima<Cols, Count / 2>(values, begin, end),
                             block_maxima<Cols, Count / 2>(values, begin + Cols * Count / 2, end));
  }
}

template <DType Type, Scaling Blocks>
bool fit_blocks(std::uint8_t* scales, int count, const float* values, float tensor_scale,
                float* multipliers) {
  constexpr int kCols = block_of(Blocks).cols;
  constexpr DType kStored = block_of(Blocks).scale_bytes == sizeof(float) ? DType::f32 : DType::e4m3;
  constexpr int kBlocks = kTile / kCols;
  alignas(64) std::uint8_t stored[std::max(kBlocks, kLanes) * kCodeBytes<kStored>];
  const int blocks = (count + kCols - 1) / kCols;
  Bits largest = splat_bits(0);
  for (int block = 0; block < blocks; block += kLanes) {
    const Bits amax = block_maxima<kCols, kLanes>(values, block * kCols, count);
    const BlockScale scale = fit_block(Blocks, Type, amax, tensor_scale);
    store_codes<kStored>(scale.stored, stored, block);
    store_floats(scale.multiplier, multipliers + block);
    largest = max_bits(largest, amax);
  }
  if (HWY_LIKELY(blocks == kBlocks)) {
    std::memcpy(scales, stored, kBlocks * kCodeBytes<kStored>);  // of a known size, so inlined
  } else {
    std::memcpy(scales, stored, blocks * kCodeBytes<kStored>);
  }
  return first_lane(max_across_lanes(largest)) < kInfinityBits;
}

bool fit_scales(const TensorRef& destination, Strip strip, const float* values, float tensor_scale,
                Multipliers& multipliers) {
  using enum DType;
  using enum Scaling;
  const bool is_e4m3 = destination.dtype == e4m3;
  auto fit = is_e4m3 ? fit_blocks<e4m3, block_1x128> : fit_blocks<e5m2, block_1x128>;
  if (destination.scaling == mxfp8) fit = is_e4m3 ? fit_blocks<e4m3, mxfp8> : fit_blocks<e5m2, mxfp8>;
  if (is_nvfp4(destination.scaling)) fit = fit_blocks<e2m1, nvfp4_1x16>;
  return fit(destination.block_scale_at(strip.row, strip.col), strip.count, values, tensor_scale,
             multipliers.values);
}

// Encoding

enum class Rounding : std::uint8_t { nearest, nearest_in_range, stochastic };

struct Encoding {
  const float* values;
  const float* multipliers;
  int block_shift;  // turns an element's index into its multiplier's
  int count;        // a multiple of kLanes
  std::uint8_t* codes;
};

template <DType Type, Rounding How>
void encode_lanes(Encoding job, NoiseKey key, std::int64_t first_index) {
  NoiseSequence noise(key, first_index);
#pragma GCC unroll 2
  for (int i = 0; i < job.count; i += kLanes) {
    const Float value = load_floats(job.values + i);
    const Float multiplier = splat(job.multipliers[i >> job.block_shift]);
    if constexpr (How == Rounding::nearest_in_range) {
      const Float scaled = mul(value, multiplier);
      store_bytes(with_sign<Type>(round_nearest<Type>(magnitude_bits(scaled)), scaled), job.codes + i);
    } else {
      store_bytes(encode_narrow<Type, How == Rounding::stochastic>(value, multiplier, noise.next()),
                  job.codes + i);
    }
  }
}

template <DType Type>
void encode_as(const Encoding& job, const TileRounding& rounding, std::int64_t first_index, bool in_range) {
  // The scale of an FP8 block leaves nothing to saturate. NVFP4's is rounded to nearest, and may.
  constexpr bool kScalesFit = Type == DType::e4m3 || Type == DType::e5m2;
  constexpr Rounding kInRange = kScalesFit ? Rounding::nearest_in_range : Rounding::nearest;
  auto encode = in_range ? encode_lanes<Type, kInRange> : encode_lanes<Type, Rounding::nearest>;
  if (rounding.stochastic) encode = encode_lanes<Type, Rounding::stochastic>;
  encode(job, rounding.noise, first_index);
}

void pack_nibbles(const std::uint8_t* codes, int count, std::uint8_t* HWY_RESTRICT packed) {
#pragma omp simd
  for (std::ptrdiff_t i = 0; i < count / 2; ++i) {
    packed[i] = static_cast<std::uint8_t>(codes[2 * i] | codes[2 * i + 1] << 4);
  }
}

void encode(const TensorRef& destination, TileSpan span, const TileRounding& rounding,
            const Multipliers& multipliers, bool in_range, const float* values) {
  alignas(64) std::uint8_t copy[kTile];
  std::uint8_t* codes = destination.codes_at(span.begin);
  const bool in_place = destination.dtype != DType::e2m1 && span.count % kLanes == 0;
  const unsigned width = has_blocks(destination.scaling) ? block_of(destination.scaling).cols : kTile;
  const Encoding job{values, multipliers.values, std::countr_zero(width),
                     static_cast<int>(round_up(span.count, kLanes)), in_place ? codes : copy};
  const auto encode_all = [](auto form) { return &encode_as<decltype(form)::kCode>; };
  visit<kNarrow>(set_of(destination.dtype), encode_all)(job, rounding, span.begin, in_range);
  if (destination.dtype == DType::e2m1) {
    pack_nibbles(copy, span.count, codes);
  } else if (!in_place) {
    std::memcpy(codes, copy, span.count);
  }
}

// Transposition

// Sorting lanes into even and odd, once for each bit of their number, swaps rows and columns.
HWY_INLINE void transpose_square(Float* rows) {
#pragma GCC unroll 4
  for (int stage = 1; stage < kLanes; stage *= 2) {
    Float sorted[kLanes];
#pragma GCC unroll 8
    for (std::ptrdiff_t i = 0; i < kLanes / 2; ++i) {
      sorted[i] = even_lanes(rows[2 * i], rows[2 * i + 1]);
      sorted[i + kLanes / 2] = odd_lanes(rows[2 * i], rows[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = sorted[i];
  }
}

void transpose(const Slab& slab, bool transform, Panel& panel, int first_col) {
  for (int col = 0; col < kPanelRows; col += kLanes) {
    Float run[kHadamardRun];
    for (int row = 0; row < kHadamardRun; ++row) run[row] = load_floats(slab.rows[row] + col);
    if (transform) hadamard(run);
    for (int row = 0; row < kHadamardRun; row += kLanes) {
      transpose_square(run + row);
      for (int i = 0; i < kLanes; ++i) store_floats(run[row + i], panel.rows[col + i] + first_col + row);
    }
  }
}

constexpr StripOps kStripOps{load, raise_maxima, fit_scales, encode, transpose};

}  // namespace
}  // namespace fp8opt::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8opt::detail {

const StripOps& strip_ops(InstructionSet instruction_set) {
  return *FP8OPT_FOR_INSTRUCTION_SET(instruction_set, kStripOps);
}

}  // namespace fp8opt::detail
#endif
