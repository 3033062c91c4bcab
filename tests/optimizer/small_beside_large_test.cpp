// Where a block's scale leaves an element too little range, its steps must come out too small, not too large.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>

#include "examples/own_optimizer/ademamix.h"
#include "tests/checkpoint/scratch.h"
#include "tests/support/backend.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

using Floats = std::vector<float>;

// The first element of each block is the large one. The others are 1, 10^-0.5, ... or 10^-8 times its size.
constexpr int kSpreads = 17;
constexpr int kPerSpread = 2 * 128;
constexpr int kSpreadSize = kSpreads * kPerSpread;
constexpr int kSpreadsInRange = 7;  // down to 10^-3
constexpr int kWindow = 500;

bool is_large(int index) { return index % 128 == 0; }

Floats element_sizes() {
  Floats sizes(kSpreadSize);
  for (int i = 0; i < kSpreadSize; ++i) {
    const int spread = is_large(i) ? 0 : i / kPerSpread;
    sizes[i] = std::pow(10.0F, -0.5F * static_cast<float>(spread));
  }
  return sizes;
}

struct Contender {
  std::string name;
  OptimizerConfig settings;
  std::optional<Rule> rule{};
};

// Its weights start at zero, and its gradient is the caller's.
class SpreadRun {
 public:
  SpreadRun(const Contender& contender, StatePrecision state, DType weight, const Floats& gradient)
      : weight_({kSpreads, kPerSpread}, weight), optimizer_(start(contender, state, gradient)) {}

  void step() { optimizer_.step(); }

  // How far the small elements of each spread have moved since the last call.
  std::vector<double> distances() {
    const Floats master = optimizer_.read_master("w");
    std::vector<double> all(kSpreads);
    for (int i = 0; i < kSpreadSize; ++i) {
      if (!is_large(i)) all[i / kPerSpread] = std::hypot(all[i / kPerSpread], double{master[i]} - last_[i]);
    }
    last_ = master;
    return all;
  }

 private:
  FP8Optimizer start(const Contender& contender, StatePrecision state, const Floats& gradient) {
    const std::vector<Parameter> parameters{
        {"w", weight_.shape(), weight_.view(), {gradient.data(), DType::f32}, {last_.data(), DType::f32}}};
    const Config config{.optimizer = contender.settings, .state = state};
    if (contender.rule) return {parameters, config, *contender.rule, {.threads = 1}};
    return {parameters, config, Context{.threads = 1}};
  }

  Floats last_ = Floats(kSpreadSize);
  ScalingTensor weight_;
  FP8Optimizer optimizer_;
};

// An element's gradient over its size, from Gaussian noise.
using Pattern = std::function<float(float noise, int step, bool large)>;

struct Trial {
  std::vector<Contender> contenders;
  std::vector<StatePrecision> states{StatePrecision::fp8, StatePrecision::lean, StatePrecision::compact};
  DType weight = DType::f32;
  int steps = 3 * kWindow;
  int window = kWindow;
  int steps_per_gradient = 1;
};

void expect_bounded(const std::vector<double>& moved, const std::vector<double>& in_fp32) {
  for (int spread = 0; spread < kSpreads; ++spread) {
    EXPECT_LE(moved[spread], 1.25 * in_fp32[spread]) << "at 10^" << -0.5 * spread;
    if (spread >= kSpreadsInRange) continue;
    EXPECT_GE(moved[spread], 0.8 * in_fp32[spread]) << "at 10^" << -0.5 * spread;
  }
}

void compare_with_fp32(const Trial& trial, const Pattern& pattern) {
  const Floats sizes = element_sizes();
  const Floats noise = gaussian(std::int64_t{33} * kSpreadSize, 1);
  const Floats offsets = uniform(trial.steps, 2);
  Floats gradient(kSpreadSize);
  std::deque<SpreadRun> runs;
  for (const Contender& contender : trial.contenders) {
    runs.emplace_back(contender, StatePrecision::fp32, trial.weight, gradient);
    for (const StatePrecision state : trial.states)
      runs.emplace_back(contender, state, trial.weight, gradient);
  }
  for (int step = 0; step < trial.steps; ++step) {
    const float* drawn = noise.data() + static_cast<int>(offsets[step] * 32 * kSpreadSize);
    for (int i = 0; step % trial.steps_per_gradient == 0 && i < kSpreadSize; ++i)
      gradient[i] = sizes[i] * pattern(drawn[i], step, is_large(i));
    for (SpreadRun& run : runs) run.step();
    if ((step + 1) % trial.window != 0) continue;
    auto run = runs.begin();
    for (const Contender& contender : trial.contenders) {
      const std::vector<double> in_fp32 = (run++)->distances();
      for (const StatePrecision state : trial.states) {
        SCOPED_TRACE(testing::Message() << contender.name << ", state " << int(state) << ", step " << step);
        expect_bounded((run++)->distances(), in_fp32);
      }
    }
  }
}

