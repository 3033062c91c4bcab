// Casts in squares of 128 x 128, with the bits of Caster::cast: to blocks that follow rows and columns, to
// HiF8, and with a transposition or a Hadamard transform. A block of threads takes a panel in four slabs of
// 32 destination rows, with a run for each thread.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/cuda/shared.h"
#include "fp8opt/detail/tensor/cuda/store.h"
#include "tensor/cuda/panel_grid.h"
#include "tensor/device.h"

namespace fp8opt::detail::gpu {

inline constexpr int kPanelThreads = 256;
inline constexpr int kResidentPanels = 3;
inline constexpr int kSlabRows = kPanelThreads / kBlockLanes;
static_assert(kPanelRows == kStateBlock && kBlockwise == kStateBlock, "kBlockLanes span a row of each");

// Whether a plain cast to this tensor has to go by panels.
FP8OPT_HOST_DEVICE inline bool needs_panels(const TensorRef& destination) {
  return has_matrix_blocks(destination.scaling) || destination.dtype == DType::hif8;
}

FP8OPT_DEVICE Rounding rounding_of(const CastSettings& settings) {
  return {settings.scale != nullptr ? __ldca(settings.scale) : 1, settings.stochastic, settings.noise};
}

// What all panels of a cast have in common.
struct PanelCast {
  FP8OPT_DEVICE PanelCast(const TensorRef& from, const TensorRef& to, Range range, Arrangement arrangement,
                          const Rounding& settings)
      : source(from),
        source_array(array_of(from, SourceForms::kSet)),
        destination(array_of(to, kPlainStorages)),
        panels(from, to, range, arrangement),
        scales(to, panels.destination_cols()),
        block(block_of(to.scaling)),
        dtype(to.dtype),
        scaling(to.scaling),
        rounding(settings) {}

  TensorRef source;
  Array source_array;
  Array destination;
  Panels panels;
  BlockScales scales;
  BlockShape block;
  DType dtype;
  Scaling scaling;
  Rounding rounding;
};

struct PanelMemory {
  static constexpr int kSquares = kPanelRows / kRunLength;  // the most that fit along a side

