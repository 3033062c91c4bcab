#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "checkpoint/file_system.h"

namespace fp8opt::cli {

// A folder that takes its name only when it is whole and durable.
class AtomicFolder {
 public:
  using MayReplace = std::function<bool(const std::string& name)>;

  // An empty folder at the path gives way, and another only if `may_replace` is given and takes each of its
  // files, by its name within the folder. Otherwise, or if the file system cannot rename, it throws IoError.
  AtomicFolder(const std::string& path, const MayReplace& may_replace);
  AtomicFolder(const AtomicFolder&) = delete;
  AtomicFolder& operator=(const AtomicFolder&) = delete;
  ~AtomicFolder();

  // The name may lead through folders. The caller finishes the file.
  std::unique_ptr<detail::OutputFile> create(const std::string& name);
  void write(const std::string& name, std::string_view text);
  void copy(const std::string& source, const std::string& name);

  void commit();

 private:
  void require_replaceable(const MayReplace& may_replace) const;

  std::shared_ptr<detail::FileSystem> files_ = detail::make_posix_file_system();
  std::string path_;
  std::string work_;  // beside it, with the new folder inside, and at the end the old one
  std::set<std::string> folders_;
  bool holds_only_copy_ = false;  // of the old folder
};

}  // namespace fp8opt::cli
