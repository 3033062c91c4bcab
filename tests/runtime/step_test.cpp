// Overflow, norm, clipping, and the calls around a step.
#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>
#include <thread>

#include "tests/support/backend.h"
#include "tests/support/errors.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

using Floats = std::vector<float>;

double norm_of(const Floats& gradient, DType dtype = DType::f32) {
  Model model{{.initial = Floats(gradient.size(), 0), .grad = dtype}};
  FP8Optimizer optimizer = model.optimizer(sgd(0));
  model[0].grad.write(gradient);
  optimizer.measure();
  return optimizer.measured().grad_norm;
}

double norm_in_double(const Floats& values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum);
}

TEST(Overflow, AnyNonFiniteCodeAnywhereSkipsTheStep) {
  constexpr std::int64_t kSize = 4096 + 128 + 5;
  const std::vector<std::pair<DType, std::vector<std::uint32_t>>> cases{
      {DType::f32, {0x7F800000, 0xFF800000, 0x7FC00000, 0xFF800001}},
      {DType::f16, {0x7C00, 0xFC00, 0x7C01}},
      {DType::bf16, {0x7F80, 0xFF80, 0xFFFF}},
      {DType::e4m3, {0x7F, 0xFF}},
      {DType::e5m2, {0x7C, 0xFC, 0x7F, 0xFF}}};
  for (const auto& [dtype, codes] : cases) {
    Model model{{.initial = gaussian(kSize, 1), .weight = DType::e4m3, .grad = dtype}};
    FP8Optimizer optimizer = model.optimizer({});
    model[0].grad.write(gaussian(kSize, 2));
    optimizer.step();
    const auto before = model.snapshot(optimizer, {"m", "v"});
    for (const std::uint32_t code : codes) {
      for (const std::int64_t index : {std::int64_t{0}, std::int64_t{2047}, kSize - 4, kSize - 1}) {
        model[0].grad.write_code(index, code);
        optimizer.step();
        EXPECT_EQ(optimizer.last_step().skip_reason, SkipReason::overflow) << code << " at " << index;
        model[0].grad.write_code(index, 0);
      }
    }
    EXPECT_EQ(model.snapshot(optimizer, {"m", "v"}), before);
    EXPECT_EQ(optimizer.counts("w").updates, 1);
  }
}

TEST(Overflow, ANonFiniteGradientScaleSkipsTheStep) {
  for (const float code_value : {0.0F, 1.0F}) {
    Model model{{.initial = Floats(300, 1), .grad = DType::e4m3}};
    FP8Optimizer optimizer = model.optimizer({});
    model[0].grad.write(Floats(300, code_value));
    for (const float scale_inv : {INFINITY, NAN}) {
      model[0].grad.write_scale_inv(scale_inv);
      optimizer.step();
      EXPECT_TRUE(optimizer.last_step().skipped);
    }
  }
}

TEST(Overflow, CountsEachParameterAndNamesTheFirst) {
  Model model{{.name = "a", .initial = {0}}, {.name = "b", .initial = {0}}, {.name = "c", .initial = {0}}};
  FP8Optimizer optimizer = model.optimizer({});
  model[2].grad.write({NAN});
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().overflow_parameter, "c");
  model[1].grad.write({NAN});
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().overflow_parameter, "b");
  EXPECT_EQ(optimizer.counts("a").overflows, 0);
  EXPECT_EQ(optimizer.counts("b").overflows, 1);
  EXPECT_EQ(optimizer.counts("c").overflows, 2);
}

TEST(Norm, MatchesDoubleArithmeticInEveryFormat) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2}) {
    Model model{{.name = "a", .initial = Floats(40000, 0), .grad = dtype},
                {.name = "b", .initial = Floats(77, 0)}};
    FP8Optimizer optimizer = model.optimizer(sgd(0));
    model[0].grad.write(gaussian(40000, 1), 0.013F);
    model[1].grad.write(gaussian(77, 2, 20));
    optimizer.step();
    const double expected =
        std::hypot(norm_in_double(model[0].grad.read()), norm_in_double(model[1].grad.read()));
    EXPECT_NEAR(optimizer.last_step().grad_norm / expected, 1, 1e-7);
  }
}

