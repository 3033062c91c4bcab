// The config.json of a Hugging Face model.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace fp8opt::cli {

inline constexpr std::string_view kModelConfigName = "config.json";

// The elements that share a scale.
struct ScaleBlock {
  std::int64_t rows = 1;
  std::int64_t cols = 1;
};

class ModelConfig {
 public:
  // Nothing if the path is no folder, or has none. Throws CheckpointError if it is damaged, or declares a
  // quantization that is not plain FP8 or NVFP4.
  static std::optional<ModelConfig> in_folder(const std::string& folder);

  // Of the model or of one of its parts.
  bool has_model_type(std::string_view type) const;
  const std::optional<ScaleBlock>& declared_block() const { return declared_block_; }

  // For a copy of the model with other weights. A null `quantization` is a plain model.
  std::string text_with(const nlohmann::json& quantization) const;

 private:
  ModelConfig(std::shared_ptr<const nlohmann::json> root, const std::string& path);

  std::shared_ptr<const nlohmann::json> root_;
  std::optional<ScaleBlock> declared_block_;
};

}  // namespace fp8opt::cli
