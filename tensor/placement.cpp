#include "fp8opt/detail/tensor/placement.h"

#include "base/text.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {
namespace {

struct Axis {
  std::int64_t extent;
  std::int64_t stride;
};

// The box's axes from the innermost out, with neighbours merged where they are contiguous in the whole.
std::vector<Axis> merged_axes(const std::vector<std::int64_t>& shape,
                              const std::vector<std::int64_t>& whole) {
  std::vector<Axis> axes{{1, 1}};
  std::int64_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0; stride *= whole[dim]) {
    if (shape[dim] == 1) continue;
    if (axes.back().extent * axes.back().stride == stride) {
      axes.back().extent *= shape[dim];
    } else {
      axes.push_back({shape[dim], stride});
    }
  }
  return axes;
}

Placement box_placement(const std::vector<std::int64_t>& shape, const Place& place, std::string_view what) {
  const std::vector<std::int64_t>& whole = place.whole_shape;
  bool fits = place.flat_offset == 0 && shape.size() == whole.size() && place.offsets.size() == whole.size();
  Placement placement;
  for (std::size_t dim = 0; fits && dim < whole.size(); ++dim) {
    fits = place.offsets[dim] >= 0 && place.offsets[dim] <= whole[dim] - shape[dim];
    if (fits) placement.base = placement.base * whole[dim] + place.offsets[dim];
  }
  if (!fits) {
    fail(
        "{}: its shape {} at place.offsets {} and place.flat_offset {} does not lie in the whole shape {}; "
        "give an offset for each dimension, and leave flat_offset at 0",
        what, shape_text(shape), shape_text(place.offsets), place.flat_offset, shape_text(whole));
  }
  if (element_count(shape, what) == 0) return placement;

  const std::vector<Axis> axes = merged_axes(shape, whole);
  if (axes.size() > 3) {
    fail(
        "{}: this rank's shape {} cuts the whole shape {} along more than two dimensions after the first, "
        "which is not supported",
        what, shape_text(shape), shape_text(whole));
  }
  if (axes.size() > 1) {
    placement.width = axes[0].extent;
    placement.row_stride = axes[1].stride;
    placement.rows_per_plane = axes[1].extent;
    placement.plane_stride = axes.size() > 2 ? axes[2].stride : 0;
  }
  return placement;
}

}  // namespace

Placement make_placement(const std::vector<std::int64_t>& shape, const Place& place, std::string_view what) {
  if (place.whole_shape.empty()) {
    if (!place.offsets.empty() || place.flat_offset != 0) {
      fail(
          "{}: its place has offsets or a flat_offset, but no whole_shape; set that to the shape of the "
          "tensor before it was split",
          what);
    }
    return {};
  }
  const std::int64_t whole_size = element_count(place.whole_shape, what);
  const std::int64_t size = element_count(shape, what);
  if (!place.offsets.empty()) return box_placement(shape, place, what);
  if (place.flat_offset < 0 || place.flat_offset > whole_size - size) {
    fail("{}: {} elements at flat_offset {} do not lie in the whole shape {}", what, size, place.flat_offset,
         shape_text(place.whole_shape));
  }
  return {.base = place.flat_offset};
}

}  // namespace fp8opt::detail
