#pragma once

#include <unistd.h>

namespace fp8opt::detail {

// The process in which an object was made. A forked child inherits the object, but not its threads.
class Process {
 public:
  bool is_current() const { return id_ == getpid(); }

 private:
  pid_t id_ = getpid();
};

}  // namespace fp8opt::detail
