// Statistics of a stretch of the history.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "tools/cli/checkpoints/input.h"

namespace fp8opt::cli {

using Steps = std::span<const StepReport>;

// The upper one of an even number, and NaN of none, for which no comparison holds.
inline double median(std::vector<double> values) {
  if (values.empty()) return NAN;
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

inline bool is_clean(const StepReport& step) { return !step.skipped && !overflowed(step); }

inline Steps first_of(Steps steps, std::size_t count) { return steps.first(std::min(count, steps.size())); }
inline Steps last_of(Steps steps, std::size_t count) { return steps.last(std::min(count, steps.size())); }

// A field of the steps that were applied in full.
inline std::vector<double> applied_values(Steps steps, double StepReport::*field) {
  std::vector<double> values;
  for (const StepReport& step : steps) {
    if (is_clean(step) && step.*field >= 0) values.push_back(step.*field);
  }
  return values;
}

// Those that were reported, where one that is not finite counts as infinite.
inline std::vector<double> losses_of(Steps steps) {
  std::vector<double> losses;
  for (const StepReport& step : steps) {
    if (step.loss) losses.push_back(std::isfinite(*step.loss) ? *step.loss : HUGE_VAL);
  }
  return losses;
}

inline double usual_norm(Steps steps) { return median(applied_values(steps, &StepReport::grad_norm)); }
// Where a few hard examples make nearly all of the gradient, the median is no measure of a large norm.
inline double rms_norm(Steps steps) {
  const std::vector<double> norms = applied_values(steps, &StepReport::grad_norm);
  return std::sqrt(std::inner_product(norms.begin(), norms.end(), norms.begin(), 0.0) / std::ssize(norms));
}

inline double usual_loss(Steps steps) { return median(losses_of(steps)); }

// The usual change of the loss from one batch to the next; 0 if there are too few to tell.
inline double loss_noise(Steps steps) {
  constexpr std::size_t kFewest = 8;
  const std::vector<double> losses = losses_of(steps);
  std::vector<double> changes;
  for (std::size_t index = 1; index < losses.size(); ++index) {
    const double change = std::abs(losses[index] - losses[index - 1]);
    if (std::isfinite(change)) changes.push_back(change);
  }
  return changes.size() < kFewest ? 0 : median(changes);
}

// The last steps that stand for the present: an eighth of a short history.
inline std::size_t window_for(Steps steps) { return std::clamp<std::size_t>(steps.size() / 8, 1, 20); }

}  // namespace fp8opt::cli
