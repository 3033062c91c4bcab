// Which elements two pieces of one tensor have in common.
#pragma once

#include <algorithm>
#include <cstdint>

#include "checkpoint/format/cut.h"

namespace fp8opt::detail {

// Some elements of a piece, by their index in it. Their indices in the whole tensor rise with that one.
struct Region {
  Placement placement;
  Range range;

  // The first element at or after `whole` in the whole tensor.
  std::int64_t first_from(std::int64_t whole) const {
    Range candidates = range;
    while (!candidates.empty()) {
      const std::int64_t middle = candidates.begin + candidates.size() / 2;
      if (placement.whole_index(middle) < whole) {
        candidates.begin = middle + 1;
      } else {
        candidates.end = middle;
      }
    }
    return candidates.begin;
  }

  // From its first element to its last, in the whole tensor.
  Range span() const {
    return {placement.whole_index(range.begin), placement.whole_index(range.end - 1) + 1};
  }

  // The elements that lie between the first and the last of `other`.
  Region within(const Region& other) const {
    if (range.empty() || other.range.empty()) return {placement, {}};
    const Range ours = span();
    const Range theirs = other.span();
    if (ours.end <= theirs.begin || theirs.end <= ours.begin) return {placement, {}};
    return {placement, {first_from(theirs.begin), first_from(theirs.end)}};
  }

  // How many elements from `index` on are neighbours in the whole tensor too.
  std::int64_t neighbours_from(std::int64_t index) const {
    const std::int64_t left = range.end - index;
    return placement.width == 0 ? left : std::min(left, placement.width - index % placement.width);
  }
};

inline Region region_of(const Cut& cut) { return {cut.placement, cut.range}; }

// Calls visit(index in a, index in b, count) for each range of shared elements.
template <class Visit>
void for_each_overlap(const Region& a, const Region& b, const Visit& visit) {
  const Range near_b = a.within(b).range;
  const Range near_a = b.within(a).range;
  std::int64_t in_a = near_b.begin;
  std::int64_t in_b = near_a.begin;
  while (in_a < near_b.end && in_b < near_a.end) {
    const std::int64_t lead = a.placement.whole_index(in_a) - b.placement.whole_index(in_b);
    if (lead < 0) {
      in_a += std::min(-lead, a.neighbours_from(in_a));
    } else if (lead > 0) {
      in_b += std::min(lead, b.neighbours_from(in_b));
    } else {
      const std::int64_t count = std::min(a.neighbours_from(in_a), b.neighbours_from(in_b));
      visit(in_a, in_b, count);
      in_a += count;
      in_b += count;
    }
  }
}

inline std::int64_t overlap_size(const Region& a, const Region& b) {
  std::int64_t total = 0;
  for_each_overlap(a, b, [&](std::int64_t, std::int64_t, std::int64_t count) { total += count; });
  return total;
}

}  // namespace fp8opt::detail
