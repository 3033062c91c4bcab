// What the benchmarks of held and released gradients share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "fp8opt/fp8_optimizer.h"
#include "tools/bench/workload.h"

namespace fp8opt::tools {

// The tensors in the order of the forward pass.
inline std::vector<TensorKind> gpt2_in_bf16() { return kinds_of(gpt2_shapes(), DType::bf16); }

// Calls make(parameter) and then gives its gradient, from the last to the first. Borrowed ones stay where
// they are.
inline void run_backward(FP8Optimizer& optimizer, const std::vector<Parameter>& parameters,
                         const std::function<void(const Parameter&)>& make = {}) {
  std::for_each(parameters.rbegin(), parameters.rend(), [&](const Parameter& parameter) {
    if (make) make(parameter);
    if (optimizer.config().gradients != GradientMode::borrowed)
      optimizer.take_grad(parameter.name, parameter.grad);
  });
}

}  // namespace fp8opt::tools
