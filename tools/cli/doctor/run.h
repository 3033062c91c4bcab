// All that `doctor` knows of a run.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/doctor/steps.h"
#include "tools/cli/doctor/survey.h"

namespace fp8opt::cli {

// Something that is measured of each matrix that it applies to.
struct MatrixMeasure {
  // What three in five of them reach, so that the half which LoRA starts at zero does not decide. It is NaN
  // if the measure applies to none.
  double usual = NAN;
  const TensorSurvey* example = nullptr;  // one that has this value
  std::vector<std::string> highest{};
};

class ExaminedRun {
 public:
  explicit ExaminedRun(const CheckpointReader& reader);

  const CheckpointReader& reader() const { return reader_; }
  const Manifest& manifest() const { return reader_.manifest(); }
  const Config& config() const { return config_; }
  const std::vector<TensorSurvey>& tensors() const { return tensors_; }

  // With those that earlier checkpoints remember, back to the start of this stage at most.
  Steps steps() const { return steps_; }
  bool remembers_start() const { return remembers_start_; }
  // Without the overflows with which a dynamic scale, which starts too high on purpose, opens a run.
  Steps settled(Steps steps) const;

  // The highest in the checkpoint's own history.
  double peak_lr() const { return peak_lr_; }
  // The tensor's rate while the default group has this one, or 0 if that cannot be told.
  double rate_of(const TensorSurvey& tensor, double lr) const;
  // The key that sets the peak, which under most of DeepSpeed's schedules is not the optimizer's.
  std::string rate_key() const;

  MatrixMeasure measure(const std::function<std::optional<double>(const TensorSurvey&)>& of) const;
  // The usual update at the peak rate over the size of the weights, as it is or as it would be without eps.
  MatrixMeasure stride(bool with_eps = true) const;

  // The tensors whose gradients grew most at this step, or else the first that overflowed from there on, or
  // else those with the largest gradients lately.
  std::vector<std::string> suspects(std::int64_t step) const;

 private:
  const CheckpointReader& reader_;
  Config config_;
  std::vector<StepReport> steps_;
  bool remembers_start_ = false;
  double peak_lr_ = 0;
  std::vector<TensorSurvey> tensors_;
};

// Weights that too high a rate has blown up would hide it, so this is at most about what a usual
// initialization gives.
double weight_size(const TensorSurvey& matrix);

}  // namespace fp8opt::cli
