#pragma once

#include <optional>

#include "tools/cli/quantize/stored_weight.h"

namespace fp8opt::cli {

// What each of the scales covers of a matrix or a stack, going by their shape. Nothing if no layout fits.
std::optional<ScaleBlock> block_of_scales(const Shape& weight, const detail::SafetensorsEntry& scales,
                                          const std::optional<ScaleBlock>& declared);

}  // namespace fp8opt::cli
