#include "tools/cli/quantize/model.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/reshard/transfer.h"
#include "tools/cli/checkpoints/input.h"
#include "tools/cli/models/model_files.h"
#include "tools/cli/quantize/recognize.h"

namespace fp8opt::cli {
namespace {

using detail::Range;

ModelTensor tensor_of(const std::string& name, const StoredWeight& weight, std::size_t shard,
                      const std::shared_ptr<detail::Device>& cpu) {
  const FileEntry& codes = weight.codes;
  ModelTensor tensor{name, weight.shape, weight.dtype, std::nullopt, codes.entry.bytes, shard};
  if (detail::format_of(weight.dtype).bits >= 16) tensor.raw = codes;
  if (weight.block_scales) tensor.bytes += weight.block_scales->entry.bytes;
  if (weight.tensor_scale) tensor.bytes += weight.tensor_scale->entry.bytes;
  tensor.read_floats = [weight, cpu](Range range, float* values) { weight.read_values(range, *cpu, values); };
  return tensor;
}

Model read_safetensors(const std::string& path, const ModelFiles& files, bool allow_unscaled,
                       const std::shared_ptr<detail::Device>& cpu) {
  Model model{.metadata = files.metadata, .config = ModelConfig::in_folder(path)};
  model.metadata.erase("_quantization_metadata");  // ComfyUI's account of the old codes
  if (files.is_one_shard)
    model.notices.emplace_back("the input is one shard; give its folder to convert the whole model");

  const Recognized found = recognize(
      files.entries, {model.config ? model.config->declared_block() : std::nullopt, allow_unscaled});
  std::map<const detail::SafetensorsReader*, std::size_t> shards;
  const auto shard_of = [&](const FileEntry& raw) {
    return shards.try_emplace(raw.file.get(), shards.size()).first->second;
  };
  for (const auto& [name, weight] : found.weights)
    model.tensors.push_back(tensor_of(name, weight, shard_of(weight.codes), cpu));
  for (const FileEntry& raw : found.others)
    model.tensors.push_back(
        {raw.entry.name, raw.entry.shape, std::nullopt, raw, raw.entry.bytes, shard_of(raw)});
  std::ranges::sort(model.tensors, {}, &ModelTensor::name);
  if (found.activation_scales != 0) {
    model.notices.push_back(fmt::format(
        "{} scales of activations are left out, with the input's quantization", found.activation_scales));
  }
  return model;
}

Model read_checkpoint(const std::string& path) {
  const std::shared_ptr<const CheckpointReader> reader = open_checkpoint(path);
  std::vector<const TensorRecord*> records = select_tensors(reader->manifest());
  // libtorch's buffers have such stand-ins, and their bytes are elsewhere.
  const std::size_t left_out = std::erase_if(
      records, [](const TensorRecord* record) { return record->frozen && record->size() == 0; });
  verify_tensors(*reader, records, show_progress);
  Model model{.metadata = {{"format", "pt"}}};
  if (left_out != 0)
    model.notices.push_back(fmt::format("{} buffers or empty frozen tensors are left out", left_out));
  for (const TensorRecord* record : records) {
    const auto read_master = [reader, record](Range range, float* values) {
      read_floats(*reader, *record, 0, {{}, range}, values);
    };
    model.tensors.push_back({detail::label_of(record->key()), record->shape, record->weight_dtype,
                             std::nullopt, record->bytes(), 0, read_master});
  }
  return model;
}

}  // namespace

Model open_model(const std::string& path, bool allow_unscaled, const std::shared_ptr<detail::Device>& cpu) {
  const ModelFiles files = open_model_files(path);
  if (!files.paths.empty()) return read_safetensors(path, files, allow_unscaled, cpu);
  if (ModelConfig::in_folder(path)) {
    detail::fail<CheckpointError>("{} has a config.json but no safetensors weights, and no others are read",
                                  detail::quote(path));
  }
  return read_checkpoint(path);
}

}  // namespace fp8opt::cli
