// A warmup-stable-decay run whose end is chosen at a resume.
#include <gmock/gmock.h>

#include "tests/checkpoint/scratch.h"
#include "tests/support/errors.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

class StableDecay : public testing::Test {
 protected:
  StableDecay() {
    FP8Optimizer optimizer = model_.optimizer(ending_at(0, 0));
    EXPECT_THAT(rates(optimizer, 6), testing::ElementsAre(0, 4, 8, 8, 8, 8));
    optimizer.save(scratch_ / "stable");
  }

  static Config ending_at(std::int64_t total_steps, std::int64_t decay_steps) {
    Config config = sgd(8);
    config.schedule = {.type = ScheduleType::warmup_stable_decay,
                       .warmup_steps = 2,
                       .total_steps = total_steps,
                       .decay_steps = decay_steps};
    return config;
  }

  static std::vector<double> rates(FP8Optimizer& optimizer, int steps) {
    std::vector<double> all;
    for (int step = 0; step < steps; ++step) {
      optimizer.step();
      all.push_back(optimizer.last_step().lr);
    }
    return all;
  }

  FP8Optimizer resume(const std::string& from, const Config& config) {
    return {{scratch_ / from}, model_.parameters(), config, model_.context()};
  }

  Scratch scratch_;
  Model model_{{"w", {0}}};
};

TEST_F(StableDecay, BeginsWhereTheResumeSaysAndSurvivesARestart) {
  FP8Optimizer optimizer = resume("stable", ending_at(11, 4));
  EXPECT_THAT(rates(optimizer, 3), testing::ElementsAre(8, 8, 6));
  optimizer.save(scratch_ / "decaying");
  for (const Config& config : {ending_at(11, 4), ending_at(0, 0), ending_at(50, 4)}) {
    FP8Optimizer restarted = resume("decaying", config);
    EXPECT_THAT(rates(restarted, 4), testing::ElementsAre(4, 2, 0, 0));
  }
}

TEST_F(StableDecay, NeverJumps) {
  FP8Optimizer optimizer = resume("stable", ending_at(10, 7));
  EXPECT_THAT(rates(optimizer, 5), testing::ElementsAre(8, 6, 4, 2, 0));
  EXPECT_TRUE(
      throws_naming<CheckpointError>([&] { resume("stable", ending_at(6, 2)); }, {"ends after 6 steps"}));
}

}  // namespace
}  // namespace fp8opt::test
