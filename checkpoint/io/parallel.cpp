#include "checkpoint/io/parallel.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <exception>
#include <mutex>
#include <system_error>

#include "base/text.h"
#include "tensor/cpu/default_threads.h"

namespace fp8opt::detail {
namespace {

// A new thread inherits its maker's mask. Faults stay open, so that a crash handler still runs.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

std::jthread start_thread(std::function<void()> work) {
  const SignalsBlocked blocked;
  try {
    return std::jthread(std::move(work));
  } catch (const std::system_error& error) {
    fail<DeviceError>("cannot start a thread, for want of memory or past a limit: {}", error.what());
  }
}

void run_tasks(std::size_t count, int threads, const std::function<void(std::size_t)>& task) {
  constexpr std::size_t kMostThreads = 16;  // each has its own buffers, and more would only wait for the disk
  const std::size_t wanted = threads > 0 ? threads : default_thread_count();
  std::atomic<std::size_t> next = 0;
  std::atomic<std::size_t> first_failed = count;
  std::exception_ptr error;
  std::mutex mutex;
  const auto work = [&] {
    for (std::size_t index = next++; index < first_failed; index = next++) {
      try {
        task(index);
      } catch (...) {
        const std::lock_guard lock(mutex);
        if (index > first_failed) return;
        first_failed = index;
        error = std::current_exception();
      }
    }
  };
  {
    std::array<std::jthread, kMostThreads> team;
    for (std::size_t member = 1; member < std::min({wanted, count, kMostThreads}); ++member) {
      try {
        team[member] = start_thread(work);
      } catch (const std::exception&) {
        break;  // fewer threads give the same result
      }
    }
    work();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace fp8opt::detail
