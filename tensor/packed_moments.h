// Between Adam's packed moments (packed_codec-inl.h) and floats, on the host, for all that is not a step.
#pragma once

#include <cstdint>
#include <vector>

#include "tensor/device.h"

namespace fp8opt::detail {

// Consecutive elements, from the start of a block.
struct PackedMoments {
  std::vector<std::uint16_t> words{};
  std::vector<std::uint8_t> direction_scales{};
  std::vector<std::uint8_t> root_scales{};
  float root_offset = 0;
  std::int64_t block = kStateBlock;  // the words for each scale; only unpacking takes another

  void resize(std::int64_t count);
};

// These fill a float for each word.
void unpack_m(const PackedMoments& packed, float* m);
void unpack_v(const PackedMoments& packed, float* v);

// How many directions, or how many roots, hold their largest code.
std::int64_t count_largest_codes(const PackedMoments& packed, Storage which);

// To nearest, but a root is raised if it is below its block's range, or so small that its direction would
// overflow. What came from unpacking keeps its values, if the blocks and the offset are the same.
PackedMoments pack_moments(const float* m, const float* v, std::int64_t count, float root_offset);

// For these two, the range starts on a block. They wait.
PackedMoments download_packed(Device& device, const TensorRef& directions, const TensorRef& roots,
                              Range range, float root_offset);
// `moment` is the directions or the roots.
bool is_finite_packed(Device& device, const TensorRef& moment, Range range);

}  // namespace fp8opt::detail
