#include "tools/cli/checkpoints/earlier.h"

#include <filesystem>
#include <functional>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/io/directory.h"
#include "checkpoint/io/run_directory.h"

namespace fp8opt::cli {
namespace {

// The latest first, until `visit` returns true. One that cannot be read is passed over, since a trainer may
// be removing it.
void visit_earlier(const CheckpointReader& reader, std::int64_t before_step,
                   const std::function<bool(const CheckpointReader&)>& visit) {
  const std::filesystem::path own =
      (std::filesystem::path(reader.path()) / "").lexically_normal().parent_path();
  const std::int64_t own_step = reader.manifest().step();
  if (own.filename() != detail::step_directory_name(own_step)) return;
  const auto files = detail::make_posix_file_system();
  const detail::RunDirectory run(*files, own.has_parent_path() ? own.parent_path() : ".");
  for (const std::int64_t step : run.steps_leading_to(own_step)) {
    if (step >= before_step || !detail::is_checkpoint(*files, run.directory(step))) continue;
    try {
      if (visit(CheckpointReader(files, run.directory(step)))) return;
    } catch (const Error& error) {
      detail::log_warning(fmt::format("passing over a checkpoint: {}", error.what()));
    }
  }
}

}  // namespace

std::vector<StepReport> history_of_run(const CheckpointReader& reader, std::int64_t wanted) {
  std::vector<StepReport> steps = reader.manifest().history;
  const auto is_enough = [&] {
    return steps.empty() || steps.front().step == 1 || std::ssize(steps) >= wanted;
  };
  if (is_enough()) return steps;
  visit_earlier(reader, reader.manifest().step(), [&](const CheckpointReader& earlier) {
    const std::vector<StepReport>& theirs = earlier.manifest().history;
    steps.insert(steps.begin(), theirs.begin(),
                 std::ranges::lower_bound(theirs, steps.front().step, {}, &StepReport::step));
    return is_enough();
  });
  return steps;
}

std::optional<std::string> sound_checkpoint_before(const CheckpointReader& reader, std::int64_t step) {
  std::optional<std::string> found;
  visit_earlier(reader, step, [&](const CheckpointReader& earlier) {
    if (!earlier.manifest().finite || !earlier.manifest().optimizer_state) return false;
    verify_all(earlier, show_progress);
    found = earlier.path();
    return true;
  });
  return found;
}

}  // namespace fp8opt::cli
