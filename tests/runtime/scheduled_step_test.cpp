// Schedules inside the step, on any backend.
#include <gtest/gtest.h>

#include "fp8opt/detail/optimizer/schedule.h"
#include "tests/checkpoint/scratch.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

TEST(ScheduledStep, TheBackendsRateIsTheHostsBitForBit) {
  Config config = sgd(0.25);
  config.schedule = {.warmup_steps = 3, .total_steps = 7, .min_lr = 0.01, .step_size = 2, .step_rate = 0.5};
  for (int type = 1; type <= static_cast<int>(ScheduleType::range_test); ++type) {
    config.schedule.type = static_cast<ScheduleType>(type);
    Model model{{.initial = {0}}};
    FP8Optimizer optimizer = model.optimizer(config);
    model[0].grad.write({-1});
    float weight = 0;
    for (int applied = 0; applied < 10; ++applied) {
      const double lr = detail::scheduled(config.schedule, 0.25, config.optimizer, applied).lr;
      EXPECT_EQ(optimizer.lr(), lr);
      optimizer.step();
      EXPECT_EQ(optimizer.last_step().lr, lr);
      weight += static_cast<float>(lr);
      EXPECT_EQ(optimizer.read_master("w")[0], weight) << "type " << type << " after " << applied;
    }
  }
}

TEST(ScheduledStep, SetLrScalesTheWholeSchedule) {
  Config config = sgd(0.5);
  config.schedule = {.type = ScheduleType::warmup, .warmup_steps = 2, .min_lr = 0.125, .max_lr = 2};
  const Model model{{.initial = {0}}};
  FP8Optimizer optimizer = model.optimizer(config);
  optimizer.set_lr(0.25);
  EXPECT_EQ(optimizer.lr(), 0.0625);
  for (int step = 0; step < 4; ++step) optimizer.step();
  EXPECT_EQ(optimizer.lr(), 1);
}

TEST(ScheduledStep, ACheckpointCarriesTheScheduleAndItsPosition) {
  Config config = sgd(1);
  config.schedule = {.type = ScheduleType::warmup, .linear_warmup = true, .warmup_steps = 8};
  const Model model{{.initial = {0}}};
  const Scratch folder;
  FP8Optimizer saved = model.optimizer(config);
  for (int step = 0; step < 4; ++step) saved.step();
  saved.save(folder / "last");

  FP8Optimizer resumed = model.optimizer(sgd(1));
  resumed.load(folder / "last");
  EXPECT_EQ(resumed.lr(), 3.0 / 8);
}

// With gradients of 1, m is 1 - beta1 after the first step, and 1 - beta1 * beta1' after the second.
TEST(ScheduledStep, OneCycleMovesBeta1) {
  Config config;
  config.schedule = {.type = ScheduleType::one_cycle,
                     .cycle_momentum = true,
                     .warmup_steps = 2,
                     .total_steps = 4,
                     .min_momentum = 0.25,
                     .max_momentum = 0.75};
  Model model{{.initial = {0}}};
  FP8Optimizer optimizer = model.optimizer(config);
  model[0].grad.write({1});
  optimizer.step();
  EXPECT_EQ(optimizer.read_slot("w", "m")[0], 1 - 0.25);
  optimizer.step();
  EXPECT_EQ(optimizer.read_slot("w", "m")[0], 1 - 0.25 * 0.5);
}

}  // namespace
}  // namespace fp8opt::test
