// How a range is shared among threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {

// Cuts a range into tasks of whole granules, each long enough to hide the cost of handing it out.
class Tasks {
 public:
  Tasks(Range range, std::int64_t granule) : range_(range), length_(round_up(kElements, granule)) {}

  std::int64_t count() const { return ceil_div(range_.size(), length_); }
  Range operator[](std::int64_t task) const {
    const std::int64_t begin = range_.begin + task * length_;
    return {begin, std::min(begin + length_, range_.end)};
  }

 private:
  static constexpr std::int64_t kElements = 32768;

  Range range_;
  std::int64_t length_;
};

}  // namespace fp8opt::detail
