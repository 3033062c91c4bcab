#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.h"
#include "tools/cli/history/charts.h"
#include "tools/cli/history/series.h"

namespace fp8opt::cli {
namespace {

constexpr int kLeft = 80;
constexpr int kPlotWidth = 780;
constexpr int kPlotHeight = 140;
constexpr int kInset = 6;
constexpr int kLine = 20;

struct MarkKind {
  std::string_view name;
  std::string_view colour;
};

// By SkipReason, where a step that has a mark and no reason is a partial one.
constexpr std::array<MarkKind, 5> kMarkKinds{{{"some tensors overflowed", "#e69f00"},
                                              {"skipped: overflow", "#d11"},
                                              {"skipped: norm too large", "#000"},
                                              {"skipped: vetoed", "#777"},
                                              {"skipped: spike", "#93c"}}};

std::string xml_text(const std::string& text) {
  std::string escaped;
  for (const char character : detail::printable(text)) {
    const bool special = std::string_view("<>&\"'").find(character) != std::string_view::npos;
    escaped += special ? fmt::format("&#{};", static_cast<int>(character)) : std::string(1, character);
  }
  return escaped;
}

// Multiples of 1, 2 or 5 times a power of ten, and at most `most` + 1 of them.
std::vector<double> round_ticks(double low, double high, int most, double least_gap = 0) {
  const double least = std::max((high - low) / most, least_gap);
  const double power = std::pow(10, std::floor(std::log10(least)));
  const double gap = power * (least <= power ? 1 : least <= 2 * power ? 2 : least <= 5 * power ? 5 : 10);
  std::vector<double> ticks;
  for (int index = 0; index <= most; ++index) {
    const double tick = (std::ceil(low / gap) + index) * gap;
    if (tick <= high) ticks.push_back(tick);
  }
  return ticks;
}

// Powers of ten, with 2 and 5 between them where there are few.
std::vector<double> logarithmic_ticks(double low, double high) {
  const double decades = std::log10(high) - std::log10(low);
  std::vector<double> ticks;
  if (decades > 2) {
    for (const double power : round_ticks(std::log10(low), std::log10(high), 6, 1))
      ticks.push_back(std::pow(10, power));
    return ticks;
  }
  for (int decade = 0; decade <= 3; ++decade) {
    for (const int digit : {1, 2, 5}) {
      const double tick = digit * std::pow(10, std::floor(std::log10(low)) + decade);
      if (tick >= low && tick <= high) ticks.push_back(tick);
    }
  }
  return ticks;
}

// Drawn from the top down.
class Drawing {
 public:
  explicit Drawing(const std::vector<StepReport>& steps)
      : steps_(steps),
        first_(static_cast<double>(steps.front().step)),
        last_(static_cast<double>(steps.back().step)) {}

