#include "layers/blas_threads.h"

#include <omp.h>

#include "tensor/cpu/live_threads.h"

// Null under another BLAS.
#pragma weak openblas_get_num_threads
extern "C" int openblas_get_num_threads();  // NOLINT(readability-redundant-declaration)

namespace fp8opt::detail {

BlasThreads::BlasThreads(const Context& context)
    : threads_(context.threads > 0 ? context.threads : omp_get_max_threads()),
      run_on_threads_(context.run_on_threads) {}

bool BlasThreads::blas_has_threads() {
  return openblas_get_num_threads != nullptr && openblas_get_num_threads() > 1;
}

void BlasThreads::run(std::int64_t tasks, const std::function<void()>& work) const {
  if (tasks > 1 && run_on_threads_ && lender_.is_current()) return run_on_threads_(threads_, work);
  // A BLAS that has threads of its own may take them from OpenMP too.
  with_live_threads([&] {
    if (tasks <= 1) return work();
#pragma omp parallel num_threads(threads_)
    work();
  });
}

}  // namespace fp8opt::detail
