#pragma once

#include <cerrno>
#include <string>

namespace fp8opt::detail {

// Network and FUSE mounts let a signal interrupt any call.
template <class Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

// An open file that no child process inherits. A data loader that was forked during a save would otherwise
// keep its lock after the trainer has died, and keep the space of its files after they are removed.
class Descriptor {
 public:
  // If it cannot open the file, errno says why.
  Descriptor(const std::string& path, int flags);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(); }

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }

  // If it returns false, errno says why. The file is closed either way.
  bool close();

 private:
  friend class OpenDescriptors;

  int number_ = -1;
  Descriptor* next_ = nullptr;
};

}  // namespace fp8opt::detail
