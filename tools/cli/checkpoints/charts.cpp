#include "tools/cli/checkpoints/charts.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>
#include <optional>

#include "base/text.h"
#include "checkpoint/format/manifest.h"
#include "tools/cli/checkpoints/input.h"

namespace fp8opt::cli {
namespace {

// One quantity over the steps, with heights from 0 to 1. A value that the axis cannot show has none.
class Series {
 public:
  Series(std::string title, const std::vector<StepReport>& steps,
         const std::function<double(const StepReport&)>& value, bool logarithmic)
      : title_(std::move(title)), logarithmic_(logarithmic) {
    for (const StepReport& step : steps) values_.push_back(value(step));
    // A run whose gradients are all zero still has a line to draw.
    logarithmic_ = logarithmic_ && std::ranges::any_of(values_, [&](double each) { return shows(each); });
    for (const double each : values_) {
      if (!shows(each)) continue;
      low_ = std::min(low_, each);
      high_ = std::max(high_, each);
    }
  }

  std::string title() const { return title_ + (logarithmic_ && low_ < high_ ? " (log scale)" : ""); }
  bool is_flat() const { return !(low_ < high_); }
  std::string low() const { return low_ <= high_ ? fmt::format("{:.5g}", low_) : "none"; }
  std::string high() const { return low_ <= high_ ? fmt::format("{:.5g}", high_) : "none"; }

  std::optional<double> height(std::size_t index) const {
    if (!shows(values_[index])) return std::nullopt;
    const double span = along(high_) - along(low_);
    return span > 0 ? (along(values_[index]) - along(low_)) / span : 0;
  }

 private:
  bool shows(double value) const {
    return std::isfinite(value) && (logarithmic_ ? value > 0 : value >= -FLT_MAX);
  }
  double along(double value) const { return logarithmic_ ? std::log2(value) : value; }

