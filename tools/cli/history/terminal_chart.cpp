#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "tools/cli/history/charts.h"
#include "tools/cli/history/series.h"

namespace fp8opt::cli {
namespace {

std::string marks_row(std::string_view label, const std::vector<StepReport>& steps, std::size_t columns,
                      const std::function<bool(const StepReport&)>& is_marked) {
  std::string marks(columns, ' ');
  for (std::size_t index = 0; index < steps.size(); ++index) {
    if (is_marked(steps[index])) marks[index * columns / steps.size()] = 'x';
  }
  return fmt::format("{:>10} |{}", label, marks.substr(0, marks.find_last_not_of(' ') + 1));
}

// Every step leaves a mark, so that a spike of one step shows however many share a column.
void draw_rows(const Series& series, std::size_t count, std::size_t columns,
               std::vector<std::string>& lines) {
  constexpr int kRows = 8;
  std::vector<std::string> grid(kRows, std::string(columns, ' '));
  for (std::size_t index = 0; index < count; ++index) {
    if (const auto height = series.height_at(index)) {
      grid[std::lround((1 - *height) * (kRows - 1))][index * columns / count] = '*';
    }
  }
  lines.push_back(series.title());
  for (int row = 0; row < kRows; ++row) {
    const std::string label =
        row % (kRows - 1) == 0 ? fmt::format("{:.5g}", row == 0 ? series.high() : series.low()) : "";
    lines.push_back(
        fmt::format("{:>10} |{}", label, grid[row].substr(0, grid[row].find_last_not_of(' ') + 1)));
  }
  lines.emplace_back();
}

}  // namespace

std::vector<std::string> terminal_chart(const std::vector<StepReport>& steps, int width) {
  const std::size_t columns = std::min<std::size_t>(width, steps.size());
  std::vector<std::string> lines;
  const std::vector<Series> all = series_of(steps);
  for (const Series& series : all) {
    if (!series.is_constant()) draw_rows(series, steps.size(), columns, lines);
  }
  lines.push_back(marks_row("skipped", steps, columns, &StepReport::skipped));
  if (std::ranges::any_of(steps, is_spike)) lines.push_back(marks_row("spike", steps, columns, is_spike));
  if (std::ranges::any_of(steps, is_partial))
    lines.push_back(marks_row("partial", steps, columns, is_partial));
  const std::string first = fmt::format("{} ", steps.front().step);
  lines.push_back(fmt::format("{:>10}  {}{:>{}}", "step", first, steps.back().step,
                              columns - std::min(columns, first.size())));
  for (const Series& series : all) {
    if (series.is_constant()) lines.push_back(series.summary());
  }
  return lines;
}

}  // namespace fp8opt::cli
