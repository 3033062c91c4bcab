// Replacing a checkpoint so that a crash at any moment leaves the whole old one or the whole new one.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "checkpoint/file_system.h"
#include "checkpoint/manifest.h"

namespace fp8opt::detail {

// Where a save goes: to `path` itself, or, if keep_last is above 0, to a step's directory inside it.
struct Destination {
  std::string path;
  int keep_last = 0;
  std::int64_t step = 0;
  bool optimizer_state = true;

  std::string directory() const;
};

// One process holds it from before the first data file is written. Without commit(), it removes them again.
class Transaction {
 public:
  // Creates and locks the directory. Throws IoError if it has a writer already, or holds something else.
  Transaction(std::shared_ptr<FileSystem> files, Destination destination);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  // Names the new data files.
  std::int64_t generation() const { return generation_; }

  // The data files have been written and synced.
  void commit(const Manifest& manifest);

 private:
  void check_data_files(const Manifest& manifest);
  void remove_leftovers();
  void prune_run(bool has_full_state);

  std::shared_ptr<FileSystem> files_;
  Destination destination_;
  std::string directory_;
  std::unique_ptr<FileLock> run_lock_;
  std::unique_ptr<FileLock> lock_;
  std::int64_t generation_ = 1;
  bool maybe_committed_ = false;
};

// A file that takes its name only when it is whole and durable.
class AtomicFile {
 public:
  // Throws IoError if the path exists and `replace` is false.
  AtomicFile(std::shared_ptr<FileSystem> files, std::string path, bool replace = false);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  OutputFile& file() { return *file_; }
  // The file has been synced.
  void commit();

 private:
  std::shared_ptr<FileSystem> files_;
  std::string path_;
  std::string part_path_;
  std::unique_ptr<OutputFile> file_;
};

}  // namespace fp8opt::detail