  std::string title_;
  bool logarithmic_;
  std::vector<double> values_;
  double low_ = HUGE_VAL;
  double high_ = -HUGE_VAL;
};

std::vector<Series> series_of(const std::vector<StepReport>& steps) {
  std::vector<Series> all{{"gradient norm", steps, &StepReport::grad_norm, true},
                          {"loss scale", steps, &StepReport::loss_scale, true},
                          {"learning rate", steps, &StepReport::lr, false}};
  if (has_losses(steps))
    all.insert(all.begin(),
               {"loss", steps, [](const StepReport& step) { return step.loss.value_or(NAN); }, false});
  return all;
}

bool is_partial(const StepReport& step) { return !step.skipped && overflowed(step); }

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
  const int rows = series.is_flat() ? 1 : 8;
  std::vector<std::string> grid(rows, std::string(columns, ' '));
  for (std::size_t index = 0; index < count; ++index) {
    if (const auto height = series.height(index)) {
      grid[std::lround((1 - *height) * (rows - 1))][index * columns / count] = '*';
    }
  }
  lines.push_back(series.title());
  for (int row = 0; row < rows; ++row) {
    const std::string label = row == 0 ? series.high() : row == rows - 1 ? series.low() : "";
    lines.push_back(
        fmt::format("{:>10} |{}", label, grid[row].substr(0, grid[row].find_last_not_of(' ') + 1)));
  }
  lines.emplace_back();
}

std::string xml_text(const std::string& text) {
  std::string escaped;
  for (const char character : detail::printable(text)) {
    const bool special = std::string_view("<>&\"'").find(character) != std::string_view::npos;
    escaped += special ? fmt::format("&#{};", static_cast<int>(character)) : std::string(1, character);
  }
  return escaped;
}

constexpr int kSvgLeft = 90;
constexpr int kSvgPlotWidth = 780;
constexpr int kSvgPlotHeight = 130;
constexpr int kSvgPanel = 175;
constexpr int kSvgTop = 30;

double svg_x(std::size_t index, std::size_t count) {
  return kSvgLeft + kSvgPlotWidth * (index + 0.5) / count;
}

std::string svg_label(int x, int y, std::string_view anchor, std::string_view text) {
  return fmt::format(R"(<text x="{}" y="{}" text-anchor="{}">{}</text>)", x, y, anchor, text);
}

void draw_panel(const Series& series, std::size_t count, int top, std::vector<std::string>& lines) {
  const int bottom = top + kSvgPlotHeight;
  lines.push_back(svg_label(kSvgLeft, top - 8, "start", series.title()));
  if (!series.is_flat()) lines.push_back(svg_label(kSvgLeft - 6, top + 10, "end", series.high()));
  lines.push_back(svg_label(kSvgLeft - 6, bottom, "end", series.low()));
  lines.push_back(fmt::format(R"(<rect x="{}" y="{}" width="{}" height="{}" fill="none" stroke="#bbb"/>)",
                              kSvgLeft, top, kSvgPlotWidth, kSvgPlotHeight));
  std::string points;
  for (std::size_t index = 0; index < count; ++index) {
    if (const auto height = series.height(index)) {
      points +=
          fmt::format("{:.1f},{:.1f} ", svg_x(index, count), bottom - 4 - *height * (kSvgPlotHeight - 8));
    }
  }
  lines.push_back(
      fmt::format(R"(<polyline points="{}" fill="none" stroke="#1f5fa8" stroke-width="1.5"/>)", points));
}

}  // namespace

std::vector<std::string> terminal_chart(const std::vector<StepReport>& steps, int width) {
  const std::size_t columns = std::min<std::size_t>(width, steps.size());
  std::vector<std::string> lines;
  for (const Series& series : series_of(steps)) draw_rows(series, steps.size(), columns, lines);
  lines.push_back(marks_row("skipped", steps, columns, &StepReport::skipped));
  if (std::ranges::any_of(steps, is_spike)) lines.push_back(marks_row("spike", steps, columns, is_spike));
  if (std::ranges::any_of(steps, is_partial))
    lines.push_back(marks_row("partial", steps, columns, is_partial));
  const std::string first = fmt::format("{} ", steps.front().step);
  lines.push_back(fmt::format("{:>10}  {}{:>{}}", "step", first, steps.back().step,
                              columns - std::min(columns, first.size())));
  return lines;
}

std::vector<std::string> svg_chart(const std::vector<StepReport>& steps) {
  const std::vector<Series> all = series_of(steps);
  const int bottom = kSvgTop + (static_cast<int>(all.size()) - 1) * kSvgPanel + kSvgPlotHeight;
  std::vector<std::string> lines{
      fmt::format(
          R"(<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="{}" font-family="sans-serif" font-size="12">)",
          kSvgLeft + kSvgPlotWidth + 30, bottom + 50),
      R"(<rect width="100%" height="100%" fill="white"/>)"};
  for (std::size_t panel = 0; panel < all.size(); ++panel) {
    draw_panel(all[panel], steps.size(), kSvgTop + static_cast<int>(panel) * kSvgPanel, lines);
  }
  lines.push_back(svg_label(kSvgLeft - 6, bottom + 18, "end", "skipped"));
  for (std::size_t index = 0; index < steps.size(); ++index) {
    const StepReport& step = steps[index];
    if (!step.skipped && !is_partial(step)) continue;
    lines.push_back(fmt::format(
        R"(<rect x="{:.1f}" y="{}" width="2" height="12" fill="{}"><title>step {}: {} {}</title></rect>)",
        svg_x(index, steps.size()) - 1, bottom + 8, step.skipped ? "#c22" : "#e90", step.step,
        step.skipped ? detail::name_of(step.skip_reason) : "applied, but for an overflow in",
        xml_text(step.overflow_parameter)));
  }
  lines.push_back(svg_label(kSvgLeft, bottom + 38, "start", fmt::format("step {}", steps.front().step)));
  lines.push_back(svg_label(kSvgLeft + kSvgPlotWidth, bottom + 38, "end", std::to_string(steps.back().step)));
  lines.emplace_back("</svg>");
  return lines;
}

}  // namespace fp8opt::cli
