#include "checkpoint/descriptor.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <mutex>
#include <thread>
#include <utility>

namespace fp8opt::detail {

// Linux has O_CLOEXEC but nothing like it for a fork, so the process keeps a list for the child to close.
class OpenDescriptors {
 public:
  // A fork waits from here until end_opening, or the child would get a file that is not on the list.
  static void begin_opening() {
    const std::lock_guard lock(mutex);
    ++opening;
  }

  static void end_opening(Descriptor& descriptor) {
    const std::lock_guard lock(mutex);
    --opening;
    if (descriptor.is_open()) descriptor.next_ = std::exchange(first, &descriptor);
  }

  static void drop(const Descriptor& descriptor) {
    const std::lock_guard lock(mutex);
    Descriptor** link = &first;
    while (*link != &descriptor) link = &(*link)->next_;
    *link = descriptor.next_;
  }

 private:
  static void before_fork() {
    for (mutex.lock(); opening != 0; mutex.lock()) {
      mutex.unlock();
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  static void in_child() {
    for (; first != nullptr; first = first->next_) ::close(std::exchange(first->number_, -1));
    mutex.unlock();
  }

  static inline std::mutex mutex;
  static inline int opening = 0;
  static inline Descriptor* first = nullptr;
  static const int kRegistered;
};

const int OpenDescriptors::kRegistered = pthread_atfork(
    before_fork, [] { mutex.unlock(); }, in_child);

Descriptor::Descriptor(const std::string& path, int flags) {
  OpenDescriptors::begin_opening();
  number_ = uninterrupted([&] { return ::open(path.c_str(), flags | O_CLOEXEC, 0666); });
  // In a process that has closed its standard streams, whatever it prints would land in the file.
  if (number_ >= 0 && number_ <= STDERR_FILENO) {
    ::close(std::exchange(number_, ::fcntl(number_, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)));
  }
  const int error = errno;
  OpenDescriptors::end_opening(*this);
  errno = error;
}

bool Descriptor::close() {
  if (!is_open()) return true;
  OpenDescriptors::drop(*this);
  return ::close(std::exchange(number_, -1)) == 0;
}

}  // namespace fp8opt::detail