TEST(Norm, IsAccurateOverTheWholeRangeOfFloats) {
  for (int exponent = -149; exponent < 126; exponent += 3) {
    Floats gradient = gaussian(256, 1, std::ldexp(1.0, exponent));
    gradient[0] = std::ldexp(1.0F, exponent);
    EXPECT_NEAR(norm_of(gradient) / norm_in_double(gradient), 1, 3e-7) << exponent;
  }
  EXPECT_NEAR(norm_of(Floats(1024, FLT_MAX)) / (32.0 * FLT_MAX), 1, 3e-7);
  EXPECT_EQ(norm_of(Floats(1024, 0)), 0);
  for (const int position : {0, 517, 1023}) {
    Floats among_zeros(1024, 0);
    among_zeros[position] = 0x1p-100F;  // its square is 0 in fp32
    EXPECT_EQ(norm_of(among_zeros), 0x1p-100);
  }
}

TEST(Norm, SeparatesDenseAndExpertParts) {
  Model model{
      {.name = "dense", .initial = {0}}, {.name = "up", .initial = {0}}, {.name = "up", .initial = {0}}};
  model[1].parameter.expert = 0;
  model[2].parameter.expert = 1;
  FP8Optimizer optimizer = model.optimizer(sgd(1));
  model[0].grad.write({3});
  model[1].grad.write({4});
  model[2].grad.write({12});
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().grad_norm, 13);
  EXPECT_EQ(optimizer.last_step().dense_norm, 3);
  EXPECT_EQ(optimizer.last_step().expert_norm, std::sqrt(160.0));
  EXPECT_EQ(optimizer.read_master("up", 1), Floats{-12});
  EXPECT_TRUE(throws_naming([&] { optimizer.read_master("up"); }, {"2 experts", "'up'"}));
}

TEST(Clipping, HandlesANormWhoseSquareOverflowsFloat) {
  Config config = sgd(1);
  config.gradient_clipping = 1;
  Model model{{.initial = {0, 0}}};
  FP8Optimizer optimizer = model.optimizer(config);
  model[0].grad.write({3e19F, 4e19F});
  optimizer.step();
  EXPECT_NEAR(optimizer.last_step().grad_norm / 5e19, 1, 1e-7);
  EXPECT_FLOAT_EQ(model[0].weight.read()[0], -0.6F);
  EXPECT_FLOAT_EQ(model[0].weight.read()[1], -0.8F);
}

TEST(Clipping, ActsOnTheUnscaledNormAndOnlyAboveTheLimit) {
  Config config = sgd(1);
  config.gradient_clipping = 10;
  config.loss_scale.initial = 1024;
  Model model{{.initial = {0, 0}}};
  FP8Optimizer optimizer = model.optimizer(config);
  model[0].grad.write({3 * 1024, 4 * 1024});
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().clip_factor, 1);
  EXPECT_EQ(model[0].weight.read(), (Floats{-3, -4}));
  model[0].grad.write({12 * 1024, 16 * 1024});
  optimizer.step();
  EXPECT_DOUBLE_EQ(optimizer.last_step().clip_factor, 10 / (20 + 1e-6));
  EXPECT_FLOAT_EQ(model[0].weight.read()[1], -12);
  EXPECT_EQ(model[0].grad.read(), (Floats{12 * 1024, 16 * 1024}));
}

TEST(Clipping, WithoutItAHugeNormIsSkippedAndReported) {
  Config config;
  config.loss_scale = {.dynamic = true, .initial = 2, .hysteresis = 1};
  Model model{{.initial = {1}}};
  FP8Optimizer optimizer = model.optimizer(config);
  model[0].grad.write({0x1p62F});
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().skip_reason, SkipReason::norm_too_large);
  EXPECT_EQ(optimizer.loss_scale(), 2);
  model[0].grad.write({0x1p61F});
  optimizer.step();
  EXPECT_FLOAT_EQ(model[0].weight.read()[0], 0.999F);
}

TEST(Measure, CommitsNothingAndAllowsAVeto) {
  Config config = sgd(1);
  config.loss_scale = {.dynamic = true, .initial = 4, .window = 1, .hysteresis = 1};
  Model model{{.initial = {0}}};
  FP8Optimizer optimizer = model.optimizer(config);
  model[0].grad.write({NAN});
  optimizer.measure();
  EXPECT_TRUE(optimizer.measured().skipped);
  model[0].grad.write({8});
  optimizer.measure();
  EXPECT_EQ(optimizer.measured().grad_norm, 2);
  EXPECT_EQ(optimizer.last_step().step, 0);

  optimizer.skip();
  EXPECT_EQ(optimizer.last_step().skip_reason, SkipReason::vetoed);
  EXPECT_EQ(optimizer.last_step().grad_norm, 2);
  EXPECT_EQ(optimizer.loss_scale(), 4);
  EXPECT_EQ(optimizer.counts("w").overflows, 0);
  EXPECT_EQ(model[0].weight.read(), Floats{0});

  model[0].grad.write({INFINITY});
  optimizer.measure();
  optimizer.skip();
  EXPECT_EQ(optimizer.last_step().skip_reason, SkipReason::overflow);
  EXPECT_EQ(optimizer.loss_scale(), 2);
}

