// The operations between the matrix products, in fp32. Each object keeps what its backward pass needs, and
// the references that it returns hold until its next call.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "matrix.h"

namespace gpt {

void add(const Matrix& source, Matrix& sum);

// Turns scores into probabilities, in place.
void softmax(float* values, std::int64_t count);

// Turns the gradient of probabilities into that of their scores, in place.
void softmax_backward(const float* probabilities, float* grad, std::int64_t count);

// Returns the tokens' summed negative log-likelihood, and turns the logits into `scale` times its gradient.
double cross_entropy(Matrix& logits, std::span<const std::uint8_t> targets, float scale);

// A parameter that the model's own code reads, and its gradient.
struct FloatWeight {
  const float* values = nullptr;
  float* grad = nullptr;
};

class RmsNorm {
 public:
  explicit RmsNorm(FloatWeight gain) : gain_(gain) {}

  const Matrix& forward(const Matrix& x);
  const Matrix& backward(const Matrix& dy);

 private:
  FloatWeight gain_;
  std::vector<float> inverse_rms_;
  Matrix normalized_, y_, dx_;
};

// max(x, 0)^2
class SquaredRelu {
 public:
  const Matrix& forward(const Matrix& x);
  const Matrix& backward(const Matrix& dy);

 private:
  const Matrix* x_ = nullptr;
  Matrix y_, dx_;
};

}  // namespace gpt
