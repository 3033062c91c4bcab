// How Muon sees a tensor: as a stack of matrices.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

namespace fp8opt::detail {

struct MatrixShape {
  std::int64_t rows = 0;
  std::int64_t cols = 0;

  std::int64_t size() const { return rows * cols; }
  // The work of an iteration, for each element, is in proportion to this.
  std::int64_t shorter() const { return std::min(rows, cols); }

  auto operator<=>(const MatrixShape&) const = default;
};

// A convolution's [out, in, height, width], which is one matrix with a row for each output.
inline bool is_filter(const std::vector<std::int64_t>& shape) {
  constexpr std::int64_t kWidestFilter = 16;
  return shape.size() == 4 && shape[2] <= kWidestFilter && shape[3] <= kWidestFilter;
}

// Those of the last two dimensions, unless it is a filter. None for a vector, however it is wrapped.
inline std::optional<MatrixShape> matrices_in(const std::vector<std::int64_t>& shape) {
  if (shape.size() < 2) return std::nullopt;
  const MatrixShape matrix = is_filter(shape) ? MatrixShape{shape[0], shape[1] * shape[2] * shape[3]}
                                              : MatrixShape{shape[shape.size() - 2], shape.back()};
  return matrix.shorter() > 1 ? std::optional(matrix) : std::nullopt;
}

}  // namespace fp8opt::detail