TEST(Measure, CallsOutOfOrderAreErrors) {
  Model model{{.initial = {0}}};
  FP8Optimizer optimizer = model.optimizer({});
  EXPECT_TRUE(throws_naming([&] { optimizer.apply(); }, {"apply", "measure"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.skip(); }, {"skip", "measure"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.measured(); }, {"measured"}));
  optimizer.measure();
  EXPECT_TRUE(throws_naming([&] { optimizer.set_grad("w", {}); }, {"set_grad"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.zero_grad(); }, {"zero_grad"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.set_loss_scale(2); }, {"set_loss_scale"}));
  optimizer.apply();
  EXPECT_TRUE(throws_naming([&] { optimizer.apply(); }, {"apply"}));
}

TEST(Threads, AStepRunsOnALentPoolHoweverManyCallsItMakes) {
  CPU_ONLY();
  for (const int calls : {1, 3, 5}) {
    int passes = 0;
    Context context{.threads = 3};
    context.run_on_threads = [&](int threads, const std::function<void()>& work) {
      EXPECT_EQ(threads, 3);
      ++passes;
      std::vector<std::jthread> pool(calls);
      for (std::jthread& thread : pool) thread = std::jthread(work);
    };
    constexpr int kSize = 512 * 512;
    Model model({{.name = "w", .initial = Floats(kSize, 1)}}, context);
    FP8Optimizer optimizer = model.optimizer(sgd(0.25));
    model[0].grad.write(Floats(kSize, 2));
    passes = 0;
    optimizer.step();
    EXPECT_EQ(passes, 2);
    EXPECT_EQ(optimizer.last_step().grad_norm, 1024);
    EXPECT_EQ(model[0].weight.read(), Floats(kSize, 0.5));
  }
}

TEST(History, KeepsTheLastStepsInOrder) {
  Config config = sgd(0.5);
  config.history_length = 3;
  Model model{{.initial = {0}}};
  FP8Optimizer optimizer = model.optimizer(config);
  EXPECT_TRUE(optimizer.history().empty());
  for (int step = 1; step <= 7; ++step) {
    model[0].grad.write({static_cast<float>(10 * step)});
    optimizer.set_lr(step);
    optimizer.step();
  }
  const std::vector<StepReport> history = optimizer.history();
  ASSERT_EQ(history.size(), 3);
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(history[i].step, 5 + i);
    EXPECT_EQ(history[i].grad_norm, 10 * (5 + i));
    EXPECT_EQ(history[i].lr, 5 + i);
  }
}

TEST(ZeroGrad, ClearsEveryGradientAndNothingElse) {
  Model model{{.name = "a", .initial = Floats(33000, 1), .grad = DType::bf16, .offset = 1},
              {.name = "b", .initial = Floats(3, 1), .grad = DType::e5m2}};
  FP8Optimizer optimizer = model.optimizer({});
  model[0].grad.write(Floats(33000, 2));
  model[1].grad.write(Floats(3, 2));
  optimizer.zero_grad();
  EXPECT_EQ(model[0].grad.codes(), Bytes(66000, 0));
  EXPECT_EQ(model[1].grad.codes(), Bytes(3, 0));
  EXPECT_TRUE(model[0].grad.guards_intact() && model[1].grad.guards_intact());
}

TEST(Summary, GivesTheStateAndTheCounters) {
  Model model{{.initial = Floats(12800, 1), .weight = DType::e4m3}};
  FP8Optimizer optimizer = model.optimizer({});
  optimizer.step();
  const std::string summary = optimizer.summary();
  for (const char* part :
       {"adamw with fp8 state", "12800 parameters, 5.02 bytes each", "1 applied, 0 skipped"}) {
    EXPECT_NE(summary.find(part), std::string::npos) << summary;
  }
  EXPECT_EQ(optimizer.times().gather, 0);
}

}  // namespace
}  // namespace fp8opt::test
