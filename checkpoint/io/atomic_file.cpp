#include "checkpoint/io/atomic_file.h"

#include "base/text.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/io/directory.h"

namespace fp8opt::detail {

void require_no_part(FileSystem& files, const std::string& part_path) {
  if (!files.exists(part_path)) return;
  fail<IoError>(
      "{} is being written, or was left by an interrupted command. If no such command is running, remove it "
      "and try again",
      quote(part_path));
}

void rename_part(FileSystem& files, const std::string& from, const std::string& to,
                 const std::string& output) {
  if (files.rename(from, to)) return;
  fail<IoError>(
      "the file system of {} cannot rename; write to another file system, such as a local disk, and copy the "
      "result",
      quote(output));
}

AtomicFile::AtomicFile(std::shared_ptr<FileSystem> files, const std::string& path, bool replace)
    : files_(std::move(files)), path_(path), part_path_(path + std::string(kPartSuffix)) {
  if (!replace && files_->exists(path_))
    fail<IoError>("{} exists already; remove it, or choose another path", quote(path_));
  require_no_part(*files_, part_path_);
  try_a_rename();
  file_ = files_->create(part_path_);
}

AtomicFile::~AtomicFile() {
  if (file_ == nullptr) return;
  file_.reset();
  tidy([&] { files_->remove(part_path_); });
}

void AtomicFile::commit() {
  rename_part(*files_, part_path_, path_, path_);
  file_.reset();
  files_->sync_directory(parent_of(path_));
}

// So that a refusal comes before the work.
void AtomicFile::try_a_rename() {
  const std::string trial = part_path_ + std::string(kPartSuffix);
  files_->write_file(part_path_);
  try {
    rename_part(*files_, part_path_, trial, path_);
  } catch (const IoError&) {
    tidy([&] { files_->remove(part_path_); });
    throw;
  }
  files_->remove(trial);
}

}  // namespace fp8opt::detail
