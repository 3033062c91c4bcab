// Compressed state must not lose what fp32 state would keep.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "optimizer/state_layout.h"
#include "tests/runtime/streams.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

using Floats = std::vector<float>;

constexpr std::int64_t kSampleSize = 8192;

Model matrix_of(const Floats& initial, DType weight) {
  Model model{{.initial = initial, .weight = weight}};
  if (initial.size() % 2 == 0) model[0].parameter.shape = {2, std::ssize(initial) / 2};
  return model;
}

class Precision : public testing::TestWithParam<StatePrecision> {
 protected:
  FP8Optimizer start(Config config) {
    config.state = GetParam();
    FP8Optimizer optimizer = model_.optimizer(config);
    EXPECT_LE(optimizer.state_bytes(), 5.03 * kSampleSize) << "the state is not compressed";
    return optimizer;
  }

  static void run(FP8Optimizer& optimizer, int steps) {
    for (int step = 0; step < steps; ++step) optimizer.step();
  }

  Model model_{{.initial = Floats(kSampleSize, 1), .weight = DType::e4m3}};
  TestArray& grad_ = model_[0].grad;
};

TEST_P(Precision, UpdatesBelowTheMastersResolutionAddUp) {
  FP8Optimizer optimizer = start(sgd(1e-4));
  grad_.write(Floats(kSampleSize, 1));
  run(optimizer, 1000);
  EXPECT_NEAR(1 - mean(optimizer.read_master("w")), 0.1, 0.002);
}

TEST_P(Precision, MomentsReachAConstantGradient) {
  Config config;
  config.optimizer.lr = 0;
  config.optimizer.beta1 = 0.99;
  config.optimizer.beta2 = 0.995;
  FP8Optimizer optimizer = start(config);
  grad_.write(Floats(kSampleSize, 1));
  run(optimizer, 1200);
  EXPECT_NEAR(mean(optimizer.read_slot("w", "m")), 1, 0.02);
  EXPECT_NEAR(mean(optimizer.read_slot("w", "v")), 1, 0.02);
}

TEST_P(Precision, MomentumDecaysBesideABusyElement) {
  constexpr double kRate = 0.01;
  Config config;
  config.optimizer.lr = kRate;
  config.optimizer.beta2 = 0.95;
  FP8Optimizer optimizer = start(config);
  Floats gradient(kSampleSize, 1);
  grad_.write(gradient);
  optimizer.step();
  for (std::int64_t i = 0; i < kSampleSize; ++i) gradient[i] = i % 128 == 0 ? 1 : 0;
  grad_.write(gradient);
  run(optimizer, 999);

  double expected = 0;  // about 6.8
  for (int t = 1; t <= 1000; ++t) {
    const double m = 0.1 * std::pow(0.9, t - 1) / (1 - std::pow(0.9, t));
    const double v = 0.05 * std::pow(0.95, t - 1) / (1 - std::pow(0.95, t));
    expected += m / (std::sqrt(v) + 1e-8);
  }
  Floats moved;
  const Floats master = optimizer.read_master("w");
  for (std::int64_t i = 0; i < kSampleSize; ++i) {
    if (gradient[i] == 0) moved.push_back(static_cast<float>((1 - master[i]) / kRate));
  }
  EXPECT_NEAR(mean(moved) / expected, 1, 0.02);
}

TEST_P(Precision, CoupledDecayReachesTheStoredMoments) {
  Config config;
  config.optimizer.type = OptimizerType::adam;
  config.optimizer.weight_decay = 0.1;
  FP8Optimizer optimizer = start(config);
  optimizer.step();
  EXPECT_NEAR(mean(optimizer.read_slot("w", "m")), 0.01, 0.0002);
}

TEST_P(Precision, ZerosStayZeros) {
  model_[0].initial.write(Floats(kSampleSize, 0));
  FP8Optimizer optimizer = start({});
  run(optimizer, 3);
  EXPECT_EQ(model_[0].weight.read(), Floats(kSampleSize, 0));
  EXPECT_EQ(optimizer.read_master("w"), Floats(kSampleSize, 0));
  EXPECT_EQ(optimizer.read_slot("w", "m"), Floats(kSampleSize, 0));
  EXPECT_EQ(optimizer.read_slot("w", "v"), Floats(kSampleSize, 0));
}

TEST_P(Precision, ATinyVarianceIsNeverStoredAsZero) {
  FP8Optimizer optimizer = start({});
  Floats gradient(kSampleSize, 1e-9F);
  for (std::int64_t i = 0; i < kSampleSize; i += 128) gradient[i] = 1;
  grad_.write(gradient);
  optimizer.step();
  for (const float v : optimizer.read_slot("w", "v")) ASSERT_GT(v, 0);
}

