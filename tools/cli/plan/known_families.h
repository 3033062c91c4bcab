// The models whose weights follow from their config.json alone.
#pragma once

#include "runtime/config/document/value.h"
#include "tools/cli/plan/model_description.h"

namespace fp8opt::cli {

// Throws ConfigError for a config that is malformed or of another family.
ModelDescription describe_known_family(const detail::Value& config);

}  // namespace fp8opt::cli
