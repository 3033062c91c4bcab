#include "tensor/packed_moments.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/float_mode.h"
#include "fp8opt/detail/tensor/scalar_lanes.h"

namespace fp8opt::detail {
namespace {

float root_at(const PackedMoments& packed, std::size_t index) {
  const std::uint8_t scale_code = packed.root_scales[index / kStateBlock];
  if (scale_code == scalar::kNanScaleCode) return std::numeric_limits<float>::quiet_NaN();
  return scalar::decode_roots(packed.words[index], scalar::least_roots(scale_code)).even;
}

void pack_block(const float* m, const float* v, int count, std::size_t block, PackedMoments& packed) {
  using namespace scalar;
  float roots[kStateBlock];
  Bits root_amax = 0;
  for (int i = 0; i < count; ++i) {
    roots[i] = std::sqrt(v[i]) + 0.0F;  // never -0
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
    const float anchored = anchored_count(directions[i], e8m0_inverse(direction_code), kNoDirectionNoise);
    const Bits word =
        with_counts(root_fields({roots[i], roots[i]}, least_roots(root_code)), {anchored, anchored});
    packed.words[block * kStateBlock + i] = static_cast<std::uint16_t>(is_nan ? 0xFFFF : word);
  }
}

PackedMoments sized_for(std::int64_t count, float root_offset) {
  const std::vector<std::uint8_t> scales(ceil_div(count, kStateBlock));
  return {std::vector<std::uint16_t>(count), scales, scales, root_offset};
}

}  // namespace

void unpack_m(const PackedMoments& packed, float* m) {
  const IeeeMode ieee;
  for (std::size_t i = 0; i < packed.words.size(); ++i) {
    const float unit = scalar::e8m0_value(packed.direction_scales[i / kStateBlock]);
    m[i] = scalar::decode_counts(packed.words[i]).even * unit * (root_at(packed, i) + packed.root_offset);
  }
}

void unpack_v(const PackedMoments& packed, float* v) {
  const IeeeMode ieee;
  for (std::size_t i = 0; i < packed.words.size(); ++i) v[i] = root_at(packed, i) * root_at(packed, i);
}

PackedMoments pack_moments(const float* m, const float* v, std::int64_t count, float root_offset) {
  const IeeeMode ieee;
  PackedMoments packed = sized_for(count, root_offset);
  for (std::int64_t begin = 0; begin < count; begin += kStateBlock) {
    const auto length = static_cast<int>(std::min<std::int64_t>(count - begin, kStateBlock));
    pack_block(m + begin, v + begin, length, begin / kStateBlock, packed);
  }
  return packed;
}

PackedMoments download_packed(Device& device, const TensorRef& directions, const TensorRef& roots,
                              Range range, float root_offset) {
  PackedMoments packed = sized_for(range.size(), root_offset);
  if (range.empty()) return packed;
  device.download(packed.words.data(), directions.codes_at(range.begin),
                  code_bytes(DType::i16, range.size()));
  device.download(packed.direction_scales.data(), directions.flat_scale_at(range.begin),
                  packed.direction_scales.size());
  device.download(packed.root_scales.data(), roots.flat_scale_at(range.begin), packed.root_scales.size());
  return packed;
}

}  // namespace fp8opt::detail
