// The checkpoint in one directory.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/file_system.h"
#include "checkpoint/format/manifest.h"

namespace fp8opt::detail {

// Of manifest.json or, without one, of the latest manifest that was committed without a rename.
std::optional<std::string> manifest_path(FileSystem& files, const std::string& directory);

// Whether it has a manifest, sound or not.
bool is_checkpoint(FileSystem& files, const std::string& directory);

// Throws ReplacedError if there is none.
std::string read_manifest_text(FileSystem& files, const std::string& directory);
// Without the index, and not validated. Nothing if it is absent or damaged.
std::optional<Manifest> peek_at_manifest(FileSystem& files, const std::string& directory);

// Whether a later version wrote it. That is no damage, so it is neither passed over nor replaced.
bool is_newer_checkpoint(FileSystem& files, const std::string& directory);
// An empty manifest is what a failed copy leaves, and is not foreign.
bool has_foreign_manifest(FileSystem& files, const std::string& directory);

// Whether it holds the files of more than one save.
bool has_leftovers(FileSystem& files, const std::string& directory);

// Creates the directory if need be. Throws IoError if it has a writer already.
std::unique_ptr<FileLock> lock_directory(FileSystem& files, const std::string& path);

// The rest are for the holder of its lock.

void remove_generations(FileSystem& files, const std::string& directory,
                        const std::function<bool(std::int64_t)>& doomed);
// Frees what interrupted saves left, or a run that crashes on a full disk could never save again. Returns the
// next save's generation.
std::int64_t remove_leftovers(FileSystem& files, const std::string& directory);

void warn_of_leftovers(const std::exception& cause) noexcept;

// For work whose failure wastes space and loses nothing.
template <class Work>
void tidy(const Work& work) noexcept {
  try {
    work();
  } catch (const std::exception& error) {
    warn_of_leftovers(error);
  }
}

}  // namespace fp8opt::detail
