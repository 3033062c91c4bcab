#include "base/text.h"
#include "tools/cli/checkpoints/input.h"

namespace fp8opt::cli {
namespace {

class ExportCommand final : public Command {
 public:
  Usage usage() override {
    return {"Write a checkpoint's weights and moments as plain fp32 safetensors",
            {path_option(in_, "IN"),
             {"OUT", &out_, "The safetensors file to write. It must not exist yet.", true},
             filter_option(options_.filter),
             {"--weights-only", &options_.weights_only, "Leave out the optimizer's moments."},
             {"--averaged", &options_.averaged,
              "Write the running average of the weights instead of the weights, and no moments. The run must "
              "have kept one, with the setting weight_average."}},
            "Each weight is written whole under its own NAME, with all the precision that the optimizer "
            "kept. Adam's moments are NAME/m and NAME/v, and Muon's momentum is NAME/m. In the file's "
            "metadata, \"step\" is the number of steps that were applied. docs/checkpoints.md shows how to "
            "load the file into PyTorch, and `fp8opt import` is the way back.\n\n"
            "A checkpoint that holds Inf or NaN is exported too, but the exit status is then 1.",
            {"fp8opt export run/last adamw.safetensors",
             "fp8opt export run/last model.safetensors --weights-only"}};
  }

  ExitCode run(Report& report) override {
    const auto reader = open_checkpoint(in_);
    const detail::ExportResult result = export_checkpoint(*reader, out_, options_);
    name_input(*reader, report);
    report.field("output", out_);
    if (options_.averaged) report.field("averaged", true);
    report.field("tensor_count", result.tensors);
    report.field("output_bytes", bytes_cell(result.bytes));
    if (result.left_out != 0)
      report.notice(fmt::format("{} buffers or empty frozen tensors are left out", result.left_out));
    if (result.has_rounding_errors) {
      report.notice(
          "the run had the minimal state, so m also carries the weights' rounding errors, which a higher "
          "learning rate would magnify; resume at no higher rate than the run had, or export with "
          "--weights-only");
    }
    return flag_nonfinite(*reader, report);
  }

 private:
  std::string in_;
  std::string out_;
  detail::ExportOptions options_{.start_stage = show_progress};
};

}  // namespace

std::unique_ptr<Command> make_export_command() { return std::make_unique<ExportCommand>(); }

}  // namespace fp8opt::cli
