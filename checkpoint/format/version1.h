#pragma once

#include <nlohmann/json_fwd.hpp>

#include "checkpoint/format/manifest.h"

namespace fp8opt::detail {

// Puts a manifest of format version 1 in today's terms. Throws ArgumentError if it is malformed.
void read_version1(const nlohmann::json& document, Manifest& manifest);

}  // namespace fp8opt::detail
