#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "tools/cli/quantize/loader_limits.h"

namespace fp8opt::cli {

// The object of that name in config.json. FP8 goes to transformers' own loader, and NVFP4 to
// compressed-tensors.
nlohmann::json quantization_config(const LoaderPlan& plan, const std::vector<Conversion>& conversions);

std::string_view loader_name(const LoaderPlan& plan);

}  // namespace fp8opt::cli
