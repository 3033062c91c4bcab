#include "checkpoint/io/commit.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/format/checksum.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/format/index.h"
#include "checkpoint/format/manifest_json.h"
#include "checkpoint/io/directory.h"
#include "checkpoint/io/run_directory.h"

namespace fp8opt::detail {
namespace {

class MeasuredOutput final : public OutputFile {
 public:
  explicit MeasuredOutput(std::unique_ptr<OutputFile> file) : file_(std::move(file)) {}

  std::size_t write_some(const void* data, std::size_t size) override {
    size = file_->write_some(data, size);
    checksum.add(data, size);
    bytes += static_cast<std::int64_t>(size);
    return size;
  }
  void finish() override { file_->finish(); }

  Checksum checksum;
  std::int64_t bytes = 0;

 private:
  std::unique_ptr<OutputFile> file_;
};

bool has_data_files(FileSystem& files, const std::string& directory) {
  return std::ranges::any_of(files.list(directory),
                             [](const std::string& name) { return generation_of(name).has_value(); });
}

void check_destination(FileSystem& files, const Destination& destination) {
  const std::string& path = destination.path;
  const std::string directory = destination.directory();
  if (destination.keep_last < 0) fail("keep_last is {}; it cannot be negative", destination.keep_last);
  if (destination.keep_last > 0 && is_checkpoint(files, path)) {
    fail<IoError>(
        "{} holds a manifest.json, so it cannot be a run directory of numbered checkpoints; save to it "
        "without keep_last, or choose another path",
        quote(path));
  }
  if (destination.keep_last == 0 && !is_checkpoint(files, path) && !checkpoints_at(files, path).empty()) {
    fail<IoError>("{} is a run directory; set keep_last to save into it", quote(path));
  }
  if (is_newer_checkpoint(files, directory)) {
    fail<IoError>("{} holds a checkpoint of a newer fp8opt; save elsewhere", quote(directory));
  }
  if (destination.keep_last > 0 && !destination.optimizer_state) {
    const std::optional<Manifest> present = peek_at_manifest(files, directory);
    if (present && present->finite && present->optimizer_state) {
      fail<IoError>(
          "{} holds this step with its optimizer state, which a save of the weights alone would lose; save "
          "the weights to another path",
          quote(directory));
    }
  }
  // Beside our data it is more likely a damaged one of ours, which must not stop every restart of the run.
  if (has_foreign_manifest(files, directory) && !has_data_files(files, directory)) {
    fail<IoError>("{} holds a manifest.json that fp8opt did not write; move it, or save elsewhere",
                  quote(directory));
  }
}

}  // namespace

std::string Destination::directory() const {
  return keep_last > 0 ? join_path(path, step_directory_name(step)) : path;
}

std::string resolved_path(FileSystem& files, const std::string& path) {
  if (path.empty() || path.find('\0') != std::string::npos) fail("{} is not a path", quote(path));
  return files.resolve(path);
}

Transaction::Transaction(std::shared_ptr<FileSystem> files, Destination destination)
    : files_(std::move(files)), destination_(std::move(destination)) {
  destination_.path = resolved_path(*files_, destination_.path);
  directory_ = destination_.directory();
  check_destination(*files_, destination_);
  if (destination_.keep_last > 0) {
    run_lock_ = lock_directory(*files_, destination_.path);
    if (!destination_.is_tidy) tidy([&] { make_room(); });
  }
  lock_ = lock_directory(*files_, directory_);
  generation_ = remove_leftovers(*files_, directory_);
}

Transaction::~Transaction() {
  if (maybe_committed_) return;
  tidy([&] {
    remove_generations(*files_, directory_, [&](std::int64_t other) { return other == generation_; });
  });
}

std::int64_t Transaction::follows() const {
  return std::min(destination_.follows.value_or(destination_.step - 1), destination_.step);
}

// A save that was killed after its commit has left one checkpoint too many, and so has one that the
// restart passed over.
void Transaction::make_room() {
  RunDirectory run(*files_, destination_.path);
  run.sweep(destination_.step);
  if (destination_.finite) run.prune(destination_.keep_last, follows(), destination_.step);
}

void Transaction::commit(Manifest& manifest) {
  validate_manifest(manifest, "the new manifest");
  check_data_files(manifest);
  manifest.index = save_index(manifest);
  publish(manifest_text(manifest));
  tidy([&] { remove_other_files(); });
  if (destination_.keep_last == 0) return;
  RunDirectory run(*files_, destination_.path);
  run.branch_to(destination_.step, follows());
  // A run that has diverged must not push out the checkpoints that it could go back to.
  if (manifest.finite) tidy([&] { run.prune(destination_.keep_last, destination_.step, destination_.step); });
}

void Transaction::check_data_files(const Manifest& manifest) {
  for (const DataFile& file : manifest.files) {
    const std::string path = join_path(directory_, file.name);
    if (!files_->has_appeared(path) || files_->open(path)->size() != file.bytes) {
      fail<IoError>("{} is missing or incomplete here; all ranks must save to one shared directory",
                    quote(path));
    }
  }
}

IndexFile Transaction::save_index(const Manifest& manifest) {
  std::string name = save_file_name(generation_, SaveFile::index);
  MeasuredOutput file(files_->create(join_path(directory_, name)));
  write_index(manifest, file);
  return {std::move(name), file.bytes, file.checksum.take()};
}

void Transaction::publish(const std::string& text) {
  const std::string pending = join_path(directory_, save_file_name(generation_, SaveFile::manifest));
  const std::string published = join_path(directory_, kManifestName);
  files_->write_file(pending, text);
  if (has_foreign_manifest(*files_, directory_)) {
    const std::string copy = join_path(directory_, fmt::format("unreadable-manifest-{}", generation_));
    const std::unique_ptr<InputFile> file = files_->open(*manifest_path(*files_, directory_));
    files_->remove(copy);
    files_->write_file(copy, file->read_string(0, file->size()));
  }
  files_->sync_directory(directory_);  // the data's names must not trail the manifest's

  maybe_committed_ = true;
  bool renamed = true;
  try {
    renamed = files_->rename(pending, published);
  } catch (const IoError&) {
    // NFS reports a failure if it has sent the request twice.
    if (!files_->exists(published) || read_manifest_text(*files_, directory_) != text) throw;
  }
  if (!renamed) {
    files_->write_file(join_path(directory_, save_file_name(generation_, SaveFile::committed)));
    if (files_->exists(published)) {
      files_->sync_directory(directory_);
      files_->remove(published);
    }
  }
  files_->sync_directory(directory_);
}

void Transaction::remove_other_files() {
  remove_generations(*files_, directory_, [&](std::int64_t other) { return other != generation_; });
  const std::string begun = save_file_name(generation_, SaveFile::begun);
  for (const std::string& name : files_->list(directory_)) {
    const bool is_signal = name == begun || (name.ends_with(kDoneSuffix) && generation_of(name));
    if (is_signal) files_->remove(join_path(directory_, name));
  }
}

}  // namespace fp8opt::detail
