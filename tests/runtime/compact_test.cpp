// The compact state against AdamW's own mathematics.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "tests/runtime/streams.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

constexpr std::int64_t kCompactSize = 8192;
constexpr double kCompactBound = 0.05;

double compact_error(GradientStream stream) {
  stream.weight = DType::bf16;
  return stream_error(StatePrecision::compact, stream);
}

TEST(CompactPrecision, HoldsSmallStepsBesideSixteenBits) {
  CPU_ONLY();
  EXPECT_LT(compact_error({.rate_at = constant_rate(1e-6)}), kCompactBound);
  EXPECT_LT(compact_error({.starts_at_one = true, .rate_at = constant_rate(1e-4)}), kCompactBound);
  // FP16 has three more bits.
  EXPECT_LT(stream_error(StatePrecision::compact,
                         {.weight = DType::f16, .starts_at_one = true, .rate_at = constant_rate(1e-5)}),
            kCompactBound);
}

TEST(CompactPrecision, HoldsGradientsFarApart) {
  CPU_ONLY();
  EXPECT_LT(compact_error({.factor_at = [](int, std::int64_t i, float) { return i % 128 == 0 ? 1e8F : 1; }}),
            kCompactBound);
  // All are near eps, and most below it.
  EXPECT_LT(compact_error({.spread = 1.5, .factor_at = [](int, std::int64_t, float) { return 3e-6F; }}),
            kCompactBound);
}

TEST(CompactPrecision, HoldsGradientsThatComeAndGo) {
  CPU_ONLY();
  const auto in_turns = [](int step, std::int64_t i, float) {
    return (step + 7 * i) / 100 % 2 == 0 ? 1.0F : 0;
  };
  EXPECT_LT(compact_error({.factor_at = in_turns, .beta2 = 0.95}), kCompactBound);
  EXPECT_LT(compact_error({.factor_at = in_turns}), kCompactBound);
}

TEST(CompactPrecision, HoldsThroughRestartsAndPauses) {
  CPU_ONLY();
  const auto restarts = [](int step) { return 5e-4 * (1 + std::cos(std::numbers::pi * (step % 100) / 100)); };
  EXPECT_LT(compact_error({.rate_at = restarts}), kCompactBound);
  EXPECT_LT(compact_error({.rate_at = [](int step) { return step / 50 % 2 == 0 ? 1e-3 : 0; }}),
            kCompactBound);
}

TEST(CompactPrecision, HoldsWithoutMomentumAndFollowsADriftWithMuch) {
  CPU_ONLY();
  EXPECT_LT(compact_error({.beta1 = 0}), kCompactBound);
  const GradientStream slow{.weight = DType::bf16, .beta1 = 0.99};
  EXPECT_LT(compact_error(slow), stream_error(StatePrecision::fp8, slow));
}

TEST(Compact, ARateOfZeroMovesNothing) {
  for (const DType weight : {DType::f32, DType::bf16, DType::f16, DType::e4m3}) {
    Model model{{.initial = gaussian(kCompactSize, 1, 0.02), .weight = weight}};
    FP8Optimizer optimizer =
        model.optimizer({.optimizer = {{.lr = 1e-3, .weight_decay = 0.1}}, .state = StatePrecision::compact});
    model[0].grad.write(gaussian(kCompactSize, 2));
    optimizer.step();
    const std::vector<Bytes> before = model.snapshot(optimizer);
    optimizer.set_lr(0);
    for (int step = 0; step < 5; ++step) optimizer.step();
    EXPECT_TRUE(model.snapshot(optimizer) == before) << static_cast<int>(weight);
  }
}

// With no bias correction and a constant v, a gradient g moves a weight by lr * g / sqrt(v) in the end,
// however m is rounded on the way. The slowly falling v and the root's own rounding leave under a thousandth.
TEST(Compact, TheRoundingsOfTheDirectionCancel) {
  constexpr double kRate = 1e-3;
  constexpr double kSecondBeta = 1 - 1e-6;
  Model model{{.initial = std::vector<float>(kCompactSize, 0)}};
  Config config{.optimizer = {{.lr = kRate, .beta2 = kSecondBeta, .eps = 1e-20}},
                .state = StatePrecision::compact};
  config.optimizer.bias_correction = false;
  FP8Optimizer optimizer = model.optimizer(config);
  const std::vector<float> gradient = gaussian(kCompactSize, 1);
  model[0].grad.write(gradient);
  optimizer.step();
  const std::vector<float> v = optimizer.read_slot("w", "v");
  model[0].grad.write(std::vector<float>(kCompactSize, 0));
  for (int step = 0; step < 150; ++step) optimizer.step();

  std::vector<float> expected(kCompactSize);
  for (std::int64_t i = 0; i < kCompactSize; ++i)
    expected[i] = static_cast<float>(-kRate * gradient[i] / std::sqrt(v[i]));
  EXPECT_LT(displacement_error(std::vector<float>(kCompactSize, 0), optimizer.read_master("w"), expected),
            1e-3);
}

// An element whose root is held at its block's floor must still lose its momentum, also where beta1 exceeds
// the root of beta2.
TEST(Compact, ARaisedRootDoesNotKeepAMomentumAlive) {
  Model model{{.initial = std::vector<float>(kCompactSize, 0)}};
  FP8Optimizer optimizer =
      model.optimizer({.optimizer = {{.beta2 = 0.5, .eps = 1e-20}}, .state = StatePrecision::compact});
  std::vector<float> gradient(kCompactSize, 1e-9F);
  for (int step = 0; step < 300; ++step) {
    for (std::int64_t i = 0; i < kCompactSize; ++i)
      gradient[i] = i % 128 == 0 ? 1 : step == 0 ? gradient[i] : 0;
    model[0].grad.write(gradient);
    optimizer.step();
  }
  const std::vector<float> m = optimizer.read_slot("w", "m");
  for (std::int64_t i = 0; i < kCompactSize; ++i) ASSERT_EQ(m[i] != 0, i % 128 == 0) << i;
}

}  // namespace
}  // namespace fp8opt::test
