// Streams of gradients for a small matrix, and how far a state strays from AdamW in double on them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "fp8opt/config.h"
#include "fp8opt/tensor.h"

namespace fp8opt::test {

using RateAt = std::function<double(int step)>;
inline RateAt constant_rate(double lr) {
  return [lr](int /*step*/) { return lr; };
}

// What an element's gradient is multiplied by. `chance` is uniform in [0, 1).
using FactorAt = std::function<float(int step, std::int64_t element, float chance)>;
inline float one_in_fifty(int /*step*/, std::int64_t /*element*/, float chance) {
  return chance < 0.02F ? 1 : 0;
}

// By default a gradient is 1e-3 (0.2 mu + N(0, 1)), with a fixed mu from N(0, 1) for each element.
struct GradientStream {
  DType weight = DType::e4m3;
  bool starts_at_one = false;  // or else from N(0, 0.02)
  double spread = 0;           // the deviation of the logarithm of an element's size
  FactorAt factor_at{};
  RateAt rate_at = constant_rate(1e-3);
  double beta1 = 0.9;
  double beta2 = 0.999;
  std::optional<DType> held{};  // or else the gradients are borrowed
};

// The error of the total displacement after 1000 steps, relative to it.
double stream_error(StatePrecision state, const GradientStream& stream);

}  // namespace fp8opt::test
