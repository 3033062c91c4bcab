#pragma once

#include <memory>
#include <string>

#include "checkpoint/file_system.h"

namespace fp8opt::detail {

// A file that takes its name only when it is whole and durable.
class AtomicFile {
 public:
  // Throws IoError if the path exists and `replace` is false, or if the file system cannot rename.
  AtomicFile(std::shared_ptr<FileSystem> files, const std::string& path, bool replace = false);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  OutputFile& file() { return *file_; }
  // The file has been finished.
  void commit();

 private:
  void try_a_rename();
  void rename(const std::string& from, const std::string& to);

  std::shared_ptr<FileSystem> files_;
  std::string path_;
  std::string part_path_;
  std::unique_ptr<OutputFile> file_;
};

}  // namespace fp8opt::detail
