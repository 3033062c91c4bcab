#include "tools/cli/plan/model_description.h"

#include "base/encoding.h"
#include "base/text.h"
#include "fp8opt/recipe.h"
#include "runtime/config/document/hjson.h"
#include "tools/cli/plan/decoder_shape.h"
#include "tools/cli/plan/known_families.h"
#include "tools/cli/plan/stored_weights.h"

namespace fp8opt::cli {
namespace {

using detail::fail;
using detail::quote;

// Below this no count of bytes overflows.
constexpr double kMaxParameters = 1e15;

ModelDescription within_limits(ModelDescription model) {
  double parameters = 0;
  for (const WeightDescription& weight : model.weights)
    parameters += static_cast<double>(weight.size()) * static_cast<double>(weight.copies);
  if (parameters > kMaxParameters) fail<ConfigError>("the model has over {:g} parameters", kMaxParameters);
  return model;
}

detail::Value read_config(const std::string& path) {
  return detail::parse_document(detail::read_document_bytes(path));
}

// The weights can be counted without it.
ModelKeys keys_if_readable(const std::string& path, std::vector<std::string>& notices) {
  try {
    if (detail::make_posix_file_system()->exists(path)) return ModelKeys(read_config(path));
  } catch (const ConfigError& error) {
    notices.push_back(fmt::format("{} is not used: {}", quote(path), error.what()));
  }
  return ModelKeys({});
}

ModelDescription describe_files(const ModelFiles& files, const std::string& config_path) {
  ModelDescription model;
  model.is_from_headers = true;
  const ModelKeys keys = keys_if_readable(config_path, model.notices);
  for (const std::string& name : files.ignored)
    model.notices.push_back(fmt::format("{} is not among the model's files", quote(name)));
  model.weights = trained_weights(files, keys, model.notices);
  if (model.weights.empty()) fail<CheckpointError>("{} holds no weights", quote(files.paths.front()));
  model = within_limits(std::move(model));

  model.type = keys.type();
  model.context_length = keys.count({"max_position_embeddings", "n_positions", "max_seq_len"});
  for (const WeightDescription& weight : model.weights) {
    const std::int64_t layer = LayerPolicy::layer_index(weight.name).value_or(-1);
    if (layer < INT32_MAX) model.layers = std::max(model.layers, layer + 1);
  }
  // A vision tower may have more layers than the language model.
  if (keys.layers() != 0) model.layers = keys.layers();
  find_decoder_shape(model, keys);
  return model;
}

ModelDescription describe_by_config(const std::string& config_path) {
  try {
    return within_limits(describe_known_family(read_config(config_path)));
  } catch (const ConfigError& error) {
    const ModelFiles files = open_model_files(detail::parent_of(config_path));
    if (!files.paths.empty()) return describe_files(files, config_path);
    fail<ConfigError>(
        "{}: {}\nFor any other model, fetch its safetensors files into the same folder. Only their headers "
        "are read.",
        detail::printable(config_path), error.what());
  }
}

}  // namespace

std::int64_t ModelDescription::parameters() const {
  std::int64_t count = 0;
  for (const WeightDescription& weight : weights) count += weight.size() * weight.copies;
  return count;
}

ModelDescription read_model_description(const std::string& path) {
  const auto file_system = detail::make_posix_file_system();
  const bool is_folder = file_system->is_directory(path);
  const bool is_index = path.ends_with(".safetensors.index.json") && file_system->exists(path);
  if (!is_folder && !is_index && !path.ends_with(".safetensors")) return describe_by_config(path);

  const std::string folder = is_folder ? path : detail::parent_of(path);
  const std::string config_path = detail::join_path(folder, "config.json");
  if (is_folder && file_system->exists(config_path)) return describe_by_config(config_path);

  const ModelFiles files = open_model_files(is_index ? folder : path);
  if (files.paths.empty())
    fail<IoError>("{} has neither a config.json nor a model's safetensors files", quote(folder));
  if (files.is_one_shard)
    fail<CheckpointError>("{} is only one shard of a model; give its folder", quote(path));
  return describe_files(files, config_path);
}

}  // namespace fp8opt::cli
