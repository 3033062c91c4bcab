#include "base/log.h"

#include <spdlog/sinks/sink.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

namespace fp8opt::detail {
namespace {

// Marks a call into spdlog. If a fork cuts one short, the child has spdlog's mutexes locked for good. Making
// the fork wait instead could hang the parent, whose sink may need a lock that the forking thread holds.
class CallInProgress {
 public:
  CallInProgress() {
    const std::uint64_t own = static_cast<std::uint64_t>(getpid()) << 32;
    std::uint64_t seen = calls.load();
    do {
      is_safe_ = (seen & kCount) == 0 || (seen & ~kCount) == own;
    } while (is_safe_ && !calls.compare_exchange_weak(seen, own + (seen & kCount) + 1));
  }
  CallInProgress(const CallInProgress&) = delete;
  CallInProgress& operator=(const CallInProgress&) = delete;
  ~CallInProgress() {
    if (is_safe_) --calls;
  }

  bool is_safe() const { return is_safe_; }

 private:
  static constexpr std::uint64_t kCount = 0xFFFFFFFF;
  // A process id in the high half and its number of calls in the low, so that one exchange sets both.
  // It is process-wide because spdlog's mutexes are.
  static inline std::atomic<std::uint64_t> calls = 0;

  bool is_safe_ = false;
};

void warn_without_locks(std::string_view message) {
  spdlog::logger logger("", std::make_shared<spdlog::sinks::stderr_sink_st>());
  logger.set_pattern("fp8opt: %v");  // the time of day takes a lock too
  logger.warn("{}", message);
}

void write_log(spdlog::level::level_enum level, std::string_view message) {
  const CallInProgress call;
  if (!call.is_safe()) {
    if (level >= spdlog::level::warn) warn_without_locks(message);
  } else if (const auto named = spdlog::get("fp8opt")) {
    named->log(level, "{}", message);
  } else if (const auto fallback = spdlog::default_logger()) {
    fallback->log(level, "fp8opt: {}", message);
  }
}

class FunctionSink final : public spdlog::sinks::sink {
 public:
  explicit FunctionSink(std::function<void(bool, const std::string&)> receive)
      : receive_(std::move(receive)) {}

  void log(const spdlog::details::log_msg& message) override {
    receive_(message.level >= spdlog::level::warn, {message.payload.data(), message.payload.size()});
  }
  void flush() override {}
  void set_pattern(const std::string& /*pattern*/) override {}
  void set_formatter(std::unique_ptr<spdlog::formatter> /*formatter*/) override {}

 private:
  std::function<void(bool, const std::string&)> receive_;
};

}  // namespace

void redirect_log(std::function<void(bool, const std::string&)> receive) {
  const CallInProgress call;
  if (!call.is_safe()) {
    warn_without_locks("this process was forked in the middle of a message, so its log cannot be redirected");
    return;
  }
  spdlog::drop("fp8opt");
  spdlog::register_logger(
      std::make_shared<spdlog::logger>("fp8opt", std::make_shared<FunctionSink>(std::move(receive))));
}

void log_info(std::string_view message) { write_log(spdlog::level::info, message); }
void log_warning(std::string_view message) { write_log(spdlog::level::warn, message); }

}  // namespace fp8opt::detail
