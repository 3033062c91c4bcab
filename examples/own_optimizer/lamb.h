// An Optimizer subclass: LAMB (You et al., 2020), whose step size depends on the norms of whole tensors. It
// runs on the CPU; with a CUDA context the same pointers would be the device's.
#pragma once

#include <fp8opt/optimizer.h>

#include <cmath>

class Lamb : public fp8opt::Optimizer {
 public:
  using Optimizer::Optimizer;

  std::string name() const override { return "lamb"; }
  std::vector<std::string> slots() const override { return {"m", "v"}; }

  void step(const std::vector<fp8opt::OptimizerTensor>& tensors,
            const fp8opt::Context& /*context*/) override {
    for (const fp8opt::OptimizerTensor& tensor : tensors) {
      if (tensor.has_grad) update(tensor);
    }
  }

 private:
  static void update(const fp8opt::OptimizerTensor& tensor) {
    const fp8opt::Hyperparameters& group = tensor.hyperparameters;
    const double bias1 = 1 - std::pow(group.beta1, tensor.t);
    const double bias2 = 1 - std::pow(group.beta2, tensor.t);
    float* m = tensor.slots[0];
    float* v = tensor.slots[1];
    float* direction = tensor.grad;  // ours to overwrite

    double weight_squares = 0;
    double direction_squares = 0;
    for (std::int64_t i = 0; i < tensor.size; ++i) {
      const double grad = tensor.grad[i];
      const double weight = tensor.master[i];
      m[i] = static_cast<float>(group.beta1 * m[i] + (1 - group.beta1) * grad);
      v[i] = static_cast<float>(group.beta2 * v[i] + (1 - group.beta2) * grad * grad);
      direction[i] = static_cast<float>(m[i] / bias1 / (std::sqrt(v[i] / bias2) + group.eps) +
                                        group.weight_decay * weight);
      weight_squares += weight * weight;
      direction_squares += double{direction[i]} * direction[i];
    }

    const bool has_norms = weight_squares > 0 && direction_squares > 0;
    const double trust = has_norms ? std::sqrt(weight_squares / direction_squares) : 1;
    for (std::int64_t i = 0; i < tensor.size; ++i)
      tensor.master[i] -= static_cast<float>(group.lr * trust * direction[i]);
  }
};
