#include <gtest/gtest.h>

#include <cmath>
#include <fstream>
#include <iterator>
#include <sstream>

#include "tests/support/data.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

using Floats = std::vector<float>;

// These mirror tools/dev/record_pytorch_optimizers.py.
constexpr int kSize = 48;
constexpr int kRecordedSteps = 200;

Floats centred(std::uint64_t seed, float scale = 1) {
  Floats values = uniform(kSize, seed);
  for (float& value : values) value = (value - 0.5F) * scale;
  return values;
}

Floats gradient_at(int step) {
  Floats values = centred(step + 1);
  const Floats drift = centred(1, 0.5);
  for (int i = 0; i < kSize; ++i) values[i] = (values[i] + drift[i]) * (step % 3 == 0 ? 1 : 0.25F);
  return values;
}

struct Outcome {
  int clipped_steps = 0;
  Floats weights;
};

Outcome recorded(const std::string& wanted) {
  std::ifstream file(data_path("pytorch_optimizers.txt"));
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string name;
    int clipped_steps = 0;
    if (words >> name >> clipped_steps && name == wanted) {
      return {clipped_steps, {std::istream_iterator<float>(words), {}}};
    }
  }
  throw std::runtime_error("no recording of " + wanted);
}

Outcome train(const OptimizerConfig& settings, double clipping) {
  Config config;
  config.optimizer = settings;
  config.state = StatePrecision::fp32;
  config.gradient_clipping = clipping;
  config.loss_scale.initial = 1024;
  Model model{{.initial = centred(0, 0.125), .weight = DType::bf16}};
  FP8Optimizer optimizer = model.optimizer(config);
  Outcome outcome;
  for (int step = 1; step <= kRecordedSteps; ++step) {
    Floats gradient = gradient_at(step);
    for (float& value : gradient) value *= 1024;
    model[0].grad.write(gradient);
    optimizer.step();
    outcome.clipped_steps += optimizer.last_step().clip_factor < 1 ? 1 : 0;
  }
  outcome.weights = optimizer.read_master("w");
  return outcome;
}

TEST(BuiltIn, FollowsPyTorch) {
  const Hyperparameters common{.lr = 1e-3, .weight_decay = 0.1};
  const std::vector<std::pair<std::string, OptimizerConfig>> cases{
      {"adamw", {common, OptimizerType::adamw}},
      {"adam", {{1e-3, 0.1, 0.8, 0.95}, OptimizerType::adam}},
      {"sgd", {common, OptimizerType::sgd}},
      {"momentum", {common, OptimizerType::sgd, true, 0.9}},
      {"nesterov", {common, OptimizerType::sgd, true, 0.9, true}},
      {"adagrad", {{.lr = 1e-3, .weight_decay = 0.1, .eps = 1e-10}, OptimizerType::adagrad}}};
  for (const auto& [name, settings] : cases) {
    const Outcome expected = recorded(name);
    const Outcome actual = train(settings, 1);
    EXPECT_GT(expected.clipped_steps, 0);
    EXPECT_LT(expected.clipped_steps, kRecordedSteps);
    EXPECT_EQ(actual.clipped_steps, expected.clipped_steps) << name;
    const double error = displacement_error(centred(0, 0.125), actual.weights, expected.weights);
    EXPECT_LT(error, 1e-4) << name;
    RecordProperty(name, testing::PrintToString(error));
  }
}

// Chen et al., "Symbolic Discovery of Optimization Algorithms".
TEST(BuiltIn, LionFollowsItsPublishedRule) {
  const Floats start = centred(0, 0.125);
  std::vector<double> w(start.begin(), start.end());
  std::vector<double> m(kSize);
  for (int step = 1; step <= kRecordedSteps; ++step) {
    const Floats g = gradient_at(step);
    for (int i = 0; i < kSize; ++i) {
      w[i] -= 1e-3 * (std::copysign(1, 0.9 * m[i] + 0.1 * g[i]) + 0.1 * w[i]);
      m[i] = 0.99 * m[i] + 0.01 * g[i];
    }
  }
  const Outcome actual = train({{1e-3, 0.1, 0.9, 0.99}, OptimizerType::lion}, 0);
  EXPECT_LT(displacement_error(start, actual.weights, {w.begin(), w.end()}), 1e-4);
}

TEST(BuiltIn, LionDoesNotMoveWithoutASign) {
  Config config;
  config.optimizer.type = OptimizerType::lion;
  Model model{{.initial = {1}}};
  model.optimizer(config).step();
  EXPECT_EQ(model[0].weight.read(), Floats{1});
}

TEST(BuiltIn, AdamCanLeaveItsBiasUncorrected) {
  Config config;
  config.optimizer.lr = 1;
  config.optimizer.bias_correction = false;
  Model model{{.initial = {0}}};
  model[0].grad.write({1});
  model.optimizer(config).step();
  EXPECT_NEAR(model[0].weight.read()[0], -0.1 / std::sqrt(0.001), 2e-6);
}

}  // namespace
}  // namespace fp8opt::test
