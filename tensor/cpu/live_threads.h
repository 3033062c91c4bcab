#pragma once

#include "base/fork.h"

namespace fp8opt::detail {

// Calls `region`, which may start an OpenMP team and must not throw.
//
// libgomp keeps a pool for each thread that starts teams. It does not notice a fork, and waits for ever for
// the pool's lost threads, whoever made them. A nested team gets new threads instead, and a team of one
// around it does not count against the limit on nesting.
template <class Region>
void with_live_threads(const Region& region) {
  if (!is_forked_thread()) {
    region();
    return;
  }
#pragma omp parallel num_threads(1)
  region();
}

}  // namespace fp8opt::detail
