// Maps the elements of a rank's piece to their index in the whole tensor.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "fp8opt/detail/macros.h"
#include "fp8opt/parameter.h"

namespace fp8opt::detail {

// Planes of `rows_per_plane` rows of `width` consecutive elements. A width of 0 means one unbroken range.
struct Placement {
  std::int64_t base = 0;
  std::int64_t width = 0;
  std::int64_t row_stride = 0;
  std::int64_t rows_per_plane = 1;
  std::int64_t plane_stride = 0;

  FP8OPT_HOST_DEVICE std::int64_t whole_index(std::int64_t local) const {
    if (width == 0) return base + local;
    const std::int64_t rows = local / width;
    return base + rows / rows_per_plane * plane_stride + rows % rows_per_plane * row_stride + local % width;
  }
};

// Throws ArgumentError, starting with `what`, if the piece leaves the whole tensor, or is a box cut along
// more than two dimensions after the first.
Placement make_placement(const std::vector<std::int64_t>& shape, const Place& place, std::string_view what);

}  // namespace fp8opt::detail
