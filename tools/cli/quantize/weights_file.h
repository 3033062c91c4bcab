// Writes tensors to one safetensors file in other formats, in bounded memory.
#pragma once

#include <vector>

#include "tools/cli/progress.h"
#include "tools/cli/quantize/conversion.h"

namespace fp8opt::cli {

struct WrittenTensor {
  const Conversion* conversion;
  std::int64_t bytes;  // scales included
  double relative_error;
  double largest_error;
};

struct WrittenFile {
  std::vector<WrittenTensor> tensors{};
  std::vector<detail::SafetensorsEntry> entries;
  std::int64_t bytes;
};

// Finishes the file, and advances by elements. A weight with Inf or NaN, which a scale cannot be fitted to,
// is a CheckpointError.
WrittenFile write_weights(detail::OutputFile& file, const std::vector<const Conversion*>& conversions,
                          const detail::SafetensorsMetadata& metadata, detail::Device& cpu,
                          const Advance& advance);

}  // namespace fp8opt::cli
