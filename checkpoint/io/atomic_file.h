#pragma once

#include <memory>
#include <string>

#include "checkpoint/file_system.h"

namespace fp8opt::detail {

// For any output that is written under a temporary name. Each throws an IoError that says what to do.
void require_no_part(FileSystem& files, const std::string& part_path);
void rename_part(FileSystem& files, const std::string& from, const std::string& to,
                 const std::string& output);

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

  std::shared_ptr<FileSystem> files_;
  std::string path_;
  std::string part_path_;
  std::unique_ptr<OutputFile> file_;
};

}  // namespace fp8opt::detail
