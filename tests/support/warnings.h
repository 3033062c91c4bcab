#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/log.h"

namespace fp8opt::test {

// The warnings from now on.
inline std::shared_ptr<const std::vector<std::string>> collect_warnings() {
  const auto warnings = std::make_shared<std::vector<std::string>>();
  detail::redirect_log([kept = std::weak_ptr(warnings)](bool is_warning, const std::string& line) {
    if (const auto lines = kept.lock(); lines && is_warning) lines->push_back(line);
  });
  return warnings;
}

}  // namespace fp8opt::test
