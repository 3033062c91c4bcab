#include "layers/blas_threads.h"

#include "tensor/cpu/live_threads.h"

// Null under another BLAS.
#pragma weak openblas_get_num_threads
extern "C" int openblas_get_num_threads();  // NOLINT(readability-redundant-declaration)

namespace fp8opt::detail {

bool BlasThreads::blas_has_threads() {
  return openblas_get_num_threads != nullptr && openblas_get_num_threads() > 1;
}

void BlasThreads::run(std::int64_t tasks, const std::function<void()>& work) const {
  if (tasks > 1) return team_.run(work);
  // A BLAS that has threads of its own may take them from OpenMP too.
  with_live_threads(work);
}

}  // namespace fp8opt::detail
