// Carries out exchanges, and the jobs between them, beside the loop's own work.
#pragma once

#include <cstddef>
#include <memory>

#include "comm/reduce/wire_line.h"

namespace fp8opt::detail {

// On the CPU its work moves on whenever it is asked about it. On a GPU it has a stream of its own, where work
// counts as over once it is queued.
class Courier {
 public:
  virtual ~Courier() = default;

  // Its jobs come after the exchanges that are over.
  virtual JobRunner& jobs() = 0;
  // One at a time, as a Channel's.
  virtual void start(const Transfers& transfers) = 0;
  virtual bool finish(bool wait) = 0;

  // What it does from now on comes after what the loop has queued.
  virtual void follow_loop() {}
  // And what the loop queues after hand_back comes after what it had been given at the mark of that number.
  virtual void mark(std::size_t /*number*/) {}
  virtual void hand_back(std::size_t /*number*/) {}
};

std::unique_ptr<Courier> make_cpu_courier(const Link& link);
// Defined by the backend, or by the twin that reports it absent.
std::unique_ptr<Courier> make_cuda_courier(const Link& link, const Context& context);

}  // namespace fp8opt::detail
