// Held gradients in one process.
#include <gmock/gmock.h>

#include <cmath>

#include "tensor/cpu/processor.h"
#include "tests/runtime/streams.h"
#include "tests/runtime/taken_gradients.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr DType kHeldTypes[] = {DType::f32, DType::bf16, DType::f16, DType::e4m3};

// Under SGD at a rate of 1, zeros move to minus the sum.
std::vector<float> held_sum(DType dtype, const std::vector<std::vector<float>>& gradients,
                            std::uint64_t seed = 0) {
  Model model{{.initial = std::vector<float>(gradients[0].size())}};
  Config config = holding(dtype, sgd(1));
  config.seed = seed;
  FP8Optimizer optimizer = model.optimizer(config);
  for (const std::vector<float>& gradient : gradients) {
    model[0].grad.write(gradient);
    take(optimizer, model[0]);
  }
  optimizer.step();
  std::vector<float> sum = optimizer.read_master("w");
  for (float& value : sum) value = -value;
  return sum;
}

TEST(Held, InFp32ItGivesTheBitsOfBorrowedInAnyOrder) {
  for (const StatePrecision state : kAllStates) {
    const Config config{.loss_scale = {.initial = 8}, .gradient_clipping = 1, .state = state};
    Model lender = mixed_model();
    Model giver = mixed_model();
    FP8Optimizer borrowed = lender.optimizer(config);
    FP8Optimizer held = giver.optimizer(holding(DType::f32, config));
    for (int step = 1; step <= 3; ++step) {
      write_gradients(lender, step);
      borrowed.step();
      write_gradients(giver, step);
      take_all(held, giver, step);
      write_gradients(giver, 99);  // the memory is the loop's again
      held.step();
      EXPECT_EQ(held.last_step().grad_norm, borrowed.last_step().grad_norm);
      EXPECT_LT(held.last_step().clip_factor, 1);
    }
    EXPECT_TRUE(giver.snapshot(held, {"m", "v"}) == lender.snapshot(borrowed, {"m", "v"}));
  }
}

// The kernels read these sums in place. Codes of three mantissa bits, and a narrow range, survive any format.
TEST(Held, ANarrowSumThatLosesNothingGivesThoseBitsToo) {
  std::vector<float> gradient = uniform(8192 + 300, 1);
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    gradient[i] = std::ldexp(std::round(16 * gradient[i]) - 8, static_cast<int>(i / 128 % 30) - 20);
  }
  for (const StatePrecision state : kAllStates) {
    for (const OptimizerType type : {OptimizerType::adamw, OptimizerType::lion}) {
      Config config{.gradient_clipping = 1, .state = state};
      config.optimizer.type = type;
      const auto run = [&](const Config& with) {
        Model model{{.initial = gaussian(std::ssize(gradient), 2, 0.02), .weight = DType::bf16}};
        model.make_slices_of_matrices();
        FP8Optimizer optimizer = model.optimizer(with);
        model[0].grad.write(gradient);
        for (int step = 0; step < 2; ++step) {
          if (with.gradients == GradientMode::held) take(optimizer, model[0]);
          optimizer.step();
        }
        return std::pair(optimizer.last_step().grad_norm, model.snapshot(optimizer, {"m"}));
      };
      const auto expected = run(config);
      for (const DType dtype : kHeldTypes) EXPECT_TRUE(run(holding(dtype, config)) == expected);
    }
  }
}

TEST(Held, EveryInstructionSetRoundsAlike) {
  CPU_ONLY();
  for (const DType dtype : kHeldTypes) {
    const auto run = [&](InstructionSet instruction_set) {
      Model model = mixed_model({.instruction_set = instruction_set});
      FP8Optimizer optimizer = model.optimizer(holding(dtype));
      for (int pass = 1; pass <= 3; ++pass) {
        write_gradients(model, pass);
        take_all(optimizer, model);
        if (pass != 2) optimizer.step();
      }
      return std::pair(optimizer.last_step().grad_norm, model.snapshot(optimizer, {"m", "v"}));
    };
    const auto expected = run(InstructionSet::portable);
    for (const InstructionSet other : {InstructionSet::avx2, InstructionSet::avx512, InstructionSet::neon}) {
      EXPECT_TRUE(!detail::is_available(other) || run(other) == expected) << detail::name_of(other);
    }
  }
}

TEST(Held, MicroBatchesAddUpAsInTheLoopsOwnFloats) {
  const std::vector<std::vector<float>> gradients{gaussian(300, 1), gaussian(300, 2), gaussian(300, 3)};
  std::vector<float> expected(300);
  for (std::size_t i = 0; i < expected.size(); ++i)
    expected[i] = gradients[0][i] + gradients[1][i] + gradients[2][i];
  EXPECT_EQ(held_sum(DType::f32, gradients), expected);
}

