#include <cstdlib>

#include "base/text.h"
#include "optimizer/state_layout.h"
#include "tools/cli/checkpoints/input.h"

namespace fp8opt::cli {
namespace {

class ConvertCommand final : public Command {
 public:
  Usage usage() override {
    const auto& states = detail::kStateNames.names;
    return {
        "Copy a checkpoint with another precision, loss scale, or merged shards",
        {path_option(in_, "IN"),
         {"OUT", &out_, "The directory for the new checkpoint. It must not exist yet.", true},
         {"--state",
          &state_,
          "How the copy stores the master weights and the moments. A parameter group that sets its own state "
          "keeps it. Default: as in IN.",
          false,
          {states.begin(), states.end()}},
         {"--loss-scale", &loss_scale_,
          "The loss scale that a run resumes with, such as 1024. It also ends any override of the scale that "
          "the training loop had set. Default: as in IN."},
         {"--merge", &merge_, "Join the shards that the ranks saved of each tensor into one whole tensor."}},
        "You do not need this command to resume with another state or number of ranks, since a load converts "
        "both by itself.\n\n"
        "The copy has one data file. Values are rounded once, to nearest, and only where their format or "
        "their blocks change. A checkpoint that holds Inf or NaN is copied too, but the exit status is then "
        "1.",
        {"fp8opt convert run/last archive/step-9000 --state lean --merge"}};
  }

  ExitCode run(Report& report) override {
    const auto reader = open_checkpoint(in_);
    const Manifest converted = convert_checkpoint(
        *reader, out_, {detail::kStateNames.find(state_), parse_scale(), merge_, show_progress});
    name_input(*reader, report);
    report.field("output", out_);
    const Config config = saved_config(converted);
    report.field("state", detail::name_of(config.state));
    report.field("loss_scale", converted.scaler.override_scale.value_or(converted.scaler.scale));
    report.field("input_bytes", bytes_cell(reader->manifest().data_bytes()));
    report.field("output_bytes", bytes_cell(converted.data_bytes()));
    for (const ParameterGroup& group : config.groups) {
      const StatePrecision state = group.state.value_or(config.state);
      if (state_.empty() || state == config.state) continue;
      report.notice(
          fmt::format("group {} keeps its own state, {}", detail::quote(group.name), detail::name_of(state)));
    }
    return flag_nonfinite(*reader, report);
  }

 private:
  std::optional<double> parse_scale() const {
    if (loss_scale_.empty()) return std::nullopt;
    char* end = nullptr;
    const double scale = std::strtod(loss_scale_.c_str(), &end);
    if (*end != '\0') detail::fail("--loss-scale is {}, which is not a number", detail::quote(loss_scale_));
    return scale;
  }

  std::string in_;
  std::string out_;
  std::string state_;
  std::string loss_scale_;  // as text, so that 0 is an error and not the same as leaving it out
  bool merge_ = false;
};

}  // namespace

std::unique_ptr<Command> make_convert_command() { return std::make_unique<ConvertCommand>(); }

}  // namespace fp8opt::cli
