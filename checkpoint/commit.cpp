#include "checkpoint/commit.h"

#include <algorithm>
#include <functional>

#include "checkpoint/directory.h"
#include "checkpoint/file_names.h"
#include "tensor/log.h"
#include "tensor/text.h"

namespace fp8opt::detail {
namespace {

std::string parent_of(std::string path) {
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
  const std::size_t slash = path.rfind('/');
  if (slash == std::string::npos) return ".";
  return slash == 0 ? "/" : path.substr(0, slash);
}

// For work whose failure wastes space and loses nothing.
void tidy(const std::function<void()>& work) noexcept {
  try {
    work();
  } catch (const std::exception& error) {
    log_warning(fmt::format("files were left behind: {}", error.what()));
  }
}

void make_durable_directory(FileSystem& files, const std::string& path) {
  if (files.is_directory(path)) return;
  if (files.exists(path)) fail<IoError>("{} is a file, and a checkpoint is a directory", quote(path));
  const std::string parent = parent_of(path);
  if (parent != path) make_durable_directory(files, parent);
  files.make_directory(path);
  try {
    files.sync_directory(parent);
  } catch (const IoError&) {
    tidy([&] { files.remove(path); });  // or the next save would trust it
    throw;
  }
}

std::unique_ptr<FileLock> lock_directory(FileSystem& files, const std::string& path) {
  make_durable_directory(files, path);
  std::unique_ptr<FileLock> lock = files.lock(join_path(path, kLockName));
  if (lock == nullptr) fail<IoError>("another writer is saving to {}", quote(path));
  return lock;
}

void remove_generations(FileSystem& files, const std::string& directory,
                        const std::function<bool(std::int64_t)>& doomed) {
  for (const std::string& name : files.list(directory)) {
    const std::optional<std::int64_t> generation = generation_of(name);
    if (generation && doomed(*generation)) files.remove(join_path(directory, name));
  }
}

// An empty manifest is what a failed copy leaves, and holds nothing to lose.
bool has_foreign_manifest(FileSystem& files, const std::string& directory) {
  const std::string start = manifest_start(files, directory);
  return !start.empty() && !looks_like_manifest(start);
}

bool has_data_files(FileSystem& files, const std::string& directory) {
  return std::ranges::any_of(files.list(directory),
                             [](const std::string& name) { return generation_of(name).has_value(); });
}

std::optional<Manifest> finite_manifest(FileSystem& files, const std::string& directory) {
  try {
    Manifest manifest = read_manifest(files, directory);
    if (manifest.finite) return manifest;
    return std::nullopt;
  } catch (const CheckpointError&) {
    return std::nullopt;
  }
}

// The manifest goes first, so that an interrupted removal does not pass for a damaged checkpoint.
void remove_checkpoint(FileSystem& files, const std::string& directory) {
  if (files.kind(directory) != PathKind::directory || has_foreign_manifest(files, directory)) return;
  if (is_newer_checkpoint(files, directory)) return;
  const std::unique_ptr<FileLock> lock = lock_directory(files, directory);
  files.remove(join_path(directory, kManifestName));
  remove_generations(files, directory, [](std::int64_t) { return true; });
  files.remove(join_path(directory, kLockName));
  if (files.list(directory).empty()) files.remove(directory);
}

void check_destination(FileSystem& files, const Destination& destination) {
  const std::string& path = destination.path;
  if (path.empty() || path.find('\0') != std::string::npos) fail("{} is not a path", quote(path));
  if (destination.keep_last < 0) fail("keep_last is {}; it cannot be negative", destination.keep_last);
  if (destination.keep_last > 0 && is_checkpoint(files, path)) {
    fail<IoError>("{} holds a manifest.json, so it cannot be a run directory", quote(path));
  }
  if (destination.keep_last == 0 && !is_checkpoint(files, path) && !checkpoints_at(files, path).empty()) {
    fail<IoError>("{} is a run directory; set keep_last to save into it", quote(path));
  }
  if (is_newer_checkpoint(files, destination.directory())) {
    fail<IoError>("{} holds a checkpoint of a newer fp8opt; save elsewhere", quote(destination.directory()));
  }
  if (destination.keep_last > 0 && !destination.optimizer_state &&
      is_checkpoint(files, destination.directory())) {
    const std::optional<Manifest> present = finite_manifest(files, destination.directory());
    if (present && present->optimizer_state) {
      fail<IoError>(
          "{} holds this step with its optimizer state, which a save of the weights alone would lose",
          quote(destination.directory()));
    }
  }
  // Beside our data it is more likely a damaged one of ours, which must not stop every restart of the run.
  if (has_foreign_manifest(files, destination.directory()) &&
      !has_data_files(files, destination.directory())) {
    fail<IoError>("{} holds a manifest.json that fp8opt did not write; move it, or save elsewhere",
                  quote(destination.directory()));
  }
}

}  // namespace

std::string Destination::directory() const {
  return keep_last > 0 ? join_path(path, step_directory_name(step)) : path;
}

Transaction::Transaction(std::shared_ptr<FileSystem> files, Destination destination)
    : files_(std::move(files)), destination_(std::move(destination)), directory_(destination_.directory()) {
  check_destination(*files_, destination_);
  if (destination_.keep_last > 0) run_lock_ = lock_directory(*files_, destination_.path);
  lock_ = lock_directory(*files_, directory_);
  remove_leftovers();
}

Transaction::~Transaction() {
  if (maybe_committed_) return;
  tidy([&] {
    remove_generations(*files_, directory_, [&](std::int64_t other) { return other == generation_; });
  });
}

// Frees what interrupted saves left, or a run that crashes on a full disk could never save again.
void Transaction::remove_leftovers() {
  std::vector<std::int64_t> found;
  for (const std::string& name : files_->list(directory_)) {
    if (const auto generation = generation_of(name)) found.push_back(*generation);
  }
  if (found.empty()) return;
  const auto [oldest, newest] = std::ranges::minmax(found);
  generation_ = newest + 1;
  const bool committed = is_checkpoint(*files_, directory_);
  if (committed && oldest == newest) return;

  std::vector<std::int64_t> in_use;
  try {
    for (const DataFile& file :
         committed ? read_manifest(*files_, directory_).files : std::vector<DataFile>{}) {
      in_use.push_back(*generation_of(file.name));
    }
  } catch (const CheckpointError&) {
    return;  // there is no telling which files a damaged or newer checkpoint needs
  }
  files_->sync_directory(directory_);  // the last rename may not be durable yet
  remove_generations(*files_, directory_,
                     [&](std::int64_t other) { return std::ranges::find(in_use, other) == in_use.end(); });
}

void Transaction::check_data_files(const Manifest& manifest) {
  for (const DataFile& file : manifest.files) {
    const std::string path = join_path(directory_, file.name);
    if (!files_->exists(path) || files_->open(path)->size() != file.bytes) {
      fail<IoError>("{} is missing or incomplete here; all ranks must save to one shared directory",
                    quote(path));
    }
  }
}

void Transaction::commit(const Manifest& manifest) {
  validate_manifest(manifest, "the new manifest");
  check_data_files(manifest);
  const std::string text = manifest_text(manifest);
  if (std::ssize(text) > kMaxManifestBytes) {
    fail<CheckpointError>("the manifest would take {} bytes, and the limit is {}", text.size(),
                          kMaxManifestBytes);
  }
  const std::string pending = join_path(directory_, pending_manifest_name(generation_));
  {
    const std::unique_ptr<OutputFile> file = files_->create(pending);
    file->write(0, text.data(), text.size());
    file->sync();
  }
  if (has_foreign_manifest(*files_, directory_)) {
    files_->rename(join_path(directory_, kManifestName),
                   join_path(directory_, fmt::format("unreadable-manifest-{}", generation_)));
  }
  files_->sync_directory(directory_);  // the data's names must not trail the manifest's
  maybe_committed_ = true;             // a rename that reports failure may still have happened
  files_->rename(pending, join_path(directory_, kManifestName));
  files_->sync_directory(directory_);

  tidy([&] {
    remove_generations(*files_, directory_, [&](std::int64_t other) { return other != generation_; });
  });
  // A run that has diverged must not push out the checkpoints that it could go back to.
  if (destination_.keep_last > 0 && manifest.finite) prune_run(manifest.optimizer_state);
}

// Later steps, from before a rollback, are left alone. Neither they nor unusable ones count, and the newest
// with optimizer state always stays.
void Transaction::prune_run(bool has_full_state) {
  tidy([&] {
    int kept = 1;
    for (const std::int64_t step : steps_in(*files_, destination_.path)) {
      const std::string directory = join_path(destination_.path, step_directory_name(step));
      const bool complete = is_checkpoint(*files_, directory);
      if (step > destination_.step && complete) {
        log_warning(fmt::format("{} is later than step {}, so a load of the run directory will prefer it",
                                quote(directory), destination_.step));
      }
      if (step >= destination_.step) continue;
      bool stays = complete && kept < destination_.keep_last;
      if (stays || (complete && !has_full_state)) {
        const std::optional<Manifest> manifest = finite_manifest(*files_, directory);
        const bool full = manifest && manifest->optimizer_state;
        stays = stays || full;
        has_full_state = has_full_state || full;
        kept += manifest ? 1 : 0;
      }
      if (!stays) tidy([&] { remove_checkpoint(*files_, directory); });
    }
  });
}

AtomicFile::AtomicFile(std::shared_ptr<FileSystem> files, std::string path, bool replace)
    : files_(std::move(files)), path_(std::move(path)), part_path_(path_ + std::string(kPartSuffix)) {
  if (!replace && files_->exists(path_)) fail<IoError>("{} exists already", quote(path_));
  if (files_->exists(part_path_)) {
    fail<IoError>("{} is being written, or was left by an interrupted command; remove it then",
                  quote(part_path_));
  }
  file_ = files_->create(part_path_);
}

AtomicFile::~AtomicFile() {
  if (file_ != nullptr) tidy([&] { files_->remove(part_path_); });
}

void AtomicFile::commit() {
  files_->rename(part_path_, path_);
  file_.reset();
  files_->sync_directory(parent_of(path_));
}

}  // namespace fp8opt::detail
