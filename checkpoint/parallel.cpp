#include "checkpoint/parallel.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>

#include "tensor/cpu/live_threads.h"

namespace fp8opt::detail {

void run_tasks(std::size_t count, int threads, const std::function<void(std::size_t)>& task) {
  constexpr int kMostThreads = 16;  // each has its own buffers, and more would only wait for the disk
  const int team = std::min(threads > 0 ? threads : omp_get_max_threads(), kMostThreads);
  std::atomic<std::size_t> first_failed = count;
  std::exception_ptr error;
  std::mutex mutex;
  with_live_threads([&] {
#pragma omp parallel for schedule(dynamic) num_threads(team) if (count > 1 && team > 1)
    for (std::size_t index = 0; index < count; ++index) {
      if (index > first_failed) continue;
      try {
        task(index);
      } catch (...) {
        const std::lock_guard lock(mutex);
        if (index < first_failed) {
          first_failed = index;
          error = std::current_exception();
        }
      }
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace fp8opt::detail
