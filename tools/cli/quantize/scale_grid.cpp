#include "tools/cli/quantize/scale_grid.h"

#include <algorithm>

namespace fp8opt::cli {
namespace {

// The rows and columns of each matrix's scales.
std::optional<Shape> grid_of(const Shape& weight, const Shape& scales) {
  const auto stack_end = weight.end() - 2;
  const auto [in_weight, rest] = std::mismatch(weight.begin(), stack_end, scales.begin(), scales.end());
  if (in_weight != stack_end) return std::nullopt;
  Shape grid(rest, scales.end());
  if (grid.size() == 4 && grid[1] == 1 && grid[3] == 1) return Shape{grid[0], grid[2]};  // ModelOpt's
  if (grid.size() > 2) return std::nullopt;
  if (grid.size() == 1 && grid[0] != 1 && grid[0] != *stack_end) return std::nullopt;
  grid.resize(2, 1);
  return grid;
}

}  // namespace

std::optional<ScaleBlock> block_of_scales(const Shape& weight, const detail::SafetensorsEntry& scales,
                                          const std::optional<ScaleBlock>& declared) {
  if (weight.size() < 2) return std::nullopt;
  const std::optional<Shape> grid = grid_of(weight, scales.shape);
  const std::int64_t rows = std::max<std::int64_t>(weight[weight.size() - 2], 1);
  const std::int64_t cols = std::max<std::int64_t>(weight.back(), 1);
  std::vector<ScaleBlock> candidates{{rows, cols}, {1, cols}, {rows, 1}};
  if (holds_exponents(scales)) candidates.push_back({1, 32});
  if (declared) candidates.push_back(*declared);
  // Two powers of two give the same grid only where one block spans the side, so a fit is no guess.
  for (std::int64_t side = 16; side <= 256 && !declared; side *= 2)
    candidates.insert(candidates.end(), {{side, side}, {1, side}});
  for (const ScaleBlock& block : candidates) {
    if (grid == Shape{detail::ceil_div(rows, block.rows), detail::ceil_div(cols, block.cols)}) return block;
  }
  return std::nullopt;
}

}  // namespace fp8opt::cli
