// The weights of a safetensors model or of a checkpoint, read a range at a time.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/quantize/stored_weight.h"

namespace fp8opt::cli {

struct ModelTensor {
  std::string name;
  Shape shape;
  std::optional<DType> dtype{};    // of the weight; none if it holds no floats that we know
  std::optional<FileEntry> raw{};  // none for a checkpoint's tensor, or one in FP8 or FP4
  std::int64_t bytes = 0;          // in the input, scales included
  std::size_t shard = 0;           // the input's files that have tensors are numbered from 0

  // Of any range, with the scales applied.
  std::function<void(detail::Range, float*)> read_floats{};
};

struct Model {
  std::vector<ModelTensor> tensors;
  detail::SafetensorsMetadata metadata{};
  std::optional<ModelConfig> config{};  // of a folder that has one
  std::vector<std::string> notices{};   // of what was left out
};

// The path is a safetensors file, a folder of a model's shards, a checkpoint or a run. A checkpoint gives its
// masters, and is verified first. Damage, or codes that cannot be decoded, is a CheckpointError. With
// `allow_unscaled`, FP8 that has no scale is taken to hold values.
Model open_model(const std::string& path, bool allow_unscaled, const std::shared_ptr<detail::Device>& cpu);

}  // namespace fp8opt::cli
