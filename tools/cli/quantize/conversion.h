#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/quantize/model.h"

namespace fp8opt::cli {

// What becomes of one tensor.
struct Conversion {
  const ModelTensor* tensor;
  std::optional<WeightLayout> layout;  // none copies the raw entry
  std::string note{};                  // why it is left alone

  bool quantizes() const { return layout && detail::format_of(layout->format.dtype).bits < 16; }
};

inline std::int64_t count_quantized(const std::vector<Conversion>& conversions) {
  return std::ranges::count_if(conversions, &Conversion::quantizes);
}

// As it is, or in `wide` if the input has it quantized.
inline Conversion leave_wide(const ModelTensor& tensor, DType wide, std::string note) {
  if (tensor.raw || !tensor.dtype) return {&tensor, std::nullopt, std::move(note)};
  const DType dtype = detail::format_of(*tensor.dtype).bits >= 16 ? *tensor.dtype : wide;
  return {&tensor, WeightLayout{{dtype}}, std::move(note)};
}

}  // namespace fp8opt::cli
