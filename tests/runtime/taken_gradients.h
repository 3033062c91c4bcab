// For tests that give the same gradients to an optimizer that borrows them and to one that takes them.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "tests/support/model.h"

namespace fp8opt::test {

inline constexpr StatePrecision kAllStates[] = {StatePrecision::fp32, StatePrecision::fp8,
                                                StatePrecision::lean, StatePrecision::minimal,
                                                StatePrecision::compact};

// Whole chunks and tails, each format of gradient, and an array that is not aligned.
inline Model mixed_model(const Context& context = test_context()) {
  Model model({{"fp8", gaussian(8192 + 77, 1, 0.02), DType::e4m3, DType::f16},
               {"bf16", gaussian(9216, 2, 0.02), DType::bf16, DType::bf16},
               {"f32", gaussian(4096, 3, 0.02), DType::f32, DType::f32},
               {"skewed", gaussian(4500, 4, 0.02), DType::bf16, DType::e5m2, "", 1},
               {"bias", gaussian(33, 5, 0.02), DType::f32, DType::f32}},
              context);
  model.make_slices_of_matrices();
  return model;
}

inline void write_gradients(Model& model, int seed, double deviation = 1) {
  for (std::size_t i = 0; i < model.size(); ++i) {
    model[i].grad.write(gaussian(model[i].parameter.shape[0], 100 * seed + i, deviation), 0.03F);
  }
}

inline std::vector<std::size_t> shuffled(std::size_t count, int seed) {
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937(seed));
  return order;
}

inline void take(FP8Optimizer& optimizer, const TestTensor& tensor) {
  optimizer.take_grad(tensor.parameter.name, tensor.grad.view(), tensor.parameter.expert);
}

// In an order that the seed chooses.
inline void take_all(FP8Optimizer& optimizer, Model& model, int seed = 0) {
  for (const std::size_t index : shuffled(model.size(), seed)) take(optimizer, model[index]);
}

inline Config holding(DType dtype, Config config = {}) {
  config.gradients = GradientMode::held;
  config.held_dtype = dtype;
  return config;
}

inline Config releasing(Config config = {}) {
  config.gradients = GradientMode::released;
  return config;
}

}  // namespace fp8opt::test
