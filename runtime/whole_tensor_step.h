// Drives an Optimizer subclass in place of the fused update.
#pragma once

#include <vector>

#include "fp8opt/optimizer.h"
#include "tensor/device.h"

namespace fp8opt::detail {

class Runtime;

class WholeTensorStep {
 public:
  explicit WholeTensorStep(const Runtime& runtime);

  // Tells the subclass where the masters are now.
  void attach(const Runtime& runtime);

  // Follows Engine::decide, and leaves the weights finished.
  void run(Runtime& runtime);

 private:
  Buffer<float> grads_;
  Buffer<float*> grad_of_plan_;
  std::vector<OptimizerTensor> tensors_;  // one for each plan
};

}  // namespace fp8opt::detail
