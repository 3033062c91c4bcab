// The quantities that the charts draw.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/checkpoints/input.h"

namespace fp8opt::cli {

// One quantity over the steps. Its axis is logarithmic if its values span a wide range.
class Series {
 public:
  Series(std::string name, const std::vector<StepReport>& steps,
         const std::function<double(const StepReport&)>& value, bool may_be_logarithmic);

  std::string title() const { return name_ + (logarithmic_ ? " (log scale)" : ""); }
  bool is_logarithmic() const { return logarithmic_; }
  bool is_constant() const { return !(low_ < high_); }
  // For one that is, such as "loss scale: 1 throughout".
  std::string summary() const;

  double low() const { return low_; }
  double high() const { return high_; }
  // From 0 at `low` to 1 at `high`.
  double height_of(double value) const;
  // None where the axis cannot show the step's value.
  std::optional<double> height_at(std::size_t index) const;

 private:
  std::string name_;
  std::vector<double> values_;
  bool logarithmic_ = false;
  double low_ = 0;
  double high_ = 0;
  bool has_gaps_ = false;
};

std::vector<Series> series_of(const std::vector<StepReport>& steps);

// With released gradients, some tensors overflowed and the others were updated.
inline bool is_partial(const StepReport& step) { return !step.skipped && overflowed(step); }

}  // namespace fp8opt::cli