TEST_P(Precision, AnUpdateThatOverflowsShowsInTheWeight) {
  FP8Optimizer optimizer = start(sgd(1e30));
  Floats gradient(kSampleSize, 0);
  gradient[200] = 1e15F;
  grad_.write(gradient);
  optimizer.step();
  EXPECT_FALSE(std::isfinite(model_[0].weight.read()[200]));
  EXPECT_FALSE(std::isfinite(optimizer.read_master("w")[200]));
}

INSTANTIATE_TEST_SUITE_P(, Precision,
                         testing::Values(StatePrecision::fp8, StatePrecision::lean, StatePrecision::compact),
                         [](const auto& test) { return std::string(detail::name_of(test.param)); });

TEST(StateBytes, AreThoseOfTheTable) {
  const auto bytes_per_element = [](StatePrecision state, DType weight, std::int64_t size = 12800) {
    Config config;
    config.state = state;
    const Model model = matrix_of(Floats(size, 1), weight);
    return static_cast<double>(model.optimizer(config).state_bytes()) / static_cast<double>(size);
  };
  EXPECT_EQ(bytes_per_element(StatePrecision::fp32, DType::e4m3), 12);
  EXPECT_EQ(bytes_per_element(StatePrecision::fp8, DType::e4m3), 5 + 3 / 128.0);
  EXPECT_EQ(bytes_per_element(StatePrecision::lean, DType::e4m3), 4 + 3 / 128.0);
  EXPECT_EQ(bytes_per_element(StatePrecision::minimal, DType::e4m3), 2 + 2 / 128.0);
  EXPECT_EQ(bytes_per_element(StatePrecision::fp8, DType::bf16), 7 + 2 / 128.0);
  EXPECT_EQ(bytes_per_element(StatePrecision::lean, DType::bf16), 4 + 2 / 128.0);
  EXPECT_EQ(bytes_per_element(StatePrecision::minimal, DType::f16), 2 + 2 / 128.0);
  EXPECT_EQ(bytes_per_element(StatePrecision::fp8, DType::f32), 3 + 2 / 128.0);
  EXPECT_EQ(bytes_per_element(StatePrecision::compact, DType::bf16), 3 + 2 / 128.0);
  EXPECT_EQ(bytes_per_element(StatePrecision::compact, DType::f16), 3 + 2 / 128.0);
  EXPECT_EQ(bytes_per_element(StatePrecision::compact, DType::e4m3), 4 + 3 / 128.0);
  EXPECT_EQ(bytes_per_element(StatePrecision::compact, DType::f32), 2 + 2 / 128.0);
  EXPECT_EQ(bytes_per_element(StatePrecision::minimal, DType::e4m3, 4095), 12);
}

TEST(Minimal, SmallUpdatesMoveAWeightThatIsItsOwnMasterWithoutBias) {
  for (const DType dtype : {DType::bf16, DType::f16, DType::e4m3}) {
    Config config = sgd(1e-3);
    config.state = StatePrecision::minimal;
    Model model = matrix_of(Floats(kSampleSize, 1), dtype);
    FP8Optimizer optimizer = model.optimizer(config);
    model[0].grad.write(Floats(kSampleSize, 1));
    for (int step = 0; step < 400; ++step) optimizer.step();
    EXPECT_NEAR(1 - mean(model[0].weight.read()), 0.4, 0.008);
  }
}

TEST(Minimal, TheScaleKeepsAheadOfAGrowingWeight) {
  Config config = sgd(1);
  config.state = StatePrecision::minimal;
  Model model = matrix_of(Floats(kSampleSize, 1), DType::e4m3);
  FP8Optimizer optimizer = model.optimizer(config);
  for (int step = 0; step < 12; ++step) {
    model[0].grad.write(Floats(kSampleSize, -std::ldexp(1.0F, step)));
    optimizer.step();
  }
  EXPECT_EQ(model[0].weight.read(), Floats(kSampleSize, 4096));
}

TEST_P(Precision, FollowsFp32AdamWOnFourStreams) {
  const double bound = GetParam() == StatePrecision::compact ? 0.05
                       : GetParam() == StatePrecision::fp8   ? 0.10
                                                             : 0.12;
  EXPECT_LT(stream_error(GetParam(), {}), bound);
  EXPECT_LT(stream_error(GetParam(), {.rate_at = constant_rate(1e-5)}), bound);
  EXPECT_LT(stream_error(GetParam(), {.spread = 1.5}), bound);
  EXPECT_LT(stream_error(GetParam(), {.spread = 1.5, .factor_at = one_in_fifty, .beta2 = 0.95}), bound);
}