Trial every_optimizer() {
  return {{{"AdamW at 0.95", {{.beta2 = 0.95}}},
           {"AdamW at 0.9999", {{.beta2 = 0.9999}}},
           {"Adam", {{}, OptimizerType::adam}},
           {"SGD", {{}, OptimizerType::sgd, true, 0.9}},
           {"Nesterov", {{}, OptimizerType::sgd, true, 0.9, true}},
           {"Lion", {{.beta2 = 0.99}, OptimizerType::lion}},
           {"Adagrad", {{}, OptimizerType::adagrad}},
           {"a user's rule", {}, make_rule(AdEMAMix{})}}};
}

float constant_pattern(float /*noise*/, int /*step*/, bool /*large*/) { return 1; }
float noisy_pattern(float noise, int /*step*/, bool /*large*/) { return noise; }

TEST(SmallBesideLarge, UnderConstantGradients) {
  CPU_ONLY();
  compare_with_fp32(every_optimizer(), constant_pattern);
}

TEST(SmallBesideLarge, UnderNoisyGradients) {
  CPU_ONLY();
  compare_with_fp32(every_optimizer(), noisy_pattern);
}

TEST(SmallBesideLarge, UnderSparseGradients) {
  CPU_ONLY();
  compare_with_fp32(every_optimizer(),
                    [](float noise, int, bool) { return std::abs(noise) > 2 ? noise : 0; });
}

TEST(SmallBesideLarge, UnderDecayingGradients) {
  CPU_ONLY();
  compare_with_fp32(every_optimizer(), [](float noise, int step, bool) {
    return (0.2F + noise) * std::exp2(static_cast<float>(-step) / 150);
  });
}

TEST(SmallBesideLarge, WhileTheBlocksScaleRisesAndFalls) {
  CPU_ONLY();
  compare_with_fp32(every_optimizer(), [](float noise, int step, bool large) {
    return large && step / 350 % 2 == 1 ? 1e-4F * noise : noise;
  });
}

TEST(SmallBesideLarge, WithNarrowWeights) {
  CPU_ONLY();
  for (const DType weight : {DType::bf16, DType::f16, DType::e4m3}) {
    compare_with_fp32({.contenders = {{"AdamW", {}}},
                       .states = {StatePrecision::fp8, StatePrecision::lean, StatePrecision::minimal,
                                  StatePrecision::compact},
                       .weight = weight},
                      noisy_pattern);
  }
}

TEST(SmallBesideLarge, Over50000Steps) {
  CPU_ONLY();
  compare_with_fp32({.contenders = {{"AdamW", {{.beta2 = 0.9999}}}},
                     .steps = 50000,
                     .window = 10000,
                     .steps_per_gradient = 50},
                    noisy_pattern);
}

// Rounding to three mantissa bits is off by a sixteenth at most.
TEST(SmallBesideLarge, ALoadNeitherRaisesAMomentumNorLowersAVariance) {
  const Scratch scratch;
  Model model{{.initial = Floats(kSpreadSize)}};
  Floats gradient = gaussian(kSpreadSize, 3);
  std::ranges::transform(gradient, element_sizes(), gradient.begin(), std::multiplies());
  model[0].grad.write(gradient);
  FP8Optimizer exact = model.optimizer({.state = StatePrecision::fp32});
  exact.step();
  exact.save(scratch / "fp32");
  const Floats exact_m = exact.read_slot("w", "m");
  const Floats exact_v = exact.read_slot("w", "v");
  for (const StatePrecision state : {StatePrecision::fp8, StatePrecision::lean}) {
    FP8Optimizer loaded = model.optimizer({.state = state});
    loaded.load(scratch / "fp32");
    const Floats m = loaded.read_slot("w", "m");
    const Floats v = loaded.read_slot("w", "v");
    for (int i = 0; i < kSpreadSize; ++i) {
      ASSERT_LE(std::abs(m[i]), std::abs(exact_m[i]) * (1 + 0x1p-4)) << i;
      ASSERT_GE(v[i], exact_v[i] * (1 - 0x1p-4)) << i;
    }
  }
}

// Only moments give up their subnormals. The mean of 8128 draws of 0 or 4 has a deviation of 0.02.
TEST(SmallBesideLarge, AStochasticCastStaysUnbiased) {
  Floats values(8192, 0x1p-11F);
  for (int i = 0; i < std::ssize(values); i += 128) values[i] = 448;
  Model model{{.initial = values}};
  ScalingTensor tensor({8192}, DType::e4m3, Scaling::flat_128, test_context());
  tensor.cast_from(model[0].initial.view(), {.stochastic_seed = 1});
  Floats small = tensor.read();
  std::erase(small, 448);
  EXPECT_NEAR(mean(small) / 0x1p-11, 1, 0.08);
}

}  // namespace
}  // namespace fp8opt::test
