#include <optional>

#include "base/text.h"
#include "checkpoint/io/directory.h"
#include "checkpoint/io/run_directory.h"
#include "tools/cli/checkpoints/array_stats.h"
#include "tools/cli/checkpoints/input.h"

namespace fp8opt::cli {
namespace {

void check_values(const CheckpointReader& reader) {
  std::vector<ArrayStats> bad = collect_stats(reader, select_tensors(reader.manifest()));
  std::erase_if(bad, [](const ArrayStats& stats) { return stats.nonfinite == 0; });
  if (bad.empty()) return;
  const ArrayStats& first = bad.front();
  detail::fail<CheckpointError>(
      "{} values of {} in {} are not finite{}", first.nonfinite, detail::quote(first.role_name),
      detail::quote(detail::label_of(first.tensor->key())),
      bad.size() > 1 ? fmt::format(", and some in {} more arrays", bad.size() - 1) : "");
}

struct Verdict {
  Cell step;
  std::optional<std::string> problem;
};

Verdict examine(const std::shared_ptr<detail::FileSystem>& files, const std::string& path) {
  Verdict verdict;
  try {
    const CheckpointReader reader(files, path);
    verdict.step = reader.manifest().step();
    saved_config(reader.manifest());
    verify_all(reader, show_progress);
    check_values(reader);
  } catch (const CheckpointError& error) {
    if (detail::is_newer_checkpoint(*files, path)) throw;
    verdict.problem = error.what();
  } catch (const ConfigError& error) {
    verdict.problem = fmt::format("its configuration is not valid: {}", error.what());
  }
  return verdict;
}

class VerifyCommand final : public Command {
 public:
  Usage usage() override {
    return {"Check that a checkpoint is complete, undamaged and finite",
            {{"PATH", &path_, "A checkpoint or a run directory.", true},
             {"--all", &all_,
              "In a run directory, check every checkpoint, and do not stop at the newest good one."}},
            "It reads all the data, compares it with its checksums, and looks for Inf and NaN. In a run "
            "directory it starts with the newest checkpoint, goes back until it finds a good one, and names "
            "that one. The exit status is 1 if any checkpoint that it checked is bad.",
            {"fp8opt verify run/last", "fp8opt verify run --all"}};
  }

  ExitCode run(Report& report) override {
    const auto files = detail::make_posix_file_system();
    Table table{{"checkpoint", "step", "good", "problem"}};
    std::optional<std::string> newest_good;
    ExitCode code = ExitCode::fine;
    for (const std::string& path : detail::require_checkpoints_at(*files, path_)) {
      Verdict verdict;
      try {
        verdict = examine(files, path);
      } catch (const detail::ReplacedError&) {
        if (!newest_good) throw;
        continue;  // the run has moved on from it
      }
      table.rows.push_back(
          {path, verdict.step, !verdict.problem, verdict.problem ? Cell(*verdict.problem) : Cell()});
      if (verdict.problem) code = ExitCode::problem;
      if (!verdict.problem && !newest_good) newest_good = path;
      if (newest_good && !all_) break;
    }
    report.table("checkpoints", std::move(table));
    report.field("newest_good", newest_good ? Cell(*newest_good) : Cell({}, "none"));
    return code;
  }

 private:
  std::string path_;
  bool all_ = false;
};

}  // namespace

std::unique_ptr<Command> make_verify_command() { return std::make_unique<VerifyCommand>(); }

}  // namespace fp8opt::cli
