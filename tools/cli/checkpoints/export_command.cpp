#include <algorithm>

#include "base/text.h"
#include "checkpoint/io/atomic_file.h"
#include "tools/cli/checkpoints/input.h"
#include "tools/cli/progress.h"

namespace fp8opt::cli {
namespace {

using detail::label_of;

detail::SafetensorsMetadata metadata_of(const Manifest& manifest,
                                        const std::vector<const TensorRecord*>& tensors) {
  detail::SafetensorsMetadata metadata{{"format", "pt"},
                                       {"step", std::to_string(manifest.counts.applied)},
                                       {"optimizer", manifest.optimizer()},
                                       {"config", manifest.config}};
  for (const TensorRecord* tensor : tensors) {
    if (tensor->frozen || tensor->counts.updates == manifest.counts.applied) continue;
    metadata[label_of(tensor->key()) + "/step"] = std::to_string(tensor->counts.updates);
  }
  return metadata;
}

class ExportCommand final : public Command {
 public:
  Usage usage() override {
    return {
        "Write a checkpoint's weights and moments as plain fp32 safetensors",
        {path_option(in_, "IN"),
         {"OUT", &out_, "The new safetensors file", true},
         filter_option(filter_),
         {"--weights-only", &weights_only_, "Leave out the moments"}},
        "Each whole master is NAME and its moments NAME/m and NAME/v. The metadata's \"step\" counts the\n"
        "applied steps. docs/checkpoints.md shows how to load the file into PyTorch."};
  }

  ExitCode run(Report& report) override {
    const auto reader = open_checkpoint(in_);
    std::vector<const TensorRecord*> tensors = select_tensors(reader->manifest(), filter_);
    // These stand for bytes that do not travel, such as libtorch's buffers. A later load then misses them.
    const std::size_t left_out = std::erase_if(
        tensors, [](const TensorRecord* tensor) { return tensor->frozen && tensor->size() == 0; });
    std::vector<ArrayChoice> arrays;
    std::vector<detail::SafetensorsEntry> entries;
    for (const TensorRecord* tensor : tensors) {
      const std::vector<std::string> roles = reader->manifest().roles(*tensor);
      for (std::size_t role = 0; role < (weights_only_ ? 1 : roles.size()); ++role) {
        arrays.push_back({tensor, role});
        entries.push_back(
            {label_of(tensor->key()) + (role == 0 ? "" : "/" + roles[role]), "F32", tensor->shape});
      }
    }
    detail::AtomicFile output(detail::make_posix_file_system(), out_);
    verify_tensors(*reader, tensors, weights_only_ ? 1 : detail::kMaxArrays);
    detail::SafetensorsWriter writer(output.file(), std::move(entries),
                                     metadata_of(reader->manifest(), tensors));
    Progress progress("exporting", writer.file_bytes());
    for (std::size_t entry = 0; entry < arrays.size(); ++entry)
      write(*reader, arrays[entry], writer, entry, progress);
    writer.finish();
    output.commit();

    name_input(*reader, report);
    report.field("output", out_);
    report.field("tensor_count", tensors.size());
    report.field("output_bytes", bytes_cell(writer.file_bytes()));
    if (left_out != 0)
      report.notice(fmt::format("{} buffers or empty frozen tensors are left out", left_out));
    if (!weights_only_ && std::ranges::any_of(tensors, &TensorRecord::feedback_lr)) {
      report.notice(
          "m holds the minimal state's rounding errors: go on at no higher rate, or use --weights-only");
    }
    return flag_nonfinite(*reader, report);
  }

 private:
  static void write(const CheckpointReader& reader, const ArrayChoice& array,
                    detail::SafetensorsWriter& writer, std::size_t entry, Progress& progress) {
    if (array.tensor->stored_size() != array.tensor->size()) {
      detail::fail<CheckpointError>("only part of {} was saved",
                                    detail::quote(label_of(array.tensor->key())));
    }
    std::vector<float> values;
    for (const detail::Range range : detail::chunks_of({0, array.tensor->size()})) {
      values.resize(range.size());
      reader.read_floats(*array.tensor, array.role, {{}, range}, values.data());
      writer.append(entry, values.data(), values.size() * sizeof(float));
      progress.advance(detail::code_bytes(DType::f32, range.size()));
    }
  }

  std::string in_;
  std::string out_;
  std::string filter_;
  bool weights_only_ = false;
};

}  // namespace

std::unique_ptr<Command> make_export_command() { return std::make_unique<ExportCommand>(); }

}  // namespace fp8opt::cli
