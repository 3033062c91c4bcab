// Tells a model's weights from their scales, by the names that published models give them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/cli/quantize/stored_weight.h"

namespace fp8opt::cli {

using Entries = std::map<std::string, FileEntry>;

struct ScaleHints {
  std::optional<ScaleBlock> declared_block{};
  bool allow_unscaled = false;  // FP8 without a scale holds values
};

struct Recognized {
  std::map<std::string, StoredWeight> weights;  // all that holds floats, by the name of the decoded tensor
  std::vector<FileEntry> others;                // such as integer buffers
  std::size_t activation_scales = 0;            // left out, since they belong to the old quantization
};

// Codes without their scales, scales without their codes, and formats that cannot be decoded are
// CheckpointErrors.
Recognized recognize(const Entries& entries, const ScaleHints& hints);

}  // namespace fp8opt::cli
