#include "checkpoint/io/run_directory.h"

#include <algorithm>
#include <charconv>

#include "base/errors.h"
#include "base/log.h"
#include "base/text.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/io/directory.h"
#include "fp8opt/checkpoint.h"

namespace fp8opt {
namespace detail {

// A trainer removes a checkpoint only after it has committed a newer one. So a look from the oldest to the
// newest finds one of the two, unless the newer came after the listing.
std::vector<std::string> checkpoints_at(FileSystem& files, const std::string& path) {
  if (is_checkpoint(files, path)) return {path};
  while (true) {
    const RunDirectory run(files, path);
    std::vector<std::int64_t> steps = run.steps();
    std::vector<std::string> found;
    for (; !steps.empty(); steps.pop_back()) {
      std::string directory = run.directory(steps.back());
      if (is_checkpoint(files, directory)) found.push_back(std::move(directory));
    }
    std::ranges::reverse(found);
    if (!found.empty() || run == RunDirectory(files, path)) return found;
  }
}

std::vector<std::string> require_checkpoints_at(FileSystem& files, const std::string& path) {
  std::vector<std::string> found = checkpoints_at(files, path);
  if (!found.empty()) return found;
  if (!files.exists(path)) fail<IoError>("{} does not exist", quote(path));
  if (!files.is_directory(path))
    fail<CheckpointError>("{} is a file, and a checkpoint is a directory", quote(path));
  fail<CheckpointError>("{} is not a checkpoint: it has no {}, and no step directory that has one",
                        quote(path), kManifestName);
}

RunDirectory::RunDirectory(FileSystem& files, std::string path) : files_(files), path_(std::move(path)) {
  for (const std::string& name : files_.list(path_)) {
    if (const auto step = step_of(name)) abandoned_[*step] |= name == abandoned_name(*step);
  }
}

std::vector<std::int64_t> RunDirectory::steps() const {
  std::vector<std::int64_t> steps;
  for (const bool wanted : {false, true}) {
    for (auto each = abandoned_.rbegin(); each != abandoned_.rend(); ++each) {
      if (each->second == wanted) steps.push_back(each->first);
    }
  }
  return steps;
}

std::vector<std::int64_t> RunDirectory::steps_leading_to(std::int64_t step) const {
  const std::optional<std::int64_t> fork = fork_of(step);
  std::vector<std::int64_t> steps;
  for (auto each = abandoned_.rbegin(); each != abandoned_.rend(); ++each) {
    const auto [other, is_abandoned] = *each;
    const bool leads = is_abandoned ? fork && fork_of(other) == fork : other <= fork.value_or(step);
    if (other < step && leads) steps.push_back(other);
  }
  return steps;
}

std::string RunDirectory::directory(std::int64_t step) const {
  return join_path(path_, step_directory_name(step));
}

void RunDirectory::sweep(std::int64_t except_step) {
  for (const std::int64_t step : steps()) {
    const std::string path = directory(step);
    if (step == except_step) continue;
    tidy([&] {
      if (!is_checkpoint(files_, path)) return remove(step);
      if (files_.kind(path) != PathKind::directory || !has_leftovers(files_, path)) return;
      const std::unique_ptr<FileLock> lock = lock_directory(files_, path);
      remove_leftovers(files_, path);
    });
  }
}

// The marks are made from the earliest on, so the old branch's latest step is preferred until the new one is.
void RunDirectory::branch_to(std::int64_t step, std::int64_t follows) {
  const std::optional<std::int64_t> rejoined = fork_of(follows);
  const std::int64_t fork = std::min(follows, rejoined.value_or(follows));
  std::vector<std::int64_t> left;
  for (const auto& [other, is_abandoned] : abandoned_) {
    if (other > fork && other != step && !is_abandoned && is_checkpoint(files_, directory(other))) {
      left.push_back(other);
    }
  }
  for (const std::int64_t other : steps()) {
    const bool is_on_branch = other == step || (rejoined && other <= follows && fork_of(other) == rejoined);
    if (!is_on_branch || !abandoned_[other]) continue;
    clear_mark(other);
    files_.sync_directory(path_);
  }
  for (const std::int64_t other : left) {
    files_.write_file(join_path(path_, abandoned_name(other)), fmt::format("{}\n", fork));
    files_.sync_directory(path_);
    abandoned_[other] = true;
  }
  if (left.empty()) return;
  log_warning(
      fmt::format("step {} is on another branch of {}: this run went back to an earlier step, or started "
                  "afresh. So a load now prefers it to the {} checkpoints of steps {} to {}. To return to "
                  "one of those, load its own directory",
                  step, quote(path_), left.size(), left.front(), left.back()));
}

// A mark whose number a crash has lost stands for a branch of that one checkpoint.
std::optional<std::int64_t> RunDirectory::fork_of(std::int64_t step) const {
  constexpr std::int64_t kMostDigits = 20;
  if (!abandoned_.contains(step) || !abandoned_.at(step)) return std::nullopt;
  const std::unique_ptr<InputFile> mark = files_.open(join_path(path_, abandoned_name(step)));
  const std::string digits = mark->read_string(0, std::min(mark->size(), kMostDigits));
  std::from_chars(digits.data(), digits.data() + digits.size(), step);
  return step;
}

// Those that cannot be resumed do not count, and the most preferred with optimizer state always stays. Later
// steps are left alone, in case the run went back by mistake.
void RunDirectory::prune(int keep_last, std::int64_t head, std::int64_t reached) {
  std::vector<std::int64_t> candidates = steps();
  std::erase_if(candidates, [&](std::int64_t step) { return step > reached; });
  if (std::ssize(candidates) <= keep_last) return;
  std::ranges::stable_sort(candidates, {},
                           [&](std::int64_t step) { return std::pair(step != head, step > head); });

  int kept = 0;
  bool has_full_state = false;
  for (const std::int64_t step : candidates) {
    const bool complete = is_checkpoint(files_, directory(step));
    bool stays = complete && kept < keep_last;
    if (complete && (stays || !has_full_state)) {
      const std::optional<Manifest> manifest = peek_at_manifest(files_, directory(step));
      const bool usable = manifest && manifest->finite;
      const bool full = usable && manifest->optimizer_state;
      stays = stays || full;
      has_full_state = has_full_state || full;
      kept += usable ? 1 : 0;
    }
    if (!stays) tidy([&] { remove(step); });
  }
}

// The manifest goes first, so that an interrupted removal does not pass for a damaged checkpoint. The lock is
// released before its file goes, because NFS keeps an open file under another name.
void RunDirectory::remove(std::int64_t step) {
  const std::string path = directory(step);
  const PathKind kind = files_.kind(path);
  if (kind == PathKind::none) return clear_mark(step);
  if (kind != PathKind::directory) return;
  const auto is_ours = [](const std::string& name) {
    return name == kManifestName || name == kLockName || generation_of(name);
  };
  if (std::ranges::any_of(files_.list(path), is_ours)) {
    if (has_foreign_manifest(files_, path) || is_newer_checkpoint(files_, path)) return;
    std::unique_ptr<FileLock> lock = lock_directory(files_, path);
    files_.remove(join_path(path, kManifestName));
    remove_generations(files_, path, [](std::int64_t) { return true; });
    lock.reset();
    files_.remove(join_path(path, kLockName));
  }
  files_.remove(path);
  clear_mark(step);
}

void RunDirectory::clear_mark(std::int64_t step) {
  if (std::exchange(abandoned_[step], false)) files_.remove(join_path(path_, abandoned_name(step)));
}

}  // namespace detail

bool has_checkpoint(const std::string& path) {
  return detail::naming_out_of_memory(
      [&] { return !detail::checkpoints_at(*detail::make_posix_file_system(), path).empty(); });
}

}  // namespace fp8opt
