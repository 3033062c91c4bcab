// Replacing a checkpoint so that a crash at any moment leaves the whole old one or the whole new one.
//
// Every file is written front to back, synced and closed. A save goes in this order:
// 1. Rank 0 creates the directory, syncs its parent, takes the lock and removes what interrupted saves left.
// 2. With several ranks, it creates SaveFile::begun under the next generation, which all have to see.
// 3. Each rank writes its data file. In a background save, the others then add a file with kDoneSuffix.
// 4. Once all have, rank 0 writes the index and SaveFile::manifest, and syncs the directory.
// 5. It commits by renaming that to manifest.json, and syncs the directory. Where nothing can be renamed, it
//    creates SaveFile::committed instead, and then removes any manifest.json.
// 6. It removes the files of every other generation, and the empty ones of steps 2 and 3.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/file_system.h"
#include "checkpoint/format/manifest.h"

namespace fp8opt::detail {

// Where a save goes: to `path` itself, or, if keep_last is above 0, to a step's directory inside it.
struct Destination {
  std::string path;
  int keep_last = 0;
  std::int64_t step = 0;
  bool optimizer_state = true;
  bool finite = true;

  // The step that the run last loaded, or last saved here; by default the one before.
  // Later ones are of another branch.
  std::optional<std::int64_t> follows{};
  // Whether this writer's last save went here and succeeded, so that there is nothing to clear up first.
  bool is_tidy = false;

  std::string directory() const;
};

// Throws ArgumentError for what is not a path.
std::string resolved_path(FileSystem& files, const std::string& path);

// One process holds it from before the first data file is written. Without commit(), it removes them again.
class Transaction {
 public:
  // Creates and locks the directory, and frees what interrupted saves have left. Throws IoError if it has a
  // writer already, or holds something else.
  Transaction(std::shared_ptr<FileSystem> files, Destination destination);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  // Names the new data files.
  std::int64_t generation() const { return generation_; }

  // The data files have been finished. It fills in Manifest::index.
  void commit(Manifest& manifest);

 private:
  std::int64_t follows() const;
  void make_room();
  void check_data_files(const Manifest& manifest);
  IndexFile save_index(const Manifest& manifest);
  void publish(const std::string& text);
  void remove_other_files();

  std::shared_ptr<FileSystem> files_;
  Destination destination_;
  std::string directory_;
  std::unique_ptr<FileLock> run_lock_;
  std::unique_ptr<FileLock> lock_;
  std::int64_t generation_ = 1;
  bool maybe_committed_ = false;
};

}  // namespace fp8opt::detail
