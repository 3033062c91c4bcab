#include "tensor/packed_moments.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/float_mode.h"
#include "fp8opt/detail/tensor/scalar_lanes.h"

namespace fp8opt::detail {
namespace {

// Calls body(block, its elements).
template <class Body>
void for_each_block(const PackedMoments& packed, const Body& body) {
  const std::int64_t count = std::ssize(packed.words);
  for (std::int64_t begin = 0; begin < count; begin += packed.block) {
    body(begin / packed.block, Range{begin, std::min(begin + packed.block, count)});
  }
}

// Fills in value(block's unit, word, root), or NaN for a block that is not finite.
template <class Value>
void unpack(const PackedMoments& packed, float* values, const Value& value) {
  const IeeeMode ieee;
  for_each_block(packed, [&](std::int64_t block, Range range) {
    const std::uint8_t root_code = packed.root_scales[block];
    if (root_code == scalar::kNanScaleCode) {
      std::fill(values + range.begin, values + range.end, std::numeric_limits<float>::quiet_NaN());
      return;
    }
    const float unit = scalar::e8m0_value(packed.direction_scales[block]);
    const std::uint16_t* words = packed.words.data();
#pragma omp simd
    for (std::int64_t i = range.begin; i < range.end; ++i) {
      values[i] = value(unit, words[i], scalar::decode_roots(words[i], scalar::least_roots(root_code)).even);
    }
  });
}

// Finite moments stay so. An imported v may be zero beside any m, or have a root whose rounding overflows.
float root_to_keep(float m, float v, float root_offset) {
  constexpr float kLargestRoot = 0x1.fcp63F;
  constexpr float kLargestDirection = 0x1p100F;
  const float root = std::sqrt(v) + 0.0F;  // never -0
  if (std::abs(m) > kLargestDirection * (root + root_offset)) {
    return std::max(std::abs(m) / kLargestDirection, std::numeric_limits<float>::min());
  }
  return root > kLargestRoot && std::isfinite(root) ? kLargestRoot : root;
}

void pack_block(const float* m, const float* v, int count, std::size_t block, PackedMoments& packed) {
  using namespace scalar;
  float roots[kStateBlock];
  Bits root_amax = 0;
  for (int i = 0; i < count; ++i) {
    roots[i] = root_to_keep(m[i], v[i], packed.root_offset);
    root_amax = std::max(root_amax, magnitude_bits(roots[i]));
  }
  const Bits root_code = root_scale_code(root_amax);

  float directions[kStateBlock];
  Bits amax = 0;
  for (int i = 0; i < count; ++i) {
    roots[i] = rounded_root(roots[i], least_root(root_code), root_dither(kNoRootNoise));
    directions[i] = m[i] == 0 ? 0 : m[i] / (roots[i] + packed.root_offset);
    amax = std::max(amax, magnitude_bits(directions[i]));
  }
  // A count a little over the largest still rounds to it. Without that room, the division could double the
  // unit.
  const Bits direction_code = direction_scale_code(magnitude_bits(to_float(amax) * 0.98F), root_amax);

  const bool is_nan = direction_code == kNanScaleCode;
  packed.direction_scales[block] = static_cast<std::uint8_t>(direction_code);
  packed.root_scales[block] = static_cast<std::uint8_t>(is_nan ? kNanScaleCode : root_code);
  for (int i = 0; i < count; ++i) {
    const float anchored =
        anchored_count(directions[i], e8m0_inverse(direction_code), direction_dither(kNoDirectionNoise));
    const Bits word =
        with_counts(root_fields({roots[i], roots[i]}, least_roots(root_code)), {anchored, anchored});
    packed.words[block * kStateBlock + i] = static_cast<std::uint16_t>(is_nan ? 0xFFFF : word);
  }
}

}  // namespace

void PackedMoments::resize(std::int64_t count) {
  words.resize(count);
  direction_scales.resize(ceil_div(count, kStateBlock));
  root_scales.resize(direction_scales.size());
}

void unpack_m(const PackedMoments& packed, float* m) {
  unpack(packed, m, [offset = packed.root_offset](float unit, std::uint16_t word, float root) {
    return scalar::decode_counts(word).even * unit * (root + offset);
  });
}

void unpack_v(const PackedMoments& packed, float* v) {
  unpack(packed, v, [](float /*unit*/, std::uint16_t /*word*/, float root) { return root * root; });
}

std::int64_t count_largest_codes(const PackedMoments& packed, Storage which) {
  const auto is_largest = [&](std::uint16_t word) {
    constexpr std::uint16_t kRootBits = 0xFFE0;
    if (which == Storage::root_11) return (word & kRootBits) == kRootBits;
    return std::abs(scalar::decode_counts(word).even) == scalar::kMaxDirectionCount;
  };
  std::int64_t count = 0;
  for_each_block(packed, [&](std::int64_t block, Range range) {
    if (packed.root_scales[block] == scalar::kNanScaleCode) return;
    count += std::count_if(packed.words.begin() + range.begin, packed.words.begin() + range.end, is_largest);
  });
  return count;
}

PackedMoments pack_moments(const float* m, const float* v, std::int64_t count, float root_offset) {
  const IeeeMode ieee;
  PackedMoments packed{.root_offset = root_offset};
  packed.resize(count);
  for_each_block(packed, [&](std::int64_t block, Range range) {
    pack_block(m + range.begin, v + range.begin, static_cast<int>(range.size()), block, packed);
  });
  return packed;
}

PackedMoments download_packed(Device& device, const TensorRef& directions, const TensorRef& roots,
                              Range range, float root_offset) {
  PackedMoments packed{.root_offset = root_offset};
  packed.resize(range.size());
  if (range.empty()) return packed;
  device.download(packed.words.data(), directions.codes_at(range.begin),
                  code_bytes(DType::i16, range.size()));
  device.download(packed.direction_scales.data(), directions.flat_scale_at(range.begin),
                  packed.direction_scales.size());
  device.download(packed.root_scales.data(), roots.flat_scale_at(range.begin), packed.root_scales.size());
  return packed;
}

bool is_finite_packed(Device& device, const TensorRef& moment, Range range) {
  std::uint8_t scales[4096];
  for (std::int64_t begin = range.begin; begin < range.end; begin += std::ssize(scales) * kStateBlock) {
    const std::int64_t count = std::min(ceil_div(range.end - begin, kStateBlock), std::ssize(scales));
    device.download(scales, moment.flat_scale_at(begin), count);
    if (std::count(scales, scales + count, scalar::kNanScaleCode) != 0) return false;
  }
  return true;
}

}  // namespace fp8opt::detail
