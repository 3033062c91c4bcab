// This program's operator new fails on demand.
#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

namespace fp8opt::test {

// Counts occasions on any thread, and says which of them go wrong.
class Countdown {
 public:
  // With `lasting`, all after that one go wrong too.
  void arm(std::int64_t occasion, bool lasting) {
    lasting_ = lasting;
    left_ = occasion;
    armed_ = true;
  }
  // Returns whether the occasion came.
  bool disarm() {
    armed_ = false;
    return left_ < 0;
  }

  bool strikes() {
    if (!armed_) return false;
    const std::int64_t left = left_--;
    return left == 0 || (lasting_ && left < 0);
  }

 private:
  std::atomic<bool> armed_ = false;
  std::atomic<bool> lasting_ = false;
  std::atomic<std::int64_t> left_ = 0;
};

Countdown& failing_allocations();

// While it lives, its thread meets no fault of any kind.
class Immunity {
 public:
  Immunity() : before_(std::exchange(is_held, true)) {}
  Immunity(const Immunity&) = delete;
  Immunity& operator=(const Immunity&) = delete;
  ~Immunity() { is_held = before_; }

  static inline thread_local bool is_held = false;

 private:
  bool before_;
};

}  // namespace fp8opt::test
