#include <cmath>

#include "base/text.h"
#include "runtime/config/conversions.h"
#include "tools/cli/checkpoints/earlier.h"
#include "tools/cli/history/charts.h"
#include "tools/cli/option_range.h"

namespace fp8opt::cli {
namespace {

// An apostrophe keeps a spreadsheet from taking a name for a formula.
std::string csv_text(const std::string& text) {
  if (text.empty()) return text;
  std::string field = text.find_first_of("=+-@") == 0 ? "\"'" : "\"";
  for (const char character : text) field.append(character == '"' ? 2 : 1, character);
  return field + '"';
}

bool has_tensor_norms(const std::vector<StepReport>& steps) {
  return std::ranges::any_of(steps, [](const StepReport& step) { return !step.tensor_norms.empty(); });
}

std::vector<std::string> csv_lines(const std::vector<StepReport>& steps) {
  const bool losses = has_losses(steps);
  const bool tensors = has_tensor_norms(steps);
  std::vector<std::string> lines{
      "step,grad_norm,dense_norm,expert_norm,clip_factor,loss_scale,lr,"
      "skip_reason,overflow_parameter,overflow_rank"};
  if (losses) lines.back() += ",loss";
  if (tensors) lines.back() += ",largest_tensor,largest_norm";
  for (const StepReport& step : steps) {
    lines.push_back(fmt::format("{},{},{},{},{},{},{},{},{},{}", step.step, step.grad_norm, step.dense_norm,
                                step.expert_norm, step.clip_factor, double{step.loss_scale}, step.lr,
                                detail::name_of(step.skip_reason), csv_text(step.overflow_parameter),
                                step.overflow_rank));
    if (losses) lines.back() += step.loss ? fmt::format(",{}", *step.loss) : ",";
    if (!tensors) continue;
    const auto* largest = largest_tensor(step);
    lines.back() +=
        largest != nullptr ? fmt::format(",{},{}", csv_text(largest->first), largest->second) : ",,";
  }
  return lines;
}

Cell tensor_norms_cell(const StepReport& step) {
  if (step.tensor_norms.empty()) return {};
  detail::Value object{detail::Value::Kind::object};
  for (const auto& [name, norm] : step.tensor_norms) {
    const char* word = std::isnan(norm) ? "nan" : norm > 0 ? "inf" : "-inf";
    object.items.emplace_back(std::isfinite(norm) ? detail::to_value(norm) : detail::to_value(word)).key =
        name;
  }
  return {RawJson{json_text(object)}, ""};
}

Table steps_table(const std::vector<StepReport>& steps) {
  Table table{{"step", "grad_norm", "dense_norm", "expert_norm", "clip_factor", "loss_scale", "lr",
               "skip_reason", "overflow_parameter", "overflow_rank", "loss", "largest_tensor", "largest_norm",
               "tensor_norms"}};
  table.json_only = {"tensor_norms"};
  if (!has_losses(steps)) table.json_only.emplace_back("loss");
  if (!has_tensor_norms(steps))
    table.json_only.insert(table.json_only.end(), {"largest_tensor", "largest_norm"});
  for (const StepReport& step : steps) {
    const auto* largest = largest_tensor(step);
    table.rows.push_back({step.step, step.grad_norm, step.dense_norm, step.expert_norm, step.clip_factor,
                          step.loss_scale, step.lr, detail::name_of(step.skip_reason),
                          overflowed(step) ? Cell(step.overflow_parameter) : Cell(),
                          overflowed(step) ? Cell(step.overflow_rank) : Cell(),
                          step.loss ? Cell(*step.loss) : Cell(),
                          largest != nullptr ? Cell(largest->first) : Cell(),
                          largest != nullptr ? Cell(largest->second) : Cell(), tensor_norms_cell(step)});
  }
  return table;
}

class HistoryCommand final : public Command {
 public:
  Usage usage() override {
    return {
        "Chart the loss, gradient norm, loss scale, learning rate and skipped steps",
        {path_option(path_),
         {"--format",
          &format_,
          "What to print: a chart for the terminal, a table, CSV, or an SVG image.",
          false,
          {"chart", "table", "csv", "svg"}},
         {"--last", &last_,
          "Show this many of the latest steps. Default: all that the checkpoint remembers."},
         {"--width", &width_, "The width of the chart for the terminal, in characters."}},
        "A checkpoint remembers as many steps as the setting history_length says. If --last asks for more, "
        "the earlier checkpoints of a run directory supply them.\n\n"
        "The loss is there if the training loop called report_loss. With the setting tensor_norm_history, "
        "the table and the CSV name the tensor with the largest gradient in each step, and --json has every "
        "tensor's norm. The charts mark each step that was skipped, or in which only some released gradients "
        "overflowed. A quantity that never changes gets a line of text instead of a chart.",
        {"fp8opt history run/last --last 200", "fp8opt history run/last --format svg > history.svg"}};
  }

  ExitCode run(Report& report) override {
    if (last_ < 0) detail::fail("--last is {}; it cannot be negative", last_);
    require_option_in_range("--width", width_, 10, 1000);
    const auto reader = open_checkpoint(path_);
    report.json_only("checkpoint", reader->path());
    report.json_only("step", reader->manifest().step());
    std::vector<StepReport> steps = history_of_run(*reader, last_);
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