// Rounding to nearest would lose every one of these additions, in E4M3's normal numbers and its subnormals.
TEST(Held, SmallAdditionsToALargeSumAreNotLost) {
  constexpr int kAdditions = 32;
  constexpr std::int64_t kSize = 4000;
  for (const auto& [dtype, start, addend] : {std::tuple{DType::e4m3, 1.0F, 0x1p-6F},
                                             {DType::e4m3, 0.0F, 0x1p-17F},
                                             {DType::bf16, 1.0F, 0x1p-10F},
                                             {DType::f16, 1.0F, 0x1p-13F}}) {
    std::vector<std::vector<float>> gradients(1 + kAdditions, std::vector<float>(kSize, addend));
    gradients[0].assign(kSize, start);
    for (std::int64_t i = 0; i < kSize; i += 128) gradients[0][i] = 16;
    std::vector<float> gains;
    for (int seed = 0; seed < 4; ++seed) {
      const std::vector<float> sum = held_sum(dtype, gradients, seed);
      for (std::int64_t i = 0; i < kSize; ++i) {
        if (i % 128 != 0) gains.push_back((sum[i] - start) / addend);
      }
    }
    // An addition rounds up by at most 16 addends, so a gain's deviation is at most 22, and their mean's
    // 0.18.
    EXPECT_NEAR(mean(gains), kAdditions, 0.9) << addend;
  }
}

TEST(Held, AValueThatIsNotFiniteIsNeverHidden) {
  for (const DType dtype : kHeldTypes) {
    for (const auto& [first, second] :
         {std::pair{NAN, 1.0F}, {1.0F, -INFINITY}, {INFINITY, -INFINITY}, {3e38F, 3e38F}}) {
      Model model{{"a", {1, 2}}, {"b", std::vector<float>(700, 1)}};
      FP8Optimizer optimizer = model.optimizer(holding(dtype, sgd(1)));
      model[0].grad.write({1, 1});
      for (const float value : {first, second, 1.0F}) {
        std::vector<float> gradient(700, 1);
        gradient[650] = value;
        model[1].grad.write(gradient);
        take_all(optimizer, model);
      }
      optimizer.step();
      EXPECT_EQ(optimizer.last_step().skip_reason, SkipReason::overflow);
      EXPECT_EQ(optimizer.last_step().overflow_parameter, "b");
      EXPECT_THAT(optimizer.read_master("a"), ElementsAre(1, 2));

      take_all(optimizer, model);
      optimizer.step();
      EXPECT_THAT(optimizer.read_master("b"), Each(0));
    }
  }
}

TEST(Held, TheLargestAndTheSmallestGradientsKeepTheirSize) {
  for (const DType dtype : {DType::f16, DType::e4m3}) {
    for (const float value : {0x1.cp127F, 0x1p-100F}) {
      Model model{{.initial = std::vector<float>(4096)}};
      Config config = holding(dtype, sgd(1));
      config.gradient_clipping = 64;
      config.state = StatePrecision::fp32;
      FP8Optimizer optimizer = model.optimizer(config);
      model[0].grad.write(std::vector<float>(4096, value));
      take(optimizer, model[0]);
      optimizer.step();
      EXPECT_EQ(optimizer.last_step().grad_norm, 64.0 * value);
      EXPECT_THAT(optimizer.read_master("w"), Each(testing::FloatEq(-std::min(value, 1.0F))));
    }
  }
}

TEST(Held, ASumTakesOneOrTwoBytesAndAScaleForEachBlock) {
  Model model{{.initial = std::vector<float>(12800)}};
  EXPECT_EQ(model.optimizer(holding(DType::e4m3)).gradient_bytes(), 12900);
  EXPECT_EQ(model.optimizer(holding(DType::f16)).gradient_bytes(), 25700);
  EXPECT_EQ(model.optimizer({}).gradient_bytes(), 0);
}

TEST(HeldPrecision, FidelityLosesLittleInE4m3) {
  for (const StatePrecision state : {StatePrecision::compact, StatePrecision::fp8}) {
    for (GradientStream stream : {GradientStream{}, GradientStream{.spread = 1.5}}) {
      stream.weight = DType::bf16;
      const double borrowed = stream_error(state, stream);
      stream.held = DType::e4m3;
      EXPECT_LT(stream_error(state, stream), borrowed + 0.02);
    }
  }
}

class HeldSteps : public testing::Test {
 protected:
  HeldSteps() {
    model_[3].parameter.expert = 0;
    for (std::size_t i = 0; i < model_.size(); ++i) model_[i].grad.write({1});
  }

  FP8Optimizer optimizer(std::optional<std::int64_t> micro_batches = {}) {
    Config config = holding(DType::f16, sgd(1));
    config.batch.accumulation_steps = micro_batches;
    return model_.optimizer(config);
  }

  std::vector<float> weights() {
    return {model_[0].weight.read()[0], model_[1].weight.read()[0], model_[2].weight.read()[0],
            model_[3].weight.read()[0]};
  }

  Model model_{{"a", {0}}, {"b", {0}}, {"c", {0}}, {"expert", {0}}};
};

