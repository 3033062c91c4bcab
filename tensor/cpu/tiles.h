// A tile is consecutive elements that a thread holds as floats, few enough for the L1 cache. This moves tiles
// between any element-wise format and floats.
#pragma once

#include <cstdint>

#include "fp8opt/context.h"
#include "fp8opt/detail/tensor/noise.h"
#include "fp8opt/detail/tensor/placement.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {

inline constexpr int kTile = 4 * kStateBlock;
inline constexpr int kPrefetchDistance = 3 * kTile;  // in elements

inline std::uint8_t* bytes_of(float* values) { return reinterpret_cast<std::uint8_t*>(values); }

// The elements [begin, begin + count) of a tensor, at most kTile. With flat_128, it starts on a block.
struct TileSpan {
  std::int64_t begin;
  int count;

  int padded() const { return static_cast<int>(round_up(count, kStateBlock)); }
};

struct TileRounding {
  float scale = 1;  // of a tensor without block scales
  bool stochastic = false;
  NoiseKey noise{};
  Placement placement{};   // noise follows the index in the whole tensor
  bool read_back = false;  // of a scaled storage: replace the values with those stored
};

// A tile's floats are padded with zeros to whole blocks. Of the block scalings, these know only flat_128.
struct TileOps {
  // (code * scale) * factor
  void (*load)(const TensorRef& source, TileSpan span, float factor, float* values);
  void (*store)(const TensorRef& destination, TileSpan span, const TileRounding& rounding, float* values);
  std::uint32_t (*amax_bits)(const float* values, int padded_count);
};

const TileOps& tile_ops(InstructionSet instruction_set);

// Calls body(span) for the consecutive tiles of a range.
template <class Body>
void for_each_tile(Range range, const Body& body) {
  for (std::int64_t begin = range.begin; begin < range.end; begin += kTile) {
    body(TileSpan{begin, static_cast<int>(range.end - begin < kTile ? range.end - begin : kTile)});
  }
}

}  // namespace fp8opt::detail
