// The worked examples of examples/own_optimizer, against their papers' formulas in double precision.
#include <gtest/gtest.h>

#include <cmath>

#include "examples/own_optimizer/ademamix.h"
#include "examples/own_optimizer/lamb.h"
#include "tests/support/backend.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

constexpr std::int64_t kElements = 8192;
constexpr int kOwnSteps = 50;
constexpr Hyperparameters kOwnSettings{.lr = 1e-2, .weight_decay = 0.1, .beta2 = 0.99};

// Adam's bias-corrected moments.
struct Moments {
  double m = 0;
  double v = 0;

  void add(double grad) {
    m += (1 - kOwnSettings.beta1) * (grad - m);
    v += (1 - kOwnSettings.beta2) * (grad * grad - v);
  }
  double mean(int t) const { return m / (1 - std::pow(kOwnSettings.beta1, t)); }
  double root(int t) const { return std::sqrt(v / (1 - std::pow(kOwnSettings.beta2, t))) + kOwnSettings.eps; }
};

// reference(t, gradients, weights) makes a step. The library sees gradients at a loss scale of 8.
template <class Own, class Reference>
double error_against(const Own& own, StatePrecision state, const Reference& reference) {
  const std::vector<float> start = gaussian(kElements, 1, 0.1);
  Model model({{.initial = start, .weight = DType::bf16}}, Context{});
  Config config;
  config.state = state;
  config.loss_scale.initial = 8;
  FP8Optimizer optimizer(model.parameters(), config, own);
  std::vector<double> expected(start.begin(), start.end());
  for (int t = 1; t <= kOwnSteps; ++t) {
    std::vector<float> grads = gaussian(kElements, 1 + t);
    reference(t, grads, expected);
    for (float& grad : grads) grad *= 8;
    model[0].grad.write(grads);
    optimizer.step();
  }
  return displacement_error(start, optimizer.read_master("w"), {expected.begin(), expected.end()});
}

TEST(OwnOptimizer, TheRuleIsAdEMAMix) {
  CPU_ONLY();
  for (const auto& [state, bound] : {std::pair{StatePrecision::fp32, 1e-4}, {StatePrecision::fp8, 0.1}}) {
    std::vector<Moments> moments(kElements);
    std::vector<double> slow(kElements);
    const auto step = [&](int t, const std::vector<float>& grads, std::vector<double>& weights) {
      for (std::int64_t i = 0; i < kElements; ++i) {
        moments[i].add(grads[i]);
        slow[i] += 1e-3 * (grads[i] - slow[i]);
        const double direction = (moments[i].mean(t) + 2 * slow[i]) / moments[i].root(t);
        weights[i] -= kOwnSettings.lr * (direction + kOwnSettings.weight_decay * weights[i]);
      }
    };
    EXPECT_LT(error_against(make_rule(AdEMAMix{}, kOwnSettings), state, step), bound);
  }
}

TEST(OwnOptimizer, TheSubclassIsLamb) {
  CPU_ONLY();
  std::vector<Moments> moments(kElements);
  const auto step = [&](int t, const std::vector<float>& grads, std::vector<double>& weights) {
    std::vector<double> direction(kElements);
    double weight_norm = 0;
    double direction_norm = 0;
    for (std::int64_t i = 0; i < kElements; ++i) {
      moments[i].add(grads[i]);
      direction[i] = moments[i].mean(t) / moments[i].root(t) + kOwnSettings.weight_decay * weights[i];
      weight_norm = std::hypot(weight_norm, weights[i]);
      direction_norm = std::hypot(direction_norm, direction[i]);
    }
    for (std::int64_t i = 0; i < kElements; ++i) {
      weights[i] -= kOwnSettings.lr * weight_norm / direction_norm * direction[i];
    }
  };
  EXPECT_LT(error_against(std::make_shared<Lamb>(kOwnSettings), StatePrecision::fp8, step), 1e-4);
}

}  // namespace
}  // namespace fp8opt::test