TEST_F(HeldSteps, AnIdleExpertAndAnEmptyViewAreLeftAlone) {
  FP8Optimizer held = optimizer();
  take_all(held, model_);
  held.step();
  take(held, model_[0]);
  take(held, model_[1]);
  held.take_grad("c", {});
  held.step();
  EXPECT_THAT(weights(), ElementsAre(-2, -2, -1, -1));
  EXPECT_EQ(held.counts("c").updates, 1);
  EXPECT_EQ(held.counts("expert").updates, 1);
}

TEST_F(HeldSteps, AForgottenGradientIsNamedAndCanStillCome) {
  FP8Optimizer held = optimizer();
  EXPECT_TRUE(throws_naming([&] { held.step(); }, {"'a'", "no gradient", "2 more"}));
  take_all(held, model_);
  take(held, model_[0]);
  take(held, model_[2]);
  EXPECT_TRUE(throws_naming([&] { held.step(); }, {"'b'", "1 gradient", "have 2"}));
  take(held, model_[1]);
  held.step();
  EXPECT_THAT(weights(), ElementsAre(-2, -2, -2, -1));
  EXPECT_EQ(held.counts().applied + held.counts().skipped, 1);
}

TEST_F(HeldSteps, ARepeatedGradientIsNamed) {
  FP8Optimizer counted = optimizer(1);
  take_all(counted, model_);
  EXPECT_TRUE(throws_naming([&] { take(counted, model_[1]); }, {"'b'", "accumulation_steps is 1"}));
  counted.step();
  EXPECT_THAT(weights(), Each(-1));

  FP8Optimizer held = optimizer();
  take_all(held, model_);
  take(held, model_[1]);
  EXPECT_TRUE(throws_naming([&] { held.step(); }, {"'b'", "2 gradients", "have 1"}));
  held.zero_grad();
  take_all(held, model_);
  held.step();
  EXPECT_THAT(weights(), Each(-1));
}

TEST_F(HeldSteps, AGradientThatCannotBeReadIsRefusedAndDoesNotCount) {
  FP8Optimizer held = optimizer(1);
  const TensorView grad = model_[0].grad.view();
  const TensorView unscaled{grad.data, DType::e4m3, nullptr, Scaling::flat_128};
  EXPECT_TRUE(throws_naming([&] { held.take_grad("a", unscaled); }, {"'a'", "block_scales"}));
  EXPECT_TRUE(
      throws_naming([&] { held.take_grad("a", model_[1].weight.view()); }, {"'a'", "overlaps", "'b'"}));
  EXPECT_TRUE(throws_naming([&] { held.take_grad("z", grad); }, {"'z'"}));
  take_all(held, model_);
  held.step();
  EXPECT_THAT(weights(), Each(-1));
}

TEST_F(HeldSteps, WhatWouldSpoilAStepIsRefusedInItsMiddle) {
  FP8Optimizer held = optimizer();
  take(held, model_[1]);
  EXPECT_TRUE(throws_naming([&] { held.save("/nowhere"); }, {"save()", "middle of a step", "'b'"}));
  EXPECT_TRUE(throws_naming([&] { held.load("/nowhere"); }, {"load()", "middle of a step"}));
  EXPECT_TRUE(throws_naming([&] { held.refresh_masters(); }, {"refresh_masters()"}));
  EXPECT_TRUE(throws_naming([&] { held.set_loss_scale(2); }, {"set_loss_scale()"}));
  EXPECT_TRUE(throws_naming([&] { held.set_grad("a", {}); }, {"take_grad"}));
  held.set_lr(2);
  take(held, model_[0]);
  take(held, model_[2]);
  held.measure();
  EXPECT_TRUE(throws_naming([&] { take(held, model_[3]); }, {"take_grad()", "measure()"}));
  held.measure();
  held.apply();
  EXPECT_THAT(weights(), ElementsAre(-2, -2, -2, 0));

  FP8Optimizer borrowed = model_.optimizer({});
  EXPECT_TRUE(throws_naming([&] { take(borrowed, model_[0]); }, {"Config::gradients"}));
}

TEST_F(HeldSteps, AVetoDropsTheGradients) {
  FP8Optimizer held = optimizer();
  take_all(held, model_);
  held.measure();
  EXPECT_EQ(held.measured().grad_norm, 2);
  held.skip();
  take_all(held, model_);
  held.step();
  EXPECT_THAT(weights(), Each(-1));
}

TEST_F(HeldSteps, ATiedWeightAddsTheGradientsOfItsNames) {
  std::vector<Parameter> parameters{model_[0].parameter, model_[1].parameter, model_[0].parameter};
  parameters[2].name = "head";
  for (Parameter& parameter : parameters) parameter.grad = model_[0].grad.view();  // one buffer serves all
  FP8Optimizer held(parameters, holding(DType::f16, sgd(1)), test_context());
  for (const char* name : {"head", "b", "a"}) held.take_grad(name, model_[0].grad.view());
  held.step();
  for (const char* name : {"b", "a"}) held.take_grad(name, model_[0].grad.view());
  held.step();
  EXPECT_THAT(weights(), ElementsAre(-3, -2, 0, 0));
}

}  // namespace
}  // namespace fp8opt::test
