#include "tests/support/reference_muon.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace fp8opt::test {
namespace {

using Doubles = std::vector<double>;

Doubles transpose_of(const Doubles& matrix, std::int64_t rows) {
  const std::int64_t cols = std::ssize(matrix) / rows;
  Doubles result(matrix.size());
  for (std::int64_t i = 0; i < rows * cols; ++i) result[i % cols * rows + i / cols] = matrix[i];
  return result;
}

Doubles product_of(const Doubles& left, const Doubles& right, std::int64_t rows) {
  const std::int64_t depth = std::ssize(left) / rows;
  const std::int64_t cols = std::ssize(right) / depth;
  Doubles result(rows * cols);
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t k = 0; k < depth; ++k) {
      const double factor = left[row * depth + k];
      for (std::int64_t col = 0; col < cols; ++col)
        result[row * cols + col] += factor * right[k * cols + col];
    }
  }
  return result;
}

}  // namespace

void ReferenceMuon::step(const std::vector<float>& gradient, double factor) {
  Doubles x(m.size());
  for (std::size_t i = 0; i < m.size(); ++i) {
    const double fresh = (1 - momentum) * factor * gradient[i];
    m[i] = momentum * m[i] + fresh;
    x[i] = nesterov ? momentum * m[i] + fresh : m[i];
  }
  if (rows > cols) x = transpose_of(x, rows);
  const std::int64_t side = std::min(rows, cols);
  const double norm = std::max(std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0)), 1e-7);
  for (double& value : x) value /= norm;
  for (const auto& [a, b, d] : coefficients) {
    const Doubles gram = product_of(x, transpose_of(x, side), side);
    Doubles polynomial = product_of(gram, gram, side);
    for (std::size_t i = 0; i < gram.size(); ++i) polynomial[i] = b * gram[i] + d * polynomial[i];
    const Doubles change = product_of(polynomial, x, side);
    for (std::size_t i = 0; i < x.size(); ++i) x[i] = a * x[i] + change[i];
  }
  if (rows > cols) x = transpose_of(x, side);
  for (std::size_t i = 0; i < x.size(); ++i)
    weight[i] = weight[i] * (1 - lr * weight_decay) - lr * scale * x[i];
}

}  // namespace fp8opt::test
