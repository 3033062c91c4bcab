// What gpu_bench times.
#pragma once

#include <string>
#include <vector>

#include "fp8opt/config.h"
#include "tools/bench/workload.h"

namespace fp8opt::tools {

struct Case {
  std::string name;
  std::vector<TensorKind> tensors;
  StatePrecision state = StatePrecision::fp8;
  OptimizerType optimizer = OptimizerType::adamw;
  GradientMode gradients = GradientMode::borrowed;
  DType held = DType::f16;
  double offload = 0;
};

// Each has about `elements`, a power of two, but for those of real sizes, which shrink only if they have to.
std::vector<Case> all_cases(std::int64_t elements);

}  // namespace fp8opt::tools
