#include "tensor/cpu/caster.h"

#include <algorithm>

#include "fp8opt/detail/tensor/scalar_lanes.h"

namespace fp8opt::detail {
namespace {

constexpr int kRowsAhead = 8;

int at_most(std::int64_t count, int limit) { return static_cast<int>(std::min<std::int64_t>(count, limit)); }

int padded(int count) { return TileSpan{0, count}.padded(); }

// The processor does not foresee short strips that lie a row apart.
void prefetch(const TensorRef& tensor, Strip strip) {
  const std::uint8_t* codes = tensor.codes_at(strip.span_in(tensor).begin);
  const std::int64_t bytes = code_bytes(tensor.dtype, strip.count);
  for (std::int64_t line = 0; line < bytes; line += 64) __builtin_prefetch(codes + line);
}

}  // namespace

void Caster::load(const TensorRef& source, TileSpan span, float factor, float* values) const {
  if (has_matrix_blocks(source.scaling) || is_among(source.storage(), kRecipeStorages)) {
    strips_.load(source, span, factor, values);
    return;
  }
  const int lead = source.scaling == Scaling::flat_128 ? static_cast<int>(span.begin % kStateBlock) : 0;
  if (lead == 0) {
    tiles_.load(source, span, factor, values);
    return;
  }
  alignas(64) float from_block_start[kTile + kStateBlock];
  const Range widened{span.begin - lead, span.begin + span.count};
  for_each_tile(widened, [&](TileSpan part) {
    tiles_.load(source, part, factor, from_block_start + (part.begin - widened.begin));
  });
  std::copy_n(from_block_start + lead, span.count, values);
  std::fill(values + span.count, values + span.padded(), 0.0F);
}

void Caster::load_transformed_rows(const TensorRef& source, Window window, Panel& panel) const {
  for (int row = 0; row < window.rows; ++row) {
    float* values = panel.rows[row];
    load(source, window.strip(row).span_in(source), 1, values);
    for (int col = 0; col + kHadamardRun <= window.top.count; col += kHadamardRun) {
      float run[kHadamardRun];
      std::copy_n(values + col, kHadamardRun, run);
      scalar::hadamard(run);
      std::copy_n(run, kHadamardRun, values + col);
    }
  }
}

void Caster::load_columns(const TensorRef& source, Window window, bool hadamard, Panel& panel) const {
  Slab slab;
  for (int first = 0; first < kPanelRows; first += kHadamardRun) {
    for (int i = 0; i < kHadamardRun; ++i) {
      if (first + i + kRowsAhead < window.rows) prefetch(source, window.strip(first + i + kRowsAhead));
      if (first + i < window.rows) {
        load(source, window.strip(first + i).span_in(source), 1, slab.rows[i]);
      } else {
        std::ranges::fill(slab.rows[i], 0.0F);
      }
    }
    strips_.transpose(slab, hadamard && first + kHadamardRun <= window.rows, panel, first);
  }
}

// Calls body(panel, window) for each square of arranged values, with its place in the destination.
template <class Body>
void Caster::for_each_panel(const TensorRef& source, Range range, Arrangement arrangement,
                            const Body& body) const {
  Panel panel;
  const std::int64_t end_row = range.end / source.cols;
  const std::int64_t matrix_rows = arrangement.rows_of_each(source);
  for (std::int64_t row = range.begin / source.cols; row < end_row;) {
    const std::int64_t matrix_start = row / matrix_rows * source.cols;  // in the transposed stack
    const int rows = at_most(std::min(matrix_rows - row % matrix_rows, end_row - row), kPanelRows);
    for (std::int64_t col = 0; col < source.cols; col += kPanelRows) {
      const Window window{{row, col, at_most(source.cols - col, kPanelRows)}, rows};
      if (arrangement.transpose) {
        load_columns(source, window, arrangement.hadamard, panel);
        body(panel, Window{{matrix_start + col, row % matrix_rows, rows}, window.top.count});
      } else {
        load_transformed_rows(source, window, panel);
        body(panel, window);
      }
    }
    row += rows;
  }
}

std::uint32_t Caster::amax_bits(const TensorRef& source, Range range) const {
  alignas(64) float values[kTile];
  std::uint32_t amax = 0;
  for_each_tile(range, [&](TileSpan span) {
    load(source, span, 1, values);
    amax = std::max(amax, tiles_.amax_bits(values, span.padded()));
  });
  return amax;
}

std::uint32_t Caster::arranged_amax_bits(const TensorRef& source, Range range,
                                         Arrangement arrangement) const {
  alignas(64) float maxima[kPanelRows] = {};
  for_each_panel(source, range, arrangement, [&](const Panel& panel, Window window) {
    for (int row = 0; row < window.rows; ++row) strips_.raise_maxima(panel.rows[row], kPanelRows, maxima);
  });
  return tiles_.amax_bits(maxima, kPanelRows);
}

void Caster::store_strip(const TensorRef& destination, Strip strip, const TileRounding& rounding,
                         float* values) const {
  const TileSpan span = strip.span_in(destination);
  Multipliers multipliers;
  if (has_matrix_blocks(destination.scaling)) {
    const bool finite = strips_.fit_scales(destination, strip, values, rounding.scale, multipliers);
    strips_.encode(destination, span, rounding, multipliers, finite, values);
  } else if (destination.dtype == DType::hif8) {
    multipliers.values[0] = rounding.scale;
    strips_.encode(destination, span, rounding, multipliers, false, values);
  } else {
    tiles_.store(destination, span, rounding, values);
  }
}

template <class ReadRow>
void Caster::store(const TensorRef& destination, Window window, const TileRounding& rounding,
                   const ReadRow& read_row) const {
  const int block_rows = block_of(destination.scaling).rows;
  if (block_rows <= 1) {
    for (int row = 0; row < window.rows; ++row)
      store_strip(destination, window.strip(row), rounding, read_row(row));
    return;
  }
  // A square block is read twice: for its amax, then for its codes.
  const int width = padded(window.top.count);
  for (int first = 0; first < window.rows; first += block_rows) {
    const int end = std::min(first + block_rows, window.rows);
    alignas(64) float maxima[kTile];
    std::fill_n(maxima, width, 0.0F);
    for (int row = first; row < end; ++row) strips_.raise_maxima(read_row(row), width, maxima);
    Multipliers multipliers;
    const bool finite =
        strips_.fit_scales(destination, window.strip(first), maxima, rounding.scale, multipliers);
    for (int row = first; row < end; ++row) {
      strips_.encode(destination, window.strip(row).span_in(destination), rounding, multipliers, finite,
                     read_row(row));
    }
  }
}

void Caster::cast(const TensorRef& source, const TensorRef& destination, Range range,
                  const CastSettings& settings) const {
  if (range.empty()) return;
  const TileRounding rounding{.scale = settings.scale != nullptr ? *settings.scale : 1,
                              .stochastic = settings.stochastic,
                              .noise = settings.noise};
  if (settings.arrangement.any()) {
    FP8OPT_CHECK(range.begin % source.cols == 0 && destination.scaling != Scaling::flat_128);
    for_each_panel(source, range, settings.arrangement, [&](Panel& panel, Window window) {
      store(destination, window, rounding, [&](int row) {
        if (row + kRowsAhead < window.rows) prefetch(destination, window.strip(row + kRowsAhead));
        return panel.rows[row];
      });
    });
    return;
  }

  FP8OPT_CHECK(!has_blocks(destination.scaling) || range.begin % granule_of(destination) == 0);
  if (!settings.stochastic) range.begin = master_cast_(source, destination, range);
  alignas(64) float values[kTile];
  if (destination.reads_as_one_row()) {
    for_each_tile(range, [&](TileSpan span) {
      load(source, span, 1, values);
      store_strip(destination, {0, span.begin, span.count}, rounding, values);
    });
    return;
  }
  const std::int64_t cols = destination.cols;
  const int block_rows = block_of(destination.scaling).rows;
  for (std::int64_t row = range.begin / cols; row < range.end / cols; row += block_rows) {
    for (std::int64_t col = 0; col < cols; col += kTile) {
      const Window window{{row, col, at_most(cols - col, kTile)},
                          at_most(range.end / cols - row, block_rows)};
      store(destination, window, rounding, [&](int i) {
        load(source, window.strip(i).span_in(destination), 1, values);
        return values;
      });
    }
  }
}

}  // namespace fp8opt::detail
