#include "checkpoint/io/browse.h"

#include <fnmatch.h>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/io/directory.h"
#include "checkpoint/io/run_directory.h"

namespace fp8opt::detail {

OnProgress ignore_progress(std::string_view /*name*/, std::int64_t /*total*/) {
  return [](std::int64_t /*amount*/) {};
}

std::unique_ptr<CheckpointReader> open_checkpoint(const std::string& path) {
  const auto files = make_posix_file_system();
  const std::vector<std::string> candidates = require_checkpoints_at(*files, path);
  for (std::size_t index = 0; index + 1 < candidates.size(); ++index) {
    try {
      return std::make_unique<CheckpointReader>(files, candidates[index]);
    } catch (const CheckpointError& error) {
      if (is_newer_checkpoint(*files, candidates[index])) throw;
      log_warning(fmt::format("passing over a checkpoint: {}", error.what()));
    }
  }
  return std::make_unique<CheckpointReader>(files, candidates.back());
}

bool matches_filter(const TensorRecord& tensor, const std::string& filter) {
  const std::string label = label_of(tensor.key());
  if (filter.find_first_of("*?") == std::string::npos) return label.find(filter) != std::string::npos;
  std::string pattern;
  for (const char c : filter) pattern += c == '[' || c == '\\' ? std::string{'\\', c} : std::string{c};
  return fnmatch(pattern.c_str(), label.c_str(), 0) == 0;
}

std::vector<const TensorRecord*> select_tensors(const Manifest& manifest, const std::string& filter) {
  std::vector<const TensorRecord*> selected;
  for (const TensorRecord& tensor : manifest.tensors) {
    if (matches_filter(tensor, filter)) selected.push_back(&tensor);
  }
  if (selected.empty() && !filter.empty()) fail("no tensor's name matches {}", quote(filter));
  return selected;
}

std::int64_t total_elements(const Manifest& manifest, const std::vector<const TensorRecord*>& tensors) {
  std::int64_t total = 0;
  for (const TensorRecord* tensor : tensors)
    total += tensor->stored_size() * std::ssize(manifest.roles(*tensor));
  return total;
}

void verify_all(const CheckpointReader& reader, const StartStage& start_stage) {
  reader.verify_all(0, start_stage("checksums", reader.manifest().data_bytes()));
}

void verify_tensors(const CheckpointReader& reader, const std::vector<const TensorRecord*>& tensors,
                    const StartStage& start_stage, std::size_t roles) {
  Selection selection;
  for (const TensorRecord* tensor : tensors) selection.add(*tensor, roles);
  const OnProgress on_progress = start_stage("checksums", selection.bytes());
  reader.verify(std::move(selection), 0, on_progress);
}

}  // namespace fp8opt::detail
