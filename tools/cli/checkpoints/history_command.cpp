
#include "base/text.h"
#include "tools/cli/checkpoints/charts.h"
#include "tools/cli/checkpoints/input.h"

namespace fp8opt::cli {
namespace {

// An apostrophe keeps a spreadsheet from taking a name for a formula.
std::string csv_text(const std::string& text) {
  if (text.empty()) return text;
  std::string field = text.find_first_of("=+-@") == 0 ? "\"'" : "\"";
  for (const char character : text) field.append(character == '"' ? 2 : 1, character);
  return field + '"';
}

std::vector<std::string> csv_lines(const std::vector<StepReport>& steps) {
  std::vector<std::string> lines{
      "step,grad_norm,dense_norm,expert_norm,clip_factor,loss_scale,lr,"
      "skip_reason,overflow_parameter,overflow_rank"};
  for (const StepReport& step : steps) {
    lines.push_back(fmt::format("{},{},{},{},{},{},{},{},{},{}", step.step, step.grad_norm, step.dense_norm,
                                step.expert_norm, step.clip_factor, double{step.loss_scale}, step.lr,
                                detail::name_of(step.skip_reason), csv_text(step.overflow_parameter),
                                step.overflow_rank));
  }
  return lines;
}

Table steps_table(const std::vector<StepReport>& steps) {
  Table table{{"step", "grad_norm", "dense_norm", "expert_norm", "clip_factor", "loss_scale", "lr",
               "skip_reason", "overflow_parameter", "overflow_rank"}};
  for (const StepReport& step : steps) {
    table.rows.push_back({step.step, step.grad_norm, step.dense_norm, step.expert_norm, step.clip_factor,
                          step.loss_scale, step.lr, detail::name_of(step.skip_reason),
                          overflowed(step) ? Cell(step.overflow_parameter) : Cell(),
                          overflowed(step) ? Cell(step.overflow_rank) : Cell()});
  }
  return table;
}

class HistoryCommand final : public Command {
 public:
  Usage usage() override {
    return {"Chart the norm, loss scale, rate and skips that led to a checkpoint",
            {path_option(path_),
             {"--format", &format_, "What to print", false, {"chart", "table", "csv", "svg"}},
             {"--last", &last_, "Only this many steps"},
             {"--width", &width_, "Columns of the terminal chart"}},
            "A checkpoint remembers fp8opt.history_length steps.\n\nExamples:\n"
            "  fp8opt history run/last --last 200\n"
            "  fp8opt history run/last --format svg > history.svg"};
  }

  ExitCode run(Report& report) override {
    if (last_ < 0) detail::fail("--last is {}; it cannot be negative", last_);
    if (width_ < 10 || width_ > 1000) detail::fail("--width is {}, not from 10 to 1000", width_);
    const auto reader = open_checkpoint(path_);
    report.json_only("checkpoint", reader->path());
    report.json_only("step", reader->manifest().step());
    std::vector<StepReport> steps = reader->manifest().history;
    if (last_ != 0 && last_ < std::ssize(steps)) steps.erase(steps.begin(), steps.end() - last_);
    if (format_ == "table") {
      report.table("steps", steps_table(steps));
      return ExitCode::fine;
    }
    report.json_only("steps", steps_table(steps));
    for (const std::string& line : lines(steps)) report.line(line);
    return ExitCode::fine;
  }

 private:
  std::vector<std::string> lines(const std::vector<StepReport>& steps) const {
    if (format_ == "csv") return csv_lines(steps);
    if (steps.empty() && format_ == "svg") detail::fail("the checkpoint remembers no steps to draw");
    if (steps.empty()) return {"The checkpoint remembers no steps."};
    return format_ == "svg" ? svg_chart(steps) : terminal_chart(steps, static_cast<int>(width_));
  }

  std::string path_;
  std::string format_ = "chart";
  std::int64_t last_ = 0;
  std::int64_t width_ = 68;
};

}  // namespace

std::unique_ptr<Command> make_history_command() { return std::make_unique<HistoryCommand>(); }

}  // namespace fp8opt::cli
