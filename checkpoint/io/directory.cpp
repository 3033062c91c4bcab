#include "checkpoint/io/directory.h"

#include <algorithm>
#include <set>

#include "base/errors.h"
#include "base/log.h"
#include "base/text.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/format/manifest_json.h"

namespace fp8opt::detail {
namespace {

bool is_commit_mark(const std::string& name) {
  const std::optional<std::int64_t> generation = generation_of(name);
  return generation && name == save_file_name(*generation, SaveFile::committed);
}

std::set<std::int64_t> generations_in(FileSystem& files, const std::string& directory) {
  std::set<std::int64_t> found;
  for (const std::string& name : files.list(directory)) {
    if (const auto generation = generation_of(name)) found.insert(*generation);
  }
  return found;
}

// Null if there is none. A writer may remove the one that was found before it is opened.
std::unique_ptr<InputFile> open_manifest(FileSystem& files, const std::string& directory) {
  for (std::optional<std::string> path = manifest_path(files, directory); path;) {
    try {
      return files.open(*path);
    } catch (const IoError&) {
      std::optional<std::string> now = manifest_path(files, directory);
      if (now == path) throw;
      path = std::move(now);
    }
  }
  return nullptr;
}

// Enough to tell what wrote it.
std::string manifest_start(const InputFile* file) {
  constexpr std::int64_t kEnough = 256;
  return file == nullptr ? "" : file->read_string(0, std::min(file->size(), kEnough));
}

void make_durable_directory(FileSystem& files, const std::string& path) {
  if (files.is_directory(path)) return;
  if (files.exists(path)) fail<IoError>("{} is a file, and a checkpoint is a directory", quote(path));
  const std::string parent = parent_of(path);
  if (parent != path) make_durable_directory(files, parent);
  files.make_directory(path);
  try {
    files.sync_directory(parent);
  } catch (...) {
    tidy([&] { files.remove(path); });  // or the next save would trust it
    throw;
  }
}

}  // namespace

std::optional<std::string> manifest_path(FileSystem& files, const std::string& directory) {
  if (directory.empty()) return std::nullopt;
  if (std::string path = join_path(directory, kManifestName); files.exists(path)) return path;
  std::optional<std::int64_t> latest;
  for (const std::string& name : files.list(directory)) {
    if (name == kManifestName) return join_path(directory, name);  // which has only just come into view
    if (is_commit_mark(name)) latest = std::max(latest, generation_of(name));
  }
  if (!latest) return std::nullopt;
  return join_path(directory, save_file_name(*latest, SaveFile::manifest));
}

bool is_checkpoint(FileSystem& files, const std::string& directory) {
  return manifest_path(files, directory).has_value();
}

std::string read_manifest_text(FileSystem& files, const std::string& directory) {
  const std::unique_ptr<InputFile> file = open_manifest(files, directory);
  if (file == nullptr) {
    fail<ReplacedError>("{} has no manifest: it has just been removed, or is not shared with this machine",
                        quote(directory));
  }
  if (file->size() > kMaxManifestBytes) {
    fail<CheckpointError>("the manifest of {} has {} bytes, and the limit is {}", quote(directory),
                          file->size(), kMaxManifestBytes);
  }
  return file->read_string(0, file->size());
}

std::optional<Manifest> peek_at_manifest(FileSystem& files, const std::string& directory) {
  try {
    if (!is_checkpoint(files, directory)) return std::nullopt;
    return parse_manifest(read_manifest_text(files, directory), "it");
  } catch (const CheckpointError&) {
    return std::nullopt;
  }
}

bool is_newer_checkpoint(FileSystem& files, const std::string& directory) {
  const std::unique_ptr<InputFile> file = open_manifest(files, directory);
  if (!claims_newer_version(manifest_start(file.get()))) return false;
  return file->size() > kMaxManifestBytes || is_sealed(file->read_string(0, file->size()));
}

bool has_foreign_manifest(FileSystem& files, const std::string& directory) {
  const std::string start = manifest_start(open_manifest(files, directory).get());
  return !start.empty() && !looks_like_manifest(start);
}

bool has_leftovers(FileSystem& files, const std::string& directory) {
  return generations_in(files, directory).size() > 1;
}

std::unique_ptr<FileLock> lock_directory(FileSystem& files, const std::string& path) {
  make_durable_directory(files, path);
  std::unique_ptr<FileLock> lock = files.lock(join_path(path, kLockName));
  if (lock == nullptr)
    fail<IoError>("another writer is saving to {}; wait for it to finish, or save elsewhere", quote(path));
  return lock;
}

// Commit marks go first, and the latest of them last, so that none is ever in force without its files.
void remove_generations(FileSystem& files, const std::string& directory,
                        const std::function<bool(std::int64_t)>& doomed) {
  std::set<std::tuple<bool, std::int64_t, std::string>> names;
  for (const std::string& name : files.list(directory)) {
    const std::optional<std::int64_t> generation = generation_of(name);
    if (generation && doomed(*generation)) names.emplace(!is_commit_mark(name), *generation, name);
  }
  for (const auto& name : names) files.remove(join_path(directory, std::get<std::string>(name)));
}

std::int64_t remove_leftovers(FileSystem& files, const std::string& directory) {
  const std::set<std::int64_t> found = generations_in(files, directory);
  if (found.empty()) return 1;
  const std::int64_t next = *found.rbegin() + 1;

  std::optional<std::int64_t> in_use;
  if (is_checkpoint(files, directory)) {
    if (found.size() == 1) return next;
    if (const std::optional<Manifest> manifest = peek_at_manifest(files, directory)) {
      in_use = generation_of(manifest->files.empty() ? manifest->index.name : manifest->files[0].name);
    }
    if (!in_use) return next;  // there is no telling which files a damaged or newer checkpoint needs
  }
  files.sync_directory(directory);  // the last rename may not be durable yet
  remove_generations(files, directory, [&](std::int64_t generation) { return generation != in_use; });
  return next;
}

void warn_of_leftovers(const std::exception& cause) noexcept {
  unless_out_of_memory([&] {
    log_warning(fmt::format(
        "old or unfinished checkpoint files were left behind, which only wastes space: {}", cause.what()));
  });
}

}  // namespace fp8opt::detail
