#include "tools/cli/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>

#include "base/text.h"

namespace fp8opt::cli {
namespace {

constexpr std::chrono::milliseconds kInterval{250};
constexpr int kBarWidth = 30;

}  // namespace

Progress::Progress(std::string label, std::int64_t total)
    : label_(std::move(label)),
      total_(std::max<std::int64_t>(total, 1)),
      on_terminal_(isatty(STDERR_FILENO) != 0),
      next_draw_(std::chrono::steady_clock::now() + kInterval) {}

Progress::~Progress() {
  if (drawn_) std::fputs("\r\x1b[K", stderr);
}

void Progress::advance(std::int64_t amount) {
  if (!on_terminal_) return;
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

std::function<void(std::int64_t)> show_progress(std::string_view label, std::int64_t total) {
  return std::bind_front(&Progress::advance, std::make_shared<Progress>(std::string(label), total));
}

}  // namespace fp8opt::cli
