// Vector kernels for what tiles.h lacks: HiF8, E2M1, the blocks of a matrix, and transposition. A strip is a
// tile that starts on a block and keeps to one row of blocks.
#pragma once

#include <cstdint>

#include "tensor/cpu/tiles.h"

namespace fp8opt::detail {

// One for each block of a strip, and room for a vector's excess.
struct alignas(64) Multipliers {
  float values[kTile / 16];
};

struct Strip {
  std::int64_t row;
  std::int64_t col;
  int count;

  TileSpan span_in(const TensorRef& tensor) const { return {row * tensor.cols + col, count}; }
};

// The pitch is no power of two, so that a column does not crowd into a few sets of the cache.
struct alignas(64) Panel {
  float rows[kPanelRows][kPanelRows + 16];
};

// Some rows of a source on their way into the columns of a Panel.
struct alignas(64) Slab {
  float rows[kHadamardRun][kPanelRows];
};

// Floats are padded with zeros, as a tile's are.
struct StripOps {
  // As TileOps::load, for HiF8 and for matrix blocks. The span may start anywhere.
  void (*load)(const TensorRef& source, TileSpan span, float factor, float* values);

  // Raises each of `maxima` to the magnitude of its value.
  void (*raise_maxima)(const float* values, int padded_count, float* maxima);

  // Stores the scales that fit the strip's blocks. Returns whether its values are all finite.
  bool (*fit_scales)(const TensorRef& destination, Strip strip, const float* values, float tensor_scale,
                     Multipliers& multipliers);

  // For HiF8, which takes the first multiplier, and for matrix blocks. `in_range` is fit_scales's result.
  void (*encode)(const TensorRef& destination, TileSpan span, const TileRounding& rounding,
                 const Multipliers& multipliers, bool in_range, const float* values);

  void (*transpose)(const Slab& slab, bool hadamard, Panel& panel, int first_col);
};

const StripOps& strip_ops(InstructionSet instruction_set);

}  // namespace fp8opt::detail
