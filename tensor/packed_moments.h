// Between Adam's packed moments (packed_codec-inl.h) and floats, on the host, for all that is not a step.
#pragma once

#include <cstdint>
#include <vector>

#include "tensor/device.h"

namespace fp8opt::detail {

// Consecutive elements, from the start of a block.
struct PackedMoments {
  std::vector<std::uint16_t> words;
  std::vector<std::uint8_t> direction_scales;
  std::vector<std::uint8_t> root_scales;
  float root_offset = 0;
};

// These fill a float for each word. v needs neither the directions' scales nor the offset.
void unpack_m(const PackedMoments& packed, float* m);
void unpack_v(const PackedMoments& packed, float* v);

// To nearest, but a root below its block's range is raised. What came from unpacking keeps its values, if the
// blocks and the offset are the same.
PackedMoments pack_moments(const float* m, const float* v, std::int64_t count, float root_offset);

// The range starts on a block. It waits.
PackedMoments download_packed(Device& device, const TensorRef& directions, const TensorRef& roots,
                              Range range, float root_offset);

}  // namespace fp8opt::detail
