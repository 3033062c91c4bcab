// A run directory: numbered checkpoints. A load prefers the latest on the branch that was saved last.
//
// A run that goes back to an earlier step, or starts afresh in a used directory, begins a new branch. Its
// first save marks the checkpoints after the one that it loaded as abandoned, and a load takes those only as
// a last resort. Until the run has reached their steps they are neither removed nor counted, and then they
// are the first to go.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/file_system.h"

namespace fp8opt::detail {

// The path itself, or the checkpoints of a run directory in order of preference.
std::vector<std::string> checkpoints_at(FileSystem& files, const std::string& path);
// The same, but throws if there is none: IoError if nothing is at the path, and otherwise CheckpointError.
std::vector<std::string> require_checkpoints_at(FileSystem& files, const std::string& path);

// The directory as it was listed at construction. Only the holder of its lock changes it.
class RunDirectory {
 public:
  RunDirectory(FileSystem& files, std::string path);

  // Those with a directory or a mark, finished or not: the latest first, and the abandoned ones last.
  std::vector<std::int64_t> steps() const;
  // The earlier steps of this one's branch, the latest first.
  std::vector<std::int64_t> steps_leading_to(std::int64_t step) const;
  std::string directory(std::int64_t step) const;

  // Frees what killed or failed saves have left, at every step but this one.
  void sweep(std::int64_t except_step);

  // Makes `step` the latest of the run, by marking as abandoned all others after the one that it follows. If
  // that one is abandoned itself, its branch and the run's change places.
  void branch_to(std::int64_t step, std::int64_t follows);

  // Of the checkpoints up to the step `reached`, keeps `head`, then those before it, and then those after.
  void prune(int keep_last, std::int64_t head, std::int64_t reached);

  bool operator==(const RunDirectory& other) const { return abandoned_ == other.abandoned_; }

 private:
  // For an abandoned step, the last that its branch has in common with the one that replaced it.
  std::optional<std::int64_t> fork_of(std::int64_t step) const;
  void remove(std::int64_t step);
  void clear_mark(std::int64_t step);

  FileSystem& files_;
  std::string path_;
  std::map<std::int64_t, bool> abandoned_;  // by step
};

}  // namespace fp8opt::detail
