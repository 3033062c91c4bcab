#include <algorithm>

#include "base/float_mode.h"
#include "base/text.h"
#include "checkpoint/io/atomic_file.h"
#include "checkpoint/reshard/transfer.h"
#include "runtime/convert/convert.h"

namespace fp8opt::detail {
namespace {

SafetensorsMetadata metadata_of(const Manifest& manifest, const std::vector<const TensorRecord*>& tensors) {
  SafetensorsMetadata metadata{{"format", "pt"},
                               {"step", std::to_string(manifest.counts.applied)},
                               {"optimizer", manifest.optimizer()},
                               {"config", manifest.config}};
  for (const TensorRecord* tensor : tensors) {
    if (tensor->frozen || tensor->counts.updates == manifest.counts.applied) continue;
    metadata[label_of(tensor->key()) + "/step"] = std::to_string(tensor->counts.updates);
  }
  return metadata;
}

void export_array(const CheckpointReader& reader, const TensorRecord& tensor, std::size_t role,
                  SafetensorsWriter& writer, std::size_t entry, const OnProgress& on_progress) {
  if (tensor.stored_size() != tensor.size())
    fail<CheckpointError>("only part of {} was saved", quote(label_of(tensor.key())));
  std::vector<float> values;
  for (const Range range : chunks_of({0, tensor.size()})) {
    values.resize(range.size());
    read_floats(reader, tensor, role, {{}, range}, values.data());
    writer.append(entry, values.data(), values.size() * sizeof(float));
    on_progress(code_bytes(DType::f32, range.size()));
  }
}

}  // namespace

ExportResult export_checkpoint(const CheckpointReader& input, const std::string& output,
                               const ExportOptions& options) {
  const IeeeMode ieee;
  std::vector<const TensorRecord*> tensors = select_tensors(input.manifest(), options.filter);
  // These stand for bytes that do not travel, such as libtorch's buffers. A later load then misses them.
  const std::size_t left_out = std::erase_if(
      tensors, [](const TensorRecord* tensor) { return tensor->frozen && tensor->size() == 0; });
  std::vector<std::pair<const TensorRecord*, std::size_t>> arrays;  // the tensor and role of each entry
  std::vector<SafetensorsEntry> entries;
  for (const TensorRecord* tensor : tensors) {
    const std::vector<std::string> roles = input.manifest().roles(*tensor);
    for (std::size_t role = 0; role < (options.weights_only ? 1 : roles.size()); ++role) {
      arrays.emplace_back(tensor, role);
      entries.push_back(
          {label_of(tensor->key()) + (role == 0 ? "" : "/" + roles[role]), "F32", tensor->shape});
    }
  }
  AtomicFile file(make_posix_file_system(), output);
  verify_tensors(input, tensors, options.start_stage, options.weights_only ? 1 : kMaxArrays);
  SafetensorsWriter writer(file.file(), std::move(entries), metadata_of(input.manifest(), tensors));
  const OnProgress on_progress = options.start_stage("exporting", writer.file_bytes());
  for (std::size_t entry = 0; entry < arrays.size(); ++entry)
    export_array(input, *arrays[entry].first, arrays[entry].second, writer, entry, on_progress);
  writer.finish();
  file.commit();
  return {tensors.size(), left_out, writer.file_bytes(),
          !options.weights_only && std::ranges::any_of(tensors, &TensorRecord::feedback_lr)};
}

}  // namespace fp8opt::detail
