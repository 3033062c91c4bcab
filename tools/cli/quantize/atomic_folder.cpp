#include "tools/cli/quantize/atomic_folder.h"

#include <algorithm>
#include <filesystem>

#include "base/text.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/io/atomic_file.h"
#include "checkpoint/io/directory.h"

namespace fp8opt::cli {

using detail::fail;
using detail::join_path;
using detail::quote;

AtomicFolder::AtomicFolder(const std::string& path, const MayReplace& may_replace)
    : path_(files_->resolve(path)) {
  while (path_.size() > 1 && path_.ends_with('/')) path_.pop_back();
  work_ = path_ + std::string(detail::kPartSuffix);
  if (files_->exists(path_)) require_replaceable(may_replace);
  detail::require_no_part(*files_, work_);
  files_->make_directory(work_);
  try {
    // So that a refusal to rename comes before the work.
    files_->make_directory(join_path(work_, "trial"));
    detail::rename_part(*files_, join_path(work_, "trial"), join_path(work_, "new"), path_);
  } catch (const IoError&) {
    detail::tidy([&] { std::filesystem::remove_all(work_); });
    throw;
  }
  folders_.insert(join_path(work_, "new"));
}

AtomicFolder::~AtomicFolder() {
  if (!holds_only_copy_) detail::tidy([&] { std::filesystem::remove_all(work_); });
}

std::unique_ptr<detail::OutputFile> AtomicFolder::create(const std::string& name) {
  const std::string root = join_path(work_, "new");
  for (std::size_t slash = name.find('/'); slash != std::string::npos; slash = name.find('/', slash + 1)) {
    const auto [folder, is_new] = folders_.insert(join_path(root, name.substr(0, slash)));
    if (is_new) files_->make_directory(*folder);
  }
  return files_->create(join_path(root, name));
}

void AtomicFolder::write(const std::string& name, std::string_view text) {
  const auto file = create(name);
  file->write(text.data(), text.size());
  file->finish();
}

void AtomicFolder::copy(const std::string& source, const std::string& name) {
  constexpr std::int64_t kPiece = std::int64_t{4} << 20;
  const auto input = files_->open(source);
  const auto output = create(name);
  for (std::int64_t offset = 0; offset < input->size(); offset += kPiece) {
    const std::string piece = input->read_string(offset, std::min(kPiece, input->size() - offset));
    output->write(piece.data(), piece.size());
  }
  output->finish();
}

void AtomicFolder::commit() {
  for (const std::string& folder : folders_) files_->sync_directory(folder);
  if (files_->is_directory(path_) && !files_->list(path_).empty()) {
    detail::rename_part(*files_, path_, join_path(work_, "old"), path_);
    holds_only_copy_ = true;
  }
  detail::rename_part(*files_, join_path(work_, "new"), path_, path_);
  files_->sync_directory(detail::parent_of(path_));
  holds_only_copy_ = false;
}

void AtomicFolder::require_replaceable(const MayReplace& may_replace) const {
  if (!files_->is_directory(path_)) fail<IoError>("{} exists already, and is no folder", quote(path_));
  if (!may_replace && !files_->list(path_).empty())
    fail<IoError>("{} exists already; --force replaces an earlier output", quote(path_));
  for (const auto& entry : std::filesystem::recursive_directory_iterator(path_)) {
    const std::string name = entry.path().lexically_relative(path_).string();
    if ((entry.is_directory() && !entry.is_symlink()) || may_replace(name)) continue;
    fail<IoError>("{} is not replaced, since its file {} would be lost", quote(path_), quote(name));
  }
}

}  // namespace fp8opt::cli
