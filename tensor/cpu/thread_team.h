// The threads that a context asks for: those of its own pool, or else the default ones.
#pragma once

#include <functional>

#include "fp8opt/context.h"
#include "fp8opt/detail/base/process.h"
#include "tensor/cpu/default_threads.h"

namespace fp8opt::detail {

class ThreadTeam {
 public:
  explicit ThreadTeam(const Context& context)
      : size_(context.threads > 0 ? context.threads : default_thread_count()),
        pool_(context.run_on_threads) {}

  int size() const { return size_; }

  // As Context::run_on_threads.
  void run(const std::function<void()>& work) const {
    if (pool_ && lender_.is_current()) return pool_(size_, work);
    run_on_default_threads(size_, work);
  }

 private:
  int size_;
  decltype(Context::run_on_threads) pool_;
  Process lender_;  // a pool's threads stay there
};

}  // namespace fp8opt::detail
