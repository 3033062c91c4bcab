#include "checkpoint/io/atomic_file.h"

#include "base/text.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/io/directory.h"

namespace fp8opt::detail {

AtomicFile::AtomicFile(std::shared_ptr<FileSystem> files, const std::string& path, bool replace)
    : files_(std::move(files)), path_(path), part_path_(path + std::string(kPartSuffix)) {
  if (!replace && files_->exists(path_))
    fail<IoError>("{} exists already; remove it, or choose another path", quote(path_));
  if (files_->exists(part_path_)) {
    fail<IoError>(
        "{} is being written, or was left by an interrupted command. If no such command is running, remove "
        "the file and try again",
        quote(part_path_));
  }
  try_a_rename();
  file_ = files_->create(part_path_);
}

AtomicFile::~AtomicFile() {
  if (file_ == nullptr) return;
  file_.reset();
  tidy([&] { files_->remove(part_path_); });
}

void AtomicFile::commit() {
  rename(part_path_, path_);
  file_.reset();
  files_->sync_directory(parent_of(path_));
}

// So that a refusal comes before the work.
void AtomicFile::try_a_rename() {
  const std::string trial = part_path_ + std::string(kPartSuffix);
  files_->write_file(part_path_);
  try {
    rename(part_path_, trial);
  } catch (const IoError&) {
    tidy([&] { files_->remove(part_path_); });
    throw;
  }
  files_->remove(trial);
}

void AtomicFile::rename(const std::string& from, const std::string& to) {
  if (files_->rename(from, to)) return;
  fail<IoError>(
      "the file system of {} cannot rename a file; write to another file system, such as a local disk, and "
      "copy the result",
      quote(path_));
}

}  // namespace fp8opt::detail
