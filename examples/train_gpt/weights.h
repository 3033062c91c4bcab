// The model's parameters: memory in the formats that the recipe asks for, described for FP8Optimizer.
#pragma once

#include <fp8opt/fp8opt.h>
#include <fp8opt/layers.h>
#include <fp8opt/scaling_tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "ops.h"

namespace gpt {

// Embeddings and norms join this group, which has no weight decay.
inline constexpr const char* kNoDecay = "no_decay";

// Initial values are normal. They depend on the seed and the name alone, not on the rank that holds them.
struct Distribution {
  float mean = 0;
  float deviation = 0;
};

// What a linear layer needs of its parameter.
struct LinearWeight {
  fp8opt::LinearWeights weights;
  fp8opt::LinearGrads grads;
  bool low_precision = false;
};

// Is given a parameter whose gradient is complete, and may read that only until it returns.
using GradientTaker = std::function<void(const fp8opt::Parameter&)>;

class Weights {
 public:
  // Unless gradients are borrowed, all blocks write theirs into the same memory.
  Weights(const fp8opt::Recipe& recipe, std::int64_t layers, std::uint64_t seed,
          fp8opt::GradientMode gradients);

  FloatWeight add_float(const std::string& name, const std::vector<std::int64_t>& shape,
                        Distribution initial);
  LinearWeight add_linear(const std::string& name, std::int64_t out, std::int64_t in, float deviation,
                          std::int64_t expert = -1);

  // Hands over the gradients of a module, such as "blocks.3", and zeroes their memory for its next user.
  // Borrowed ones stay where they are.
  void hand_over(const std::string& module, const GradientTaker& take);

  std::int64_t gradient_bytes() const;
  const std::vector<fp8opt::Parameter>& parameters() const { return parameters_; }
  std::int64_t low_precision_matrices() const { return low_precision_matrices_; }

 private:
  fp8opt::Parameter& add(const std::string& name, const std::vector<std::int64_t>& shape,
                         Distribution initial, std::int64_t expert);
  fp8opt::TensorView allocate(const std::vector<std::int64_t>& shape, fp8opt::TensorFormat format);
  void allocate_gradient(fp8opt::Parameter& parameter, fp8opt::DType dtype);

  fp8opt::LayerPolicy policy_;
  std::uint64_t seed_;
  bool lends_gradients_;
  std::map<std::string, std::vector<float>> gradients_;  // by the name of their room
  std::vector<std::vector<float>> plain_;                // of 32- and 16-bit tensors
  std::vector<fp8opt::ScalingTensor> scaled_;
  std::vector<fp8opt::Parameter> parameters_;
  std::int64_t low_precision_matrices_ = 0;
};

}  // namespace gpt
