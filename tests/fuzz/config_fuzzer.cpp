// Any bytes give either a ConfigError that is safe to print, or a Config that survives to_json and whose
// schedule stays finite.
#include <cmath>
#include <cstdlib>
#include <optional>

#include "base/text.h"
#include "fp8opt/config.h"
#include "fp8opt/detail/optimizer/schedule.h"

namespace fp8opt {
namespace {

void check(bool holds) {
  if (!holds) std::abort();
}

// What precedes a 0x01 byte is an override, as KEY=VALUE.
ConfigOptions take_options(std::string& text) {
  ConfigOptions options;
  const std::size_t end = text.find('\x01');
  const std::size_t equals = text.find('=');
  if (end == std::string::npos || equals > end) return options;
  options.overrides[text.substr(0, equals)] = text.substr(equals + 1, end - equals - 1);
  options.data_parallel_size = static_cast<int>(end % 4);
  text.erase(0, end + 1);
  return options;
}

std::optional<ResolvedConfig> resolve(std::string text) {
  const ConfigOptions options = take_options(text);
  try {
    return ResolvedConfig::from_json(text, options);
  } catch (const ConfigError& error) {
    check(detail::printable(error.what()) == error.what());
    return std::nullopt;
  }
}

void check_accepted(const ResolvedConfig& resolved) {
  for (const std::string& notice : resolved.notices) check(detail::printable(notice) == notice);
  const Config& config = resolved.config;
  const std::string saved = config.to_json();
  check(ResolvedConfig::from_json(saved).config.to_json() == saved);
  for (const std::int64_t applied : {0, 1, 2, 1000, 1'000'000'000}) {
    const Hyperparameters now =
        detail::scheduled(config.schedule, config.optimizer.lr, config.optimizer, applied);
    check(std::isfinite(now.lr) && now.lr >= 0 && now.beta1 >= 0 && now.beta1 < 1);
  }
}

}  // namespace
}  // namespace fp8opt

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  if (const auto resolved = fp8opt::resolve({data, size})) fp8opt::check_accepted(*resolved);
  return 0;
}
