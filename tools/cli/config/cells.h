// How formats and settings appear in a report.
#pragma once

#include <fmt/format.h>

#include "fp8opt/detail/tensor/format.h"
#include "fp8opt/recipe.h"
#include "tools/cli/report.h"

namespace fp8opt::cli {

// "bf16", or "e4m3 block_128x128".
inline Cell format_cell(const TensorFormat& format) {
  if (detail::format_of(format.dtype).bits >= 16) return detail::name_of(format.dtype);
  return fmt::format("{} {}", detail::name_of(format.dtype), detail::name_of(format.scaling));
}

// A setting's JSON value. In a terminal a string loses its quotes, and null reads "-".
inline Cell setting_cell(const std::string& json) {
  if (json == "null") return {};
  return {RawJson{json}, json.starts_with('"') ? json.substr(1, json.size() - 2) : json};
}

}  // namespace fp8opt::cli