// Stochastic rounding alone random-walks to an error of 0.25 here.
TEST(Minimal, FidelityComesCloseToLeansWithErrorFeedback) {
  EXPECT_LT(stream_error(StatePrecision::minimal, {}), 0.12);
}

// A weight that rounds up at a tiny rate owes a whole step of its format. A jump of the rate multiplies it.
TEST(Minimal, AJumpOfTheRateFlingsNoWeightAway) {
  constexpr int kSteps = 10;
  constexpr double kRate = 1e-3;
  for (const double first_rate : {1e-8, 1e-5}) {
    Config config;
    config.state = StatePrecision::minimal;
    config.optimizer.lr = first_rate;
    Model model = matrix_of(Floats(kSampleSize, 0x1p-6F), DType::e4m3);
    FP8Optimizer optimizer = model.optimizer(config);
    model[0].grad.write(Floats(kSampleSize, 1));
    for (int step = 0; step < (first_rate < 1e-6 ? 40 : 4); ++step) optimizer.step();
    ASSERT_LT(std::ranges::min(model[0].weight.read()), 0x1p-6F);
    optimizer.set_lr(kRate);
    for (int step = 0; step < kSteps; ++step) optimizer.step();
    // Adam moves it by the rate at most, and E4M3's step there is 2^-10.
    for (const float weight : model[0].weight.read()) ASSERT_NEAR(weight, 0x1p-6, kSteps * kRate + 0x1p-8);
  }
}

// Under a constant gradient each step of Adam moves a weight by its rate. Returns the movements over that.
Floats movements_under(int steps, DType weight, const std::function<double(int step)>& rate_at) {
  Model model = matrix_of(Floats(kSampleSize, 0x1p-6F), weight);
  FP8Optimizer optimizer = model.optimizer({.state = StatePrecision::minimal});
  model[0].grad.write(Floats(kSampleSize, -1));
  double ideal = 0;
  for (int step = 0; step < steps; ++step) {
    optimizer.set_lr(rate_at(step));
    optimizer.step();
    ideal += rate_at(step);
  }
  Floats movements = model[0].weight.read();
  for (float& moved : movements) moved = static_cast<float>((moved - 0x1p-6) / ideal);
  return movements;
}

TEST(Minimal, ARateThatJittersOrDipsCostsNoMovement) {
  constexpr int kSteps = 100;
  const Floats chance = uniform(kSteps, 1);
  const auto mean_under = [](const std::function<double(int)>& factor_at) {
    return mean(movements_under(kSteps, DType::bf16, [&](int step) { return 1e-4 * factor_at(step); }));
  };
  EXPECT_NEAR(mean_under([&](int step) { return 0.8 + 0.4 * chance[step]; }), 1, 0.01);
  EXPECT_NEAR(mean_under([&](int step) { return 0.7 + 0.6 * chance[step]; }), 1, 0.01);
  EXPECT_NEAR(mean_under([](int step) { return step % 2 == 0 ? 0.8 : 1.2; }), 1, 0.01);
  EXPECT_NEAR(mean_under([](int step) { return step % 10 == 5 ? 0 : 1; }), 1, 0.01);
}

// No single step of this ramp is a jump, but it ends at a hundred times the rate that the errors were fed at.
TEST(Minimal, ASteepRampOfTheRateFlingsNoWeightAway) {
  const Floats movements = movements_under(
      75, DType::e4m3, [](int step) { return 1e-5 * std::pow(1.2, std::clamp(step - 40, 0, 25)); });
  EXPECT_LT(std::ranges::max(movements), 1.25);
  EXPECT_GE(std::ranges::min(movements), 0);
}

TEST_P(Precision, AnOverflowedMomentShowsInEveryBlockAlike) {
  Config config;
  config.state = GetParam();
  config.optimizer.type = OptimizerType::adagrad;
  Model model{{.initial = Floats(4096 + 2, 1)}};
  Floats gradient(4096 + 2);
  gradient[0] = gradient[4096] = 8e17F;  // its square overflows after 532 steps
  model[0].grad.write(gradient);
  FP8Optimizer optimizer = model.optimizer(config);
  for (int step = 0; step < 800; ++step) optimizer.step();
  const Floats weights = model[0].weight.read();
  EXPECT_TRUE(std::isnan(weights[1]));
  EXPECT_TRUE(std::isnan(weights[4097]));
}

}  // namespace
}  // namespace fp8opt::test
