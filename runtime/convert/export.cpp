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
    if (tensor->frozen) continue;
    const std::string label = label_of(tensor->key());
    const GroupRecord& group = manifest.groups[tensor->group];
    if (tensor->counts.updates != manifest.counts.applied)
      metadata[label + "/step"] = std::to_string(tensor->counts.updates);
    if (!group.name.empty()) metadata[label + "/group"] = group.name;
    if (group.optimizer != manifest.optimizer()) metadata[label + "/optimizer"] = group.optimizer;
  }
  return metadata;
}

// The array that is written under the tensor's own name.
std::size_t role_of_weight(const CheckpointReader& reader, const TensorRecord& tensor, bool averaged) {
  if (!averaged || tensor.frozen) return 0;
  const GroupRecord& group = reader.manifest().groups[tensor.group];
  if (!group.averaged) {
    fail(
        "{} has no average of the weights, which a checkpoint holds only if its run set "
        "fp8opt.weight_average and saved the optimizer state",
        quote(reader.path()));
  }
  return group.slots.size();
}

void export_array(const CheckpointReader& reader, const TensorRecord& tensor, std::size_t role,
                  SafetensorsWriter& writer, std::size_t entry, const OnProgress& on_progress) {
  if (tensor.stored_size() != tensor.size())
    fail<CheckpointError>("only part of {} was saved, so it cannot be exported as a whole tensor",
                          quote(label_of(tensor.key())));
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
  const bool has_slots = !options.weights_only && !options.averaged;
  for (const TensorRecord* tensor : tensors) {
    const std::vector<std::string> roles = input.manifest().roles(*tensor);
    for (std::size_t role = 0; role < (has_slots ? roles.size() : 1); ++role) {
      arrays.emplace_back(tensor, role == 0 ? role_of_weight(input, *tensor, options.averaged) : role);
      entries.push_back(
          {label_of(tensor->key()) + (role == 0 ? "" : "/" + roles[role]), "F32", tensor->shape});
    }
  }
  AtomicFile file(make_posix_file_system(), output);
  verify_tensors(input, tensors, options.start_stage, has_slots || options.averaged ? kMaxArrays : 1);
  SafetensorsWriter writer(file.file(), std::move(entries), metadata_of(input.manifest(), tensors));
  const OnProgress on_progress = options.start_stage("exporting", writer.file_bytes());
  for (std::size_t entry = 0; entry < arrays.size(); ++entry)
    export_array(input, *arrays[entry].first, arrays[entry].second, writer, entry, on_progress);
  writer.finish();
  file.commit();
  return {tensors.size(), left_out, writer.file_bytes(),
          has_slots && std::ranges::any_of(tensors, &TensorRecord::feedback_lr)};
}

}  // namespace fp8opt::detail
