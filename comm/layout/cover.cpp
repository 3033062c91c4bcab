#include "comm/layout/cover.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "fp8opt/detail/tensor/placement.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {
namespace {

using Index = std::vector<std::int64_t>;

// A range of a tensor of d dimensions makes boxes with up to 2^d corners.
constexpr std::size_t kMaxMixedDimensions = 8;

struct Box {
  Index begin;
  Index end;
  int piece;

  bool contains(const Index& element) const {
    for (std::size_t dim = 0; dim < element.size(); ++dim) {
      if (element[dim] < begin[dim] || element[dim] >= end[dim]) return false;
    }
    return true;
  }
};

std::int64_t size_of(const Index& shape) { return element_count(shape, "a piece"); }

// Empty unless the piece's elements are consecutive in the whole tensor.
std::optional<Range> range_of(const Declaration& piece) {
  const Placement placement = make_placement(piece.shape, piece.place, "a piece");
  if (placement.width != 0) return std::nullopt;
  return Range{placement.base, placement.base + size_of(piece.shape)};
}

Index index_of(std::int64_t element, const Index& shape) {
  Index index(shape.size());
  for (std::size_t dim = shape.size(); dim-- > 0; element /= shape[dim]) index[dim] = element % shape[dim];
  return index;
}

// Takes, again and again, the largest box that starts where the range does.
void append_range(Range range, const Index& shape, int piece, std::vector<Box>& boxes) {
  while (!range.empty()) {
    Box box{index_of(range.begin, shape), shape, piece};
    std::size_t dim = 0;
    std::int64_t stride = size_of(shape) / shape[0];
    for (; range.begin % stride != 0 || range.size() < stride; stride /= shape[++dim]) {
      box.end[dim] = box.begin[dim] + 1;
    }
    const std::int64_t count = std::min(range.size() / stride, shape[dim] - box.begin[dim]);
    box.end[dim] = box.begin[dim] + count;
    range.begin += count * stride;
    boxes.push_back(std::move(box));
  }
}

// The number of boxes over an element is the sum of the signs of all corners at or below it.
void add_corners(const Box& box, const Index& shape, std::map<Index, std::int64_t>& signs) {
  std::vector<std::pair<Index, int>> corners{{box.begin, 1}};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (box.end[dim] == shape[dim]) continue;
    for (std::size_t count = corners.size(), i = 0; i < count; ++i) {
      auto [corner, sign] = corners[i];
      corner[dim] = box.end[dim];
      corners.emplace_back(std::move(corner), -sign);
    }
  }
  for (const auto& [corner, sign] : corners) signs[corner] += sign;
}

// An exact cover leaves only the sign at the origin.
std::optional<CoverFlaw> find_flaw(const std::vector<Box>& boxes, const Index& shape) {
  std::map<Index, std::int64_t> signs{{Index(shape.size()), -1}};
  for (const Box& box : boxes) add_corners(box, shape, signs);
  const auto first = std::ranges::find_if(signs, [](const auto& entry) { return entry.second != 0; });
  if (first == signs.end()) return std::nullopt;
  CoverFlaw flaw{.element = first->first};
  for (const Box& box : boxes) {
    if (box.contains(flaw.element)) flaw.covered_by.push_back(box.piece);
  }
  return flaw;
}

}  // namespace

std::optional<CoverFlaw> find_cover_flaw(const std::vector<const Declaration*>& pieces) {
  const Index& whole = pieces.front()->whole_shape();
  if (size_of(whole) == 0) return std::nullopt;
  const bool flat =
      std::ranges::all_of(pieces, [](const Declaration* piece) { return range_of(*piece).has_value(); });
  const Index shape = flat ? Index{size_of(whole)} : whole;

  std::vector<Box> boxes;
  for (int index = 0; index < std::ssize(pieces); ++index) {
    const Declaration& piece = *pieces[index];
    if (const std::optional<Range> range = range_of(piece)) {
      if (shape.size() > kMaxMixedDimensions) {
        fail(
            "some ranks hold consecutive elements of {} and others a rectangular part, a mix that works for "
            "at most {} dimensions, not {}",
            tensor_text(piece.name, piece.expert), kMaxMixedDimensions, shape.size());
      }
      append_range(*range, shape, index, boxes);
    } else {
      Box& box = boxes.emplace_back(Box{piece.place.offsets, piece.place.offsets, index});
      for (std::size_t dim = 0; dim < shape.size(); ++dim) box.end[dim] += piece.shape[dim];
    }
  }
  std::optional<CoverFlaw> flaw = find_flaw(boxes, shape);
  if (flaw && flat) flaw->element = index_of(flaw->element[0], whole);
  return flaw;
}

Index elements_key(const Declaration& piece) {
  if (const std::optional<Range> range = range_of(piece)) {
    return range->empty() ? Index() : Index{range->begin, range->end};
  }
  Index key = piece.place.offsets;
  key.insert(key.end(), piece.shape.begin(), piece.shape.end());
  return key;
}

}  // namespace fp8opt::detail
