// Released gradients in one process.
#include <gmock/gmock.h>

#include <cmath>

#include "tests/runtime/taken_gradients.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

TEST(Released, WithoutClippingItGivesTheBitsOfBorrowedInAnyOrder) {
  for (const StatePrecision state : kAllStates) {
    Config config{.schedule = {.type = ScheduleType::warmup, .warmup_steps = 4},
                  .loss_scale = {.dynamic = true, .initial = 8, .window = 2},
                  .state = state};
    config.optimizer.lr = 0.05;  // so that the FP8 weight outgrows its scale
    config.optimizer.weight_decay = 0.1;
    Model lender = mixed_model();
    Model giver = mixed_model();
    FP8Optimizer borrowed = lender.optimizer(config);
    FP8Optimizer released = giver.optimizer(releasing(config));
    for (int step = 1; step <= 5; ++step) {
      write_gradients(lender, step);
      borrowed.step();
      write_gradients(giver, step);
      take_all(released, giver, step);
      write_gradients(giver, 99);
      released.step();
      EXPECT_EQ(released.last_step().grad_norm, borrowed.last_step().grad_norm);
      EXPECT_EQ(released.last_step().lr, borrowed.last_step().lr);
      EXPECT_EQ(released.loss_scale(), borrowed.loss_scale());
    }
    EXPECT_TRUE(giver.snapshot(released, {"m", "v"}) == lender.snapshot(borrowed, {"m", "v"}));
    EXPECT_EQ(released.gradient_bytes(), 0);
  }
}

class ReleasedSteps : public testing::Test {
 protected:
  void step(FP8Optimizer& optimizer, float a, float b) {
    model_[0].grad.write({a});
    model_[1].grad.write({b});
    take_all(optimizer, model_);
    optimizer.step();
  }
  std::pair<float, float> weights() { return {model_[0].weight.read()[0], model_[1].weight.read()[0]}; }

  Model model_{{"a", {0}}, {"b", {0}}};
  Config config_ = releasing(sgd(1));
};

TEST_F(ReleasedSteps, AGradientThatIsNotFiniteLeavesItsTensorAloneAndLowersTheScale) {
  config_.loss_scale = {.dynamic = true, .initial = 8, .hysteresis = 1};
  FP8Optimizer optimizer = model_.optimizer(config_);
  step(optimizer, 8, NAN);
  EXPECT_EQ(weights(), std::pair(-1.0F, 0.0F));
  EXPECT_FALSE(optimizer.last_step().skipped);
  EXPECT_EQ(optimizer.last_step().overflow_parameter, "b");
  EXPECT_EQ(optimizer.last_step().grad_norm, INFINITY);
  EXPECT_EQ(optimizer.counts("b").overflows, 1);
  EXPECT_EQ(optimizer.counts("b").updates, 0);
  EXPECT_EQ(optimizer.loss_scale(), 4);

  step(optimizer, INFINITY, 1e30F);  // whose square would overflow a moment
  EXPECT_EQ(weights(), std::pair(-1.0F, 0.0F));
  EXPECT_EQ(optimizer.last_step().skip_reason, SkipReason::overflow);

  step(optimizer, 6, 8);
  EXPECT_EQ(weights(), std::pair(-4.0F, -4.0F));
  EXPECT_EQ(optimizer.last_step().grad_norm, 5);
  EXPECT_EQ(optimizer.last_step().overflow_parameter, "");
  EXPECT_EQ(optimizer.counts().applied, 2);
}

TEST_F(ReleasedSteps, AtTheFloorOfTheScaleTheErrorSaysWhatWasLeftAlone) {
  config_.loss_scale = {.dynamic = true, .initial = 1, .hysteresis = 1};
  FP8Optimizer optimizer = model_.optimizer(config_);
  const auto overflow = [&] {
    step(optimizer, 1, NAN);
    optimizer.last_step();
  };
  EXPECT_TRUE(throws_naming<LossScaleError>(overflow, {"'b'", "left alone"}));
  step(optimizer, 1, 1);
  EXPECT_EQ(weights(), std::pair(-2.0F, -1.0F));
}

TEST_F(ReleasedSteps, EachTensorIsClippedAgainstTheMeanOfItsOwnClippedNorms) {
  config_.tensor_clipping = 2;
  config_.loss_scale.initial = 4;
  FP8Optimizer optimizer = model_.optimizer(config_);
  step(optimizer, 4 * 3, 4 * 100);  // no history, so no limit
  step(optimizer, 4 * 5, 0);        // the means are now 4 and 100
  EXPECT_EQ(optimizer.last_step().clip_factor, 1);
  step(optimizer, 4 * 64, 4 * 150);
  EXPECT_EQ(weights(), std::pair(-16.0F, -250.0F));
  EXPECT_EQ(optimizer.last_step().clip_factor, 0.125);
  EXPECT_EQ(optimizer.last_step().grad_norm, std::sqrt(64.0 * 64 + 150 * 150));
  step(optimizer, 4 * 64, 0);
  EXPECT_FLOAT_EQ(weights().first, -16 - 2 * (3.0F + 5 + 8) / 3);
}

TEST_F(ReleasedSteps, WhatCannotWorkIsRefusedByName) {
  const auto refuses = [&](const std::function<void(Config&)>& change, std::string_view word) {
    Config config = config_;
    change(config);
    return throws_naming<ConfigError>([&] { model_.optimizer(config); }, {word, "released"});
  };
  EXPECT_TRUE(refuses([](Config& config) { config.gradient_clipping = 1; }, "gradient_clipping"));
  EXPECT_TRUE(refuses([](Config& config) { config.batch.accumulation_steps = 2; }, "accumulation_steps"));
  EXPECT_TRUE(refuses([](Config& config) { config = {.tensor_clipping = 2}; }, "tensor_clipping"));

  FP8Optimizer optimizer = model_.optimizer(config_);
  model_[0].grad.write({1});
  model_[1].grad.write({2});
  optimizer.zero_grad();
  take(optimizer, model_[0]);
  EXPECT_TRUE(throws_naming([&] { take(optimizer, model_[0]); }, {"'a'", "has had its gradient"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.measure(); }, {"measure()", "veto"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.skip(); }, {"skip()", "veto"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.zero_grad(); }, {"zero_grad()", "middle of a step"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.set_lr(2); }, {"set_lr()", "middle of a step"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.save("/nowhere"); }, {"save()", "'a'"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.step(); }, {"'b'", "no gradient"}));
  take(optimizer, model_[1]);
  optimizer.step();
  EXPECT_EQ(weights(), std::pair(-1.0F, -2.0F));
}

TEST_F(ReleasedSteps, ATiedWeightTakesOneGradient) {
  std::vector<Parameter> parameters{model_[0].parameter, model_[0].parameter};
  parameters[1].name = "head";
  FP8Optimizer optimizer(parameters, config_, test_context());
  optimizer.take_grad("head", model_[0].grad.view());
  EXPECT_TRUE(throws_naming([&] { take(optimizer, model_[0]); }, {"'a'", "tied"}));
  optimizer.take_grad("a", {});
  optimizer.step();
  EXPECT_EQ(optimizer.counts("a").updates, 1);
}

}  // namespace
}  // namespace fp8opt::test
