// Muon for one matrix in float64, as Keller Jordan's note and torch.optim.Muon define it.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace fp8opt::test {

struct ReferenceMuon {
  std::int64_t rows;
  std::int64_t cols;
  std::vector<double> weight;
  double lr = 0.02;
  double weight_decay = 0;
  double scale = 1;
  double momentum = 0.95;
  bool nesterov = true;
  std::vector<std::array<double, 3>> coefficients{5, {3.4445, -4.7750, 2.0315}};
  std::vector<double> m = std::vector<double>(weight.size());

  // The gradient is multiplied by the factor.
  void step(const std::vector<float>& gradient, double factor = 1);
  std::vector<float> weights() const { return {weight.begin(), weight.end()}; }
};

}  // namespace fp8opt::test
