#include "tools/cli/quantize/model_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/spelling.h"
#include "base/text.h"
#include "checkpoint/file_system.h"
#include "tools/cli/models/json_file.h"

namespace fp8opt::cli {
namespace {

using detail::fail;
using detail::quote;
using Json = nlohmann::json;

constexpr const char* kQuantizationKeys[] = {"quantization_config", "compression_config"};

const Json& member(const Json& object, const char* key) {
  static const Json absent;
  return object.contains(key) ? object[key] : absent;
}

// transformers also looks for it in the language model's part.
const Json& quantization_of(const Json& root) {
  for (const Json* part : {&root, &member(root, "text_config")}) {
    for (const char* key : kQuantizationKeys) {
      if (!member(*part, key).is_null()) return member(*part, key);
    }
  }
  return member(root, kQuantizationKeys[0]);
}

void require_float_codes(const Json& quantization, const std::string& path) {
  const auto refuse = [&](std::string_view what) {
    fail<CheckpointError>("{} declares {}; only FP8 and NVFP4 weights with scales can be decoded",
                          quote(path), what);
  };
  if (!quantization.is_object()) refuse("a quantization_config that is not an object");
  const Json& method = member(quantization, "quant_method");
  const detail::Words known{"fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "quark"};
  if (method.is_string() && !detail::contains(known, method.get_ref<const std::string&>()))
    refuse("the quantization " + quote(method.get_ref<const std::string&>()));
  if (!member(quantization, "transform_config").empty()) refuse("rotated weights, in transform_config");
  for (const Json& group : member(quantization, "config_groups")) {
    if (member(member(group, "weights"), "type") == "int")
      refuse("the integer weights of compressed-tensors");
  }
}

std::optional<ScaleBlock> block_in(const Json& object, const char* key, const std::string& path) {
  const Json& sides = member(object, key);
  if (sides.is_null()) return std::nullopt;
  const auto side = [&](int index) {
    const bool is_pair = sides.is_array() && sides.size() == 2;
    const std::int64_t value = is_pair ? detail::json_integer(sides[index]).value_or(0) : 0;
    if (value > 0 && value <= INT32_MAX) return value;
    fail<CheckpointError>("{} in {} is {}; it must be two positive integers", key, quote(path),
                          detail::excerpt(sides.dump()));
  };
  return ScaleBlock{side(0), side(1)};
}

std::optional<ScaleBlock> block_declared_by(const Json& quantization, const std::string& path) {
  std::optional<ScaleBlock> block = block_in(quantization, "weight_block_size", path);
  for (const Json& group : member(quantization, "config_groups")) {
    if (!block) block = block_in(member(group, "weights"), "block_structure", path);
  }
  return block;
}

bool names_model_type(const Json& part, std::string_view type) {
  if (!part.is_object()) return false;
  return member(part, "model_type") == std::string(type) ||
         std::any_of(part.begin(), part.end(),
                     [&](const Json& inner) { return names_model_type(inner, type); });
}

}  // namespace

std::optional<ModelConfig> ModelConfig::in_folder(const std::string& folder) {
  const std::string path = detail::join_path(folder, kModelConfigName);
  if (!detail::make_posix_file_system()->exists(path)) return std::nullopt;
  return ModelConfig(read_json_file(path), path);
}

ModelConfig::ModelConfig(std::shared_ptr<const Json> root, const std::string& path) : root_(std::move(root)) {
  if (!root_->is_object()) fail<CheckpointError>("{} is not a JSON object", quote(path));
  const Json& quantization = quantization_of(*root_);
  if (quantization.is_null()) return;
  require_float_codes(quantization, path);
  declared_block_ = block_declared_by(quantization, path);
}

bool ModelConfig::has_model_type(std::string_view type) const { return names_model_type(*root_, type); }

std::string ModelConfig::text_with(const Json& quantization) const {
  Json root = *root_;
  for (const char* key : kQuantizationKeys) {
    root.erase(key);
    if (member(root, "text_config").is_object()) root["text_config"].erase(key);
  }
  root.erase("transformers_weights");  // the name of the old weights' file
  if (!quantization.is_null()) root[kQuantizationKeys[0]] = quantization;
  return json_file_text(root);
}

}  // namespace fp8opt::cli
