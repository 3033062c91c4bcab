#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>

namespace fp8opt::cli {

// A line on stderr, if that is a terminal and the work takes a while. It is erased at the end.
class Progress {
 public:
  Progress(std::string label, std::int64_t total);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // Any thread may call it.
  void advance(std::int64_t amount);

 private:
  std::string label_;
  std::int64_t total_;
  bool on_terminal_;

  std::mutex mutex_;
  std::int64_t done_ = 0;
  bool drawn_ = false;
  std::chrono::steady_clock::time_point next_draw_;
};

// A Progress for a stage of the library's work.
std::function<void(std::int64_t)> show_progress(std::string_view label, std::int64_t total);

}  // namespace fp8opt::cli
