// How a cast falls into panels, which are squares of 128 x 128, and where each lies on both sides.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/cuda/store.h"

namespace fp8opt::detail::gpu {

struct Window {
  std::int64_t row;
  std::int64_t col;
  int rows;
  int cols;
};

// A window's elements, by their index in the tensor.
struct Extent {
  std::int64_t first;
  std::int64_t stride;
  int rows;
  int cols;
  int last_cols;  // in the last row, where a range that is not cut into rows may end

  // The run at a row and a column of the window, as far as the window reaches.
  FP8OPT_DEVICE Run run_at(int row, int col) const {
    const int left = (row < rows - 1 ? cols : row < rows ? last_cols : 0) - col;
    return {first + row * stride + col, left >= kRunLength ? kRunLength : left > 0 ? left : 0};
  }
};

// How a range of the source falls into panels. They are counted from the corner of each matrix, and a band of
// them lies across its columns.
class Panels {
 public:
  FP8OPT_HOST_DEVICE Panels(const TensorRef& source, const TensorRef& destination, Range range,
                            Arrangement arrangement)
      : arrangement_(arrangement), range_(range) {
    // Where rows do not matter, any shape becomes rows that fill a panel.
    cols_ = arrangement.any() ? source.cols : destination.reads_as_one_row() ? kPanelRows : destination.cols;
    rows_.begin = range.begin / cols_;
    rows_.end = rows_.begin + ceil_div(range.size(), cols_);
    matrix_rows_ = arrangement.any() ? arrangement.rows_of_each(source) : rows_.end;
    across_ = ceil_div(cols_, kPanelRows);
    down_ = ceil_div(matrix_rows_, kPanelRows);
    first_band_ = band_of(rows_.begin);
    count_ = (band_of(rows_.end - 1) + 1 - first_band_) * across_;
  }

  FP8OPT_HOST_DEVICE std::int64_t count() const { return count_; }
  FP8OPT_DEVICE Arrangement arrangement() const { return arrangement_; }
  FP8OPT_DEVICE std::int64_t destination_cols() const {
    return arrangement_.transpose ? matrix_rows_ : cols_;
  }

  FP8OPT_DEVICE Window in_source(std::int64_t panel) const {
    const std::int64_t band = first_band_ + panel / across_;
    const std::int64_t in_matrix = band % down_ * kPanelRows;
    const std::int64_t top = band / down_ * matrix_rows_ + in_matrix;
    const std::int64_t bottom = top + run_before<kPanelRows>(in_matrix, matrix_rows_).count;
    const auto rows = run_before<kPanelRows>(top > rows_.begin ? top : rows_.begin,
                                             bottom < rows_.end ? bottom : rows_.end);
    const auto cols = run_before<kPanelRows>(panel % across_ * kPanelRows, cols_);
    return {rows.begin, cols.begin, rows.count, cols.count};
  }

  FP8OPT_DEVICE Window in_destination(const Window& source) const {
    if (!arrangement_.transpose) return source;
    return {source.row / matrix_rows_ * cols_ + source.col, source.row % matrix_rows_, source.cols,
            source.rows};
  }

  FP8OPT_DEVICE Extent source_extent(const Window& window) const {
    const std::int64_t first = range_.begin + (window.row - rows_.begin) * cols_ + window.col;
    const int in_range = run_before<kPanelRows>(first + (window.rows - 1) * cols_, range_.end).count;
    return {first, cols_, window.rows, window.cols, in_range < window.cols ? in_range : window.cols};
  }

  FP8OPT_DEVICE Extent destination_extent(const Window& window) const {
    if (!arrangement_.transpose) return source_extent(window);
    return {window.row * matrix_rows_ + window.col, matrix_rows_, window.rows, window.cols, window.cols};
  }

 private:
  FP8OPT_HOST_DEVICE std::int64_t band_of(std::int64_t row) const {
    return row / matrix_rows_ * down_ + row % matrix_rows_ / kPanelRows;
  }

  Arrangement arrangement_;
  Range range_;
  Range rows_;
  std::int64_t cols_;
  std::int64_t matrix_rows_;
  std::int64_t across_;
  std::int64_t down_;
  std::int64_t first_band_;
  std::int64_t count_;
};

// Where one panel lies.
struct Panel {
  FP8OPT_DEVICE Panel(const Panels& panels, std::int64_t index) {
    const Window window = panels.in_source(index);
    corner = panels.in_destination(window);
    from = panels.source_extent(window);
    to = panels.destination_extent(corner);
  }

  Window corner;  // in the destination
  Extent from;
  Extent to;
};

}  // namespace fp8opt::detail::gpu
