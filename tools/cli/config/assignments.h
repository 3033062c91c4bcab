// The option --set KEY=VALUE.
#pragma once

#include <string>
#include <vector>

#include "base/spelling.h"
#include "base/text.h"
#include "fp8opt/config.h"
#include "tools/cli/command.h"

namespace fp8opt::cli {

inline Option assignments_option(std::vector<std::string>& assignments) {
  return {"--set", &assignments,
          "KEY=VALUE sets one key of the configuration, such as optimizer.params.lr=3e-4. It fills in an "
          "\"auto\", or overrides the value that is there."};
}

inline void add_assignments(const std::vector<std::string>& assignments, ConfigOptions& options) {
  for (const std::string& assignment : assignments) {
    const std::size_t equals = assignment.find('=');
    if (equals == std::string::npos)
      detail::fail("--set takes KEY=VALUE, not {}", detail::excerpt(assignment));
    options.overrides[std::string(detail::trimmed(assignment.substr(0, equals)))] =
        assignment.substr(equals + 1);
  }
}

}  // namespace fp8opt::cli
