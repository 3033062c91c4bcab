#include "tools/cli/history/series.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "base/text.h"

namespace fp8opt::cli {
namespace {

// A damaged history may hold any double, and a difference of two has to stay finite.
bool is_drawable(double value) { return std::abs(value) <= DBL_MAX / 4; }

}  // namespace

Series::Series(std::string name, const std::vector<StepReport>& steps,
               const std::function<double(const StepReport&)>& value, bool may_be_logarithmic)
    : name_(std::move(name)), low_(HUGE_VAL), high_(-HUGE_VAL) {
  for (const StepReport& step : steps) {
    values_.push_back(value(step));
    has_gaps_ = has_gaps_ || !is_drawable(values_.back());
    if (!is_drawable(values_.back())) continue;
    low_ = std::min(low_, values_.back());
    high_ = std::max(high_, values_.back());
  }
  logarithmic_ = may_be_logarithmic && low_ > 0 && high_ >= 8 * low_;
}

std::string Series::summary() const {
  if (low_ > high_) return name_ + ": never finite";
  return fmt::format("{}: {:.10g} {}", name_, low_, has_gaps_ ? "wherever it is finite" : "throughout");
}

double Series::height_of(double value) const {
  const auto along = [&](double each) { return logarithmic_ ? std::log2(each) : each; };
  return (along(value) - along(low_)) / (along(high_) - along(low_));
}

std::optional<double> Series::height_at(std::size_t index) const {
  return is_drawable(values_[index]) ? std::optional(height_of(values_[index])) : std::nullopt;
}

std::vector<Series> series_of(const std::vector<StepReport>& steps) {
  std::vector<Series> all{{"gradient norm", steps, &StepReport::grad_norm, true},
                          {"loss scale", steps, &StepReport::loss_scale, true},
                          {"learning rate", steps, &StepReport::lr, false}};
  if (has_losses(steps))
    all.insert(all.begin(),
               {"loss", steps, [](const StepReport& step) { return step.loss.value_or(NAN); }, true});
  return all;
}

}  // namespace fp8opt::cli
