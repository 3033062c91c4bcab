// A weight's codes and scales in safetensors files, and its values.
#pragma once

#include <optional>

#include "tensor/device.h"
#include "tools/cli/models/model_files.h"
#include "tools/cli/quantize/layout.h"
#include "tools/cli/quantize/model_config.h"

namespace fp8opt::cli {

struct StoredWeight {
  FileEntry codes;
  DType dtype;
  Shape shape;  // in values, where FP4 has two to a byte

  std::optional<FileEntry> block_scales{};  // row-major, for each matrix of a stack in turn
  ScaleBlock block{};
  std::optional<FileEntry> tensor_scale{};
  bool tensor_scale_divides = false;

  // Of any range. A scale that is not finite is a CheckpointError.
  void read_values(detail::Range range, detail::Device& cpu, float* values) const;
};

// Writers that predate the name F8_E8M0 call those bytes U8.
inline bool holds_exponents(const detail::SafetensorsEntry& scales) {
  return scales.dtype == "F8_E8M0" || scales.dtype == "U8";
}

// Whether scales of this type can be read.
bool holds_scales(const detail::SafetensorsEntry& scales);

}  // namespace fp8opt::cli
