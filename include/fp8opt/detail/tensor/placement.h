// Maps the elements of a rank's piece to their index in the whole tensor.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "fp8opt/detail/macros.h"
#include "fp8opt/parameter.h"

namespace fp8opt::detail {

// Slabs of `runs_per_slab` runs of `run` consecutive elements. A run of 0 stands for one unbroken range.
struct Placement {
  std::int64_t base = 0;
  std::int64_t run = 0;
  std::int64_t run_stride = 0;
  std::int64_t runs_per_slab = 1;
  std::int64_t slab_stride = 0;

  FP8OPT_HOST_DEVICE std::int64_t whole_index(std::int64_t local) const {
    if (run == 0) return base + local;
    const std::int64_t runs = local / run;
    return base + runs / runs_per_slab * slab_stride + runs % runs_per_slab * run_stride + local % run;
  }
};

// Throws ArgumentError, starting with `what`, if the piece leaves the whole tensor, or is a box cut along
// more than two dimensions after the first.
Placement make_placement(const std::vector<std::int64_t>& shape, const Place& place, std::string_view what);

}  // namespace fp8opt::detail
