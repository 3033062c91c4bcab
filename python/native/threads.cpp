#include "python/native/threads.h"

#include <sched.h>

#include <thread>
#include <vector>

#include "checkpoint/io/parallel.h"
#include "fp8opt/error.h"
#include "python/native/memory.h"
#include "tensor/cpu/default_threads.h"

namespace fp8opt {

int detail::default_thread_count() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
  return static_cast<int>(std::thread::hardware_concurrency());  // more than the set holds
}

void detail::run_on_default_threads(int threads, const std::function<void()>& work) {
  std::vector<std::jthread> team;
  for (int member = 1; member < threads; ++member) {
    try {
      team.push_back(start_thread(work));
    } catch (const std::exception&) {
      break;  // fewer threads give the same result
    }
  }
  work();
}

void python::run_on_team(std::uintptr_t gomp_parallel, int threads, const std::function<void()>& work) {
  if (gomp_parallel == 0 || threads == 1) return detail::run_on_default_threads(threads, work);
  using Parallel = void(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
  const auto body = [](void* function) { (*static_cast<std::function<void()>*>(function))(); };
  pointer_at<Parallel>(gomp_parallel)(body, const_cast<std::function<void()>*>(&work), threads, 0);
}

}  // namespace fp8opt
