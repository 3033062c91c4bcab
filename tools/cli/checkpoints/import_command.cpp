#include "base/spelling.h"
#include "base/text.h"
#include "tools/cli/checkpoints/input.h"
#include "tools/cli/config/assignments.h"

namespace fp8opt::cli {
namespace {

class ImportCommand final : public Command {
 public:
  Usage usage() override {
    return {
        "Make a checkpoint from plain safetensors of weights and moments",
        {{"IN", &in_, "A safetensors file, with the names that are described below.", true},
         {"OUT", &out_, "The directory for the new checkpoint. It must not exist yet.", true},
         {"--config", &config_path_,
          "A DeepSpeed configuration file with the settings to resume with. Default: the settings in the "
          "metadata of IN."},
         assignments_option(assignments_),
         {"--step", &step_,
          "The number of steps that have been applied so far. Default: \"step\" in the metadata of IN."}},
        "The names are those that `fp8opt export` writes: a weight is NAME, Adam's moments are NAME/m and "
        "NAME/v, and Muon's momentum is NAME/m. A weight that has no moments starts with moments of zero. "
        "Tensors of integers are left out.\n\n"
        "The checkpoint has fp32 state, which a load converts to the state that the run is configured with.",
        {"fp8opt import adamw.safetensors run/last --config ds_config.json"}};
  }

  ExitCode run(Report& report) override {
    const std::optional<std::int64_t> step = detail::parse_count(step_);
    if (!step_.empty() && !step)
      detail::fail("--step is {}, but must be a whole number of steps, such as 9000", detail::quote(step_));
    ConfigOptions settings;
    add_assignments(assignments_, settings);
    const auto [manifest, left_out] =
        detail::import_checkpoint(in_, out_, {config_path_, settings, step, show_progress});
    report.field("output", out_);
    report.field("step", manifest.step());
    report.field("optimizer", manifest.optimizer());
    report.field("optimizer_state", manifest.optimizer_state);
    report.field("tensor_count", manifest.tensors.size());
    report.json_only("left_out", list_cell(left_out));
    if (!left_out.empty()) {
      report.notice(
          fmt::format("left out as buffers of integers: {}{}", detail::quote(left_out.front()),
                      left_out.size() == 1 ? "" : fmt::format(" and {} more", left_out.size() - 1)));
    }
    return ExitCode::fine;
  }

 private:
  std::string in_;
  std::string out_;
  std::string config_path_;
  std::vector<std::string> assignments_;
  std::string step_;
};

}  // namespace

std::unique_ptr<Command> make_import_command() { return std::make_unique<ImportCommand>(); }

}  // namespace fp8opt::cli
