#include "tools/cli/checkpoints/input.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/io/directory.h"
#include "checkpoint/io/run_directory.h"
#include "fp8opt/checkpoint.h"
#include "tools/cli/progress.h"

namespace fp8opt::cli {

using detail::fail;
using detail::quote;

Option path_option(std::string& path, const std::string& name) {
  return {name, &path, "A checkpoint, or a run directory for its newest", true};
}

Option filter_option(std::string& filter) {
  return {"-f,--filter", &filter, "Only tensors whose name contains this, or matches it with * and ?"};
}

std::unique_ptr<CheckpointReader> open_checkpoint(const std::string& path) {
  const auto files = detail::make_posix_file_system();
  const std::vector<std::string> candidates = detail::require_checkpoints_at(*files, path);
  for (std::size_t index = 0; index + 1 < candidates.size(); ++index) {
    try {
      return std::make_unique<CheckpointReader>(files, candidates[index]);
    } catch (const CheckpointError& error) {
      if (detail::is_newer_checkpoint(*files, candidates[index])) throw;
      detail::log_warning(fmt::format("passing over a checkpoint: {}", error.what()));
    }
  }
  return std::make_unique<CheckpointReader>(files, candidates.back());
}

void name_input(const CheckpointReader& reader, Report& report) {
  report.field("checkpoint", reader.path());
  report.field("step", reader.manifest().step());
}

ExitCode flag_nonfinite(const CheckpointReader& reader, Report& report) {
  if (reader.manifest().finite) return ExitCode::fine;
  report.notice(
      "the checkpoint holds values that are not finite; `fp8opt verify` names a run's newest good one");
  return ExitCode::problem;
}

void require_no_checkpoint_at(const std::string& path) {
  if (has_checkpoint(path)) fail<IoError>("{} holds a checkpoint already; choose a new path", quote(path));
}

Config saved_config(const Manifest& manifest) { return ResolvedConfig::from_json(manifest.config).config; }

bool matches(const TensorRecord& tensor, const std::string& filter) {
  const std::string label = detail::label_of(tensor.key());
  if (filter.find_first_of("*?") == std::string::npos) return label.find(filter) != std::string::npos;
  std::string pattern;
  for (const char c : filter) pattern += c == '[' || c == '\\' ? std::string{'\\', c} : std::string{c};
  return fnmatch(pattern.c_str(), label.c_str(), 0) == 0;
}

std::vector<const TensorRecord*> select_tensors(const Manifest& manifest, const std::string& filter) {
  std::vector<const TensorRecord*> selected;
  for (const TensorRecord& tensor : manifest.tensors) {
    if (matches(tensor, filter)) selected.push_back(&tensor);
  }
  if (selected.empty() && !filter.empty()) fail("no tensor's name matches {}", quote(filter));
  return selected;
}

ArrayChoice choose_array(const Manifest& manifest, const std::string& label, const std::string& role) {
  const auto tensor = std::ranges::find_if(manifest.tensors, [&](const TensorRecord& candidate) {
    return detail::label_of(candidate.key()) == label || std::ranges::count(candidate.aliases, label) != 0;
  });
  if (tensor == manifest.tensors.end())
    fail("there is no tensor {}; `fp8opt inspect` lists them", quote(label));
  const std::vector<std::string> roles = manifest.roles(*tensor);
  const auto found = std::ranges::find(roles, role);
  if (found == roles.end()) fail("{} has no {}, only {}", quote(label), quote(role), fmt::join(roles, ", "));
  return {&*tensor, static_cast<std::size_t>(found - roles.begin())};
}

std::int64_t total_elements(const Manifest& manifest, const std::vector<const TensorRecord*>& tensors) {
  std::int64_t total = 0;
  for (const TensorRecord* tensor : tensors)
    total += tensor->stored_size() * std::ssize(manifest.roles(*tensor));
  return total;
}

void verify_all(const CheckpointReader& reader) {
  Progress progress("checksums", reader.manifest().data_bytes());
  reader.verify_all(0, [&](std::int64_t bytes) { progress.advance(bytes); });
}

void verify_tensors(const CheckpointReader& reader, const std::vector<const TensorRecord*>& tensors,
                    std::size_t roles) {
  detail::Selection selection;
  for (const TensorRecord* tensor : tensors) selection.add(*tensor, roles);
  Progress progress("checksums", selection.bytes());
  reader.verify(std::move(selection), 0, [&](std::int64_t bytes) { progress.advance(bytes); });
}

}  // namespace fp8opt::cli