  Shared<PanelCast> cast;
  Shared<Panel> panel;
  // Transposed. The padding keeps the runs of a warp in different banks.
  float slab[kSlabRows][kBlockLanes][kRunLength + 1];
  std::uint32_t square_amax[kSquares * kSquares];
};

// This thread's run of a slab.
struct SlabRun {
  int row;  // in the destination's window
  int col;
  Run run;
  RunValues values;
};

// The whole block of threads takes part.
FP8OPT_DEVICE SlabRun load_slab(const PanelCast& cast, const Panel& panel, int first_row,
                                PanelMemory& memory) {
  constexpr int kRunsAcross = kSlabRows / kRunLength;
  const int thread = static_cast<int>(threadIdx.x);
  const Arrangement arrangement = cast.panels.arrangement();
  SlabRun own{first_row + thread / kBlockLanes, thread % kBlockLanes * kRunLength, {}, {}};
  own.run = panel.to.run_at(own.row, own.col);

  const int row = arrangement.transpose ? thread / kRunsAcross : own.row;
  const int col = arrangement.transpose ? thread % kRunsAcross * kRunLength : own.col;
  const Run run = arrangement.transpose ? panel.from.run_at(row, first_row + col) : own.run;
  load<SourceForms>(cast.source, cast.source_array, run, own.values);
  if (arrangement.transpose) {
    __syncthreads();  // the last slab has been read
#pragma unroll
    for (int i = 0; i < kRunLength; ++i)
      memory.slab[col + i][row / kRunLength][row % kRunLength] = own.values[i];
    __syncthreads();  // this slab has been written
#pragma unroll
    for (int i = 0; i < kRunLength; ++i)
      own.values[i] = memory.slab[thread / kBlockLanes][thread % kBlockLanes][i];
  }
  if (arrangement.hadamard && own.run.count == kHadamardRun) scalar::hadamard(own.values);
  return own;
}

// HiF8 and E2M1, which no GPU before sm_100 converts.
template <DType Type>
FP8OPT_DEVICE std::uint32_t recipe_code(const RunValues& values, int i, const Rounding& rounding) {
  return rounding.stochastic
             ? scalar::encode_narrow<Type, true>(values[i], rounding.scale, rounding.noise_at(i))
             : scalar::encode_narrow<Type, false>(values[i], rounding.scale, 0);
}

FP8OPT_DEVICE void store_run(const PanelCast& cast, Run run, const Rounding& rounding,
                             const RunValues& values, float amax) {
  std::uint32_t words[kRunLength / 4];
  if (cast.dtype == DType::e2m1) {
    pack<1, kRunLength / 2>(words, [&](int pair) {
      return recipe_code<DType::e2m1>(values, 2 * pair, rounding) |
             recipe_code<DType::e2m1>(values, 2 * pair + 1, rounding) << 4;
    });
    store_words<1>(cast.destination.codes, RunOf<kRunLength / 2>{run.begin / 2, run.count / 2}, words);
  } else if (cast.dtype == DType::hif8) {
    pack<1, kRunLength>(words, [&](int i) { return recipe_code<DType::hif8>(values, i, rounding); });
    store_words<1>(cast.destination.codes, run, words);
  } else {
    store_codes<CommonForms>(cast.destination, run, rounding, values, amax);
  }
}

FP8OPT_DEVICE std::uint32_t& square_amax(const PanelCast& cast, const SlabRun& own, PanelMemory& memory) {
  const int shift = cast.scales.row_shift();
  return memory.square_amax[(own.row >> shift) * PanelMemory::kSquares + (own.col >> shift)];
}

// The largest of the bits in the lanes whose runs lie side by side in one block.
FP8OPT_DEVICE std::uint32_t max_along_block(const PanelCast& cast, std::uint32_t bits) {
  if (cast.block.cols == kBlockwise) return max_across<kBlockLanes>(bits);
  return cast.block.cols == 2 * kRunLength ? max_across<2>(bits) : bits;
}

// Fits and writes the scale of the run's block, and returns the multiplier of its values.
FP8OPT_DEVICE float scale_block(const PanelCast& cast, const Panel& panel, const SlabRun& own,
                                std::uint32_t amax) {
  const scalar::BlockScale scale = scalar::fit_block(cast.scaling, cast.dtype, amax, cast.rounding.scale);
  const bool is_corner = (own.row & (cast.block.rows - 1)) == 0 && (own.col & (cast.block.cols - 1)) == 0;
  if (is_corner && own.run.count != 0) {
    cast.scales.write(panel.corner.row + own.row, panel.corner.col + own.col, scale.stored);
  }
  return scale.multiplier;
}

// The whole block of threads takes part. Square blocks take two rounds: for their amax, then for their codes.
// The second finds the source in the cache.
FP8OPT_DEVICE void cast_panel(const PanelCast& cast, std::int64_t index, PanelMemory& memory) {
  const Panel& panel = memory.panel.make([&] { return Panel(cast.panels, index); });
  const bool has_squares = cast.block.rows > 1;
  if (threadIdx.x < PanelMemory::kSquares * PanelMemory::kSquares) memory.square_amax[threadIdx.x] = 0;
#pragma unroll 1
  for (int round = has_squares ? 0 : 1; round < 2; ++round) {
    if (has_squares) __syncthreads();  // the amaxes are cleared, or complete
#pragma unroll 1
    for (int first_row = 0; first_row < panel.to.rows; first_row += kSlabRows) {
      const SlabRun own = load_slab(cast, panel, first_row, memory);
      const float amax = amax_of(own.values);
      const bool is_complete = has_squares && round == 1;
      const std::uint32_t block_amax =
          is_complete ? square_amax(cast, own, memory) : max_along_block(cast, scalar::to_bits(amax));
      if (round == 0) {
        if ((own.col & (cast.block.cols - 1)) == 0) atomicMax(&square_amax(cast, own, memory), block_amax);
        continue;
      }
      Rounding rounding = cast.rounding.from(own.run.begin);
      if (cast.block.rows != 0) rounding.scale = scale_block(cast, panel, own, block_amax);
      store_run(cast, own.run, rounding, own.values, amax);
    }
  }
}

}  // namespace fp8opt::detail::gpu
