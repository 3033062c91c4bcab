#include "tools/cli/progress.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <memory>
#include <mutex>

#include "base/text.h"

namespace fp8opt::cli {
namespace {

constexpr std::chrono::milliseconds kInterval{250};
constexpr int kBarWidth = 30;

class ProgressLine {
 public:
  ProgressLine(std::string_view label, std::int64_t total)
      : label_(label), total_(std::max<std::int64_t>(total, 1)) {}
  ~ProgressLine() {
    if (drawn_) std::fputs("\r\x1b[K", stderr);
  }

  void advance(std::int64_t amount) {
    const std::lock_guard lock(mutex_);
    done_ = std::min(done_ + amount, total_);
    const auto now = std::chrono::steady_clock::now();
    if (now < next_draw_) return;
    next_draw_ = now + kInterval;
    drawn_ = true;
    const double share = static_cast<double>(done_) / static_cast<double>(total_);
    const std::string bar(static_cast<std::size_t>(share * kBarWidth), '#');
    fmt::print(stderr, "\r{} [{:<{}}] {:3.0f}%", detail::printable(label_), bar, kBarWidth, 100 * share);
  }

 private:
  std::string label_;
  std::int64_t total_;
  std::mutex mutex_;
  std::int64_t done_ = 0;
  bool drawn_ = false;
  std::chrono::steady_clock::time_point next_draw_ = std::chrono::steady_clock::now() + kInterval;
};

}  // namespace

Advance show_progress(std::string_view label, std::int64_t total) {
  if (isatty(STDERR_FILENO) == 0) return [](std::int64_t /*amount*/) {};
  return std::bind_front(&ProgressLine::advance, std::make_shared<ProgressLine>(label, total));
}

}  // namespace fp8opt::cli
