// The gradient norms of single tensors, over the last few steps.
// Their sums come from the pass that takes the global norm, and each adds a TensorSum to its all-reduce.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fp8opt/detail/optimizer/plan.h"
#include "tensor/device.h"

namespace fp8opt::detail {

class TensorNorms {
 public:
  // Unless the configuration asks for them, it keeps those of no tensor.
  TensorNorms(const std::shared_ptr<Device>& device, const Config& config, std::int64_t tensors);

  // Fills in the plan's fields for them, all but `tensor_sums`.
  void describe(StepPlan& plan) const;

  // `names` go by id. The first takes the sums of the step that is being measured. The second takes the ring,
  // for reports that end with the last step.
  void add_measured(const TensorSum* sums, const std::vector<std::string>& names, StepReport& report) const;
  void add_recorded(const std::vector<std::string>& names, std::vector<StepReport>& reports) const;

  // Takes what the reports have of the steps up to `last_step`, and forgets all else.
  void restore(const std::vector<std::string>& names, const std::vector<StepReport>& reports,
               std::int64_t last_step);

 private:
  std::int64_t row_of(std::int64_t step) const { return (step - 1) % steps_ * tensors_; }

  std::shared_ptr<Device> device_;
  std::int64_t tensors_;
  std::int64_t steps_;
  Buffer<float> ring_;
};

}  // namespace fp8opt::detail
