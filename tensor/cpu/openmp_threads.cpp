#include <omp.h>

#include "tensor/cpu/default_threads.h"
#include "tensor/cpu/live_threads.h"

namespace fp8opt::detail {

int default_thread_count() { return omp_get_max_threads(); }

void run_on_default_threads(int threads, const std::function<void()>& work) {
  with_live_threads([&] {
#pragma omp parallel num_threads(threads)
    work();
  });
}

}  // namespace fp8opt::detail
