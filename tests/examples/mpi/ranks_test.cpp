// train_gpt on real MPI ranks, against one process with the same global batch.
#include <gtest/gtest.h>

#include "tests/comm/support/mpi_world.h"
#include "tests/examples/tiny_run.h"

namespace gpt::test {
namespace {

// In fp32 only the order of sums differs. SGD, unlike Adam, would show a gradient of the wrong size.
TEST(GptRanks, SpreadExpertsAndShardedStateFollowOneProcess) {
  using enum fp8opt::GradientMode;
  for (const auto& setting : {std::pair(0, borrowed), {2, borrowed}, {1, held}, {2, held}}) {
    Options options = tiny_options("bf16_mixed", 2, 4);
    const Ranks world(fp8opt::test::mpi_world());
    const auto trainer_on = [&](const Ranks& ranks) {
      fp8opt::Config config = resolve_config(options, ranks.size());
      config.set_recipe({});
      config.optimizer.type = fp8opt::OptimizerType::sgd;
      config.optimizer.momentum = 0.5;
      config.schedule.max_lr = 0.3;
      config.state = fp8opt::StatePrecision::fp32;
      config.zero_stage = setting.first;
      config.gradients = ranks.size() > 1 ? setting.second : borrowed;
      config.held_dtype = fp8opt::DType::f32;
      return Trainer(tiny_text(), options.architecture, config, 0, ranks);
    };
    Trainer alone = trainer_on({});
    Trainer spread = trainer_on(world);
    for (int step = 0; step < 4; ++step) {
      const fp8opt::StepReport expected = alone.step().report;
      const fp8opt::StepReport actual = spread.step().report;
      EXPECT_NEAR(actual.dense_norm / expected.dense_norm, 1, 1e-4);
      EXPECT_NEAR(actual.expert_norm / expected.expert_norm, 1, 1e-4);
    }
    // Five sequences leave some ranks without any.
    EXPECT_NEAR(spread.validation_loss(40) / alone.validation_loss(40), 1, 1e-5);
    EXPECT_LT(spread.optimizer().state_bytes(), alone.optimizer().state_bytes());
  }
}

// In fp32 only the order of sums differs, though the iteration magnifies that.
TEST(GptRanks, MuonFollowsOneProcess) {
  const Options options = tiny_muon_options(4);
  for (const int zero_stage : {0, 2}) {
    const auto trainer_on = [&](const Ranks& ranks) {
      fp8opt::Config config = resolve_config(options, ranks.size());
      config.set_recipe({});
      config.state = fp8opt::StatePrecision::fp32;
      config.zero_stage = zero_stage;
      return Trainer(tiny_text(), options.architecture, config, 0, ranks);
    };
    Trainer alone = trainer_on({});
    Trainer spread = trainer_on(Ranks(fp8opt::test::mpi_world()));
    for (int step = 0; step < 4; ++step)
      EXPECT_NEAR(spread.step().report.loss.value_or(0) / alone.step().report.loss.value_or(0), 1, 1e-4);
    EXPECT_NEAR(spread.validation_loss(40) / alone.validation_loss(40), 1, 1e-4);
    EXPECT_LT(spread.optimizer().state_bytes(), alone.optimizer().state_bytes());
  }
}

}  // namespace
}  // namespace gpt::test