  void add_panel(const Series& series) {
    top_ += kLine + 6;
    label(kLeft, top_ - 7, "start", series.title(), R"( font-weight="bold")");
    const auto y_of = [&](double height) {
      return top_ + kPlotHeight - kInset - height * (kPlotHeight - 2 * kInset);
    };
    for (const double tick : series.is_logarithmic() ? logarithmic_ticks(series.low(), series.high())
                                                     : round_ticks(series.low(), series.high(), 6)) {
      const double y = y_of(series.height_of(tick));
      grid_line(kLeft, y, kLeft + kPlotWidth, y);
      label(kLeft - 6, y + 4, "end", fmt::format("{:.6g}", tick + 0.0));
    }
    for (const double tick : round_ticks(first_, last_, 10, 1)) {
      grid_line(x_of(tick), top_, x_of(tick), top_ + kPlotHeight);
      label(x_of(tick), top_ + kPlotHeight + 15, "middle", fmt::format("{:.0f}", tick));
    }
    label(kLeft - 6, top_ + kPlotHeight + 15, "end", "step", R"( fill="#666")");
    for (const StepReport& step : steps_) {
      if (const MarkKind* kind = kind_of(step)) mark(step, *kind, top_ + kPlotHeight - 5, 5, "");
    }
    lines_.push_back(fmt::format(R"(<rect x="{}" y="{}" width="{}" height="{}" fill="none" stroke="#999"/>)",
                                 kLeft, top_, kPlotWidth, kPlotHeight));
    // The line breaks where a value or a step is missing. Round ends make a dot of a value that stands alone.
    std::string path;
    for (std::size_t index = 0; index < steps_.size(); ++index) {
      const std::optional<double> height = series.height_at(index);
      if (!height) continue;
      const bool goes_on =
          index > 0 && series.height_at(index - 1) && steps_[index - 1].step + 1 == steps_[index].step;
      path += fmt::format("{}{:.1f},{:.1f}{}", goes_on ? 'L' : 'M', x_of(steps_[index].step), y_of(*height),
                          goes_on ? "" : "h1");
    }
    lines_.push_back(fmt::format(
        R"(<path d="{}" fill="none" stroke="#1f5fa8" stroke-width="1.5" stroke-linecap="round" stroke-linejoin="round"/>)",
        path));
    top_ += kPlotHeight + kLine;
  }

  // A row for each kind of mark that occurs.
  void add_marks() {
    for (const MarkKind& kind : kMarkKinds) {
      const auto is_of_kind = [&](const StepReport& step) { return kind_of(step) == &kind; };
      const std::int64_t count = std::ranges::count_if(steps_, is_of_kind);
      if (count == 0) continue;
      top_ += kLine;
      label(kLeft, top_, "start", fmt::format("{} ({} of {} steps)", kind.name, count, steps_.size()),
            fmt::format(R"( font-weight="bold" fill="{}")", kind.colour));
      for (const StepReport& step : steps_) {
        if (!is_of_kind(step)) continue;
        mark(step, kind, top_ + 6, 12,
             fmt::format("<title>step {}: {} {}</title>", step.step,
                         step.skipped ? detail::name_of(step.skip_reason) : "applied, but for an overflow in",
                         xml_text(step.overflow_parameter)));
      }
      top_ += kLine;
    }
  }

  void add_note(const std::string& text) {
    top_ += kLine;
    label(kLeft, top_, "start", text);
  }

  std::vector<std::string> finish() && {
    lines_.insert(
        lines_.begin(),
        {fmt::format(
             R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
             R"(font-family="sans-serif" font-size="12">)",
             kLeft + kPlotWidth + 30, top_ + kLine),
         R"(<rect width="100%" height="100%" fill="white"/>)"});
    lines_.emplace_back("</svg>");
    return std::move(lines_);
  }

 private:
  static const MarkKind* kind_of(const StepReport& step) {
    return step.skipped || is_partial(step) ? &kMarkKinds.at(static_cast<std::size_t>(step.skip_reason))
                                            : nullptr;
  }

  double step_width() const { return kPlotWidth / (last_ - first_ + 1); }
  double x_of(double step) const { return kLeft + (step - first_ + 0.5) * step_width(); }

  void label(double x, double y, std::string_view anchor, std::string_view text,
             std::string_view style = "") {
    lines_.push_back(fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}"{}>{}</text>)", x, y, anchor,
                                 style, text));
  }

  void grid_line(double x1, double y1, double x2, double y2) {
    lines_.push_back(
        fmt::format(R"(<path d="M{:.1f},{:.1f}L{:.1f},{:.1f}" stroke="#e4e4e4"/>)", x1, y1, x2, y2));
  }

  void mark(const StepReport& step, const MarkKind& kind, int y, int height, std::string_view title) {
    const double width = std::clamp(0.8 * step_width(), 2.0, 8.0);
    lines_.push_back(fmt::format(R"(<rect x="{:.1f}" y="{}" width="{:.1f}" height="{}" fill="{}">{}</rect>)",
                                 x_of(step.step) - width / 2, y, width, height, kind.colour, title));
  }

  const std::vector<StepReport>& steps_;
  double first_;
  double last_;
  int top_ = 0;
  std::vector<std::string> lines_;
};

}  // namespace

std::vector<std::string> svg_chart(const std::vector<StepReport>& steps) {
  const std::vector<Series> all = series_of(steps);
  Drawing drawing(steps);
  for (const Series& series : all) {
    if (!series.is_constant()) drawing.add_panel(series);
  }
  drawing.add_marks();
  for (const Series& series : all) {
    if (series.is_constant()) drawing.add_note(series.summary());
  }
  return std::move(drawing).finish();
}

}  // namespace fp8opt::cli
