// Which checkpoints a run directory keeps, and which of them a load takes.
#include <gmock/gmock.h>

#include "base/text.h"
#include "checkpoint/format/checksum.h"
#include "tests/checkpoint/scratch.h"
#include "tests/runtime/resume/training.h"
#include "tests/support/backend.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

using testing::ElementsAre;

class RunDirectory : public testing::Test {
 protected:
  RunDirectory() {
    model_[0].grad.write({1});
    for (int step = 1; step <= 4; ++step) {
      optimizer_.step();
      optimizer_.save(run_, {.keep_last = 3, .background = step % 2 == 0});
    }
    optimizer_.wait_for_save();
  }

  Scratch scratch_;
  std::string run_ = scratch_ / "run";
  Model model_{{"w", {0}}};
  FP8Optimizer optimizer_ = model_.optimizer(sgd(1));
};

TEST_F(RunDirectory, KeepsTheLastAndResumesFromTheNewestGoodOne) {
  EXPECT_THAT(names_in(run_), ElementsAre("fp8opt.lock", "step-00000002", "step-00000003", "step-00000004"));
  EXPECT_TRUE(has_checkpoint(run_));
  EXPECT_EQ(optimizer_.load(run_).step, 4);
  corrupt_data(run_ + "/step-00000004");
  write_file(run_ + "/step-00000003/manifest.json", "");
  EXPECT_EQ(optimizer_.load(run_).path, run_ + "/step-00000002");
  EXPECT_THAT(model_[0].weight.read(), ElementsAre(-2));
  corrupt_data(run_ + "/step-00000002");
  EXPECT_TRUE(
      throws_naming<CheckpointError>([&] { optimizer_.load(run_); }, {"none of the 3", "step-00000004"}));

  optimizer_.step();
  optimizer_.save(run_, {.keep_last = 3});
  EXPECT_EQ(optimizer_.load(run_).step, 3);
}

TEST_F(RunDirectory, AMisfitIsAnErrorAndNoReasonToGoBack) {
  const Model other{{"other", {0}}};
  FP8Optimizer optimizer = other.optimizer(sgd(1));
  EXPECT_TRUE(
      throws_naming<CheckpointError>([&] { optimizer.load(run_); }, {"step-00000004", "does not fit"}));
}

TEST_F(RunDirectory, ADivergedRunNeitherPushesOutNorHidesItsGoodCheckpoints) {
  optimizer_.set_lr(3e38);
  for (int step = 5; step <= 9; ++step) {
    optimizer_.step();
    if (step > 5) optimizer_.save(run_, {.keep_last = 3});
  }
  ASSERT_TRUE(std::isinf(model_[0].weight.read()[0]) || std::isnan(model_[0].weight.read()[0]));
  EXPECT_EQ(optimizer_.load(run_).step, 4);
  EXPECT_EQ(optimizer_.load(run_ + "/step-00000009").step, 9);
}

TEST_F(RunDirectory, ADamagedManifestDoesNotStopTheRunAtItsStepAgain) {
  write_file(run_ + "/step-00000004/manifest.json", std::string(512, '\0'));
  EXPECT_EQ(optimizer_.load(run_).step, 3);
  optimizer_.step();
  optimizer_.save(run_, {.keep_last = 3});
  EXPECT_EQ(optimizer_.load(run_).step, 4);
  EXPECT_THAT(names_in(run_ + "/step-00000004"), testing::Contains("unreadable-manifest-2"));
}

TEST_F(RunDirectory, ANewerVersionIsNeitherPassedOverNorReplaced) {
  const std::string manifest = run_ + "/step-00000004/manifest.json";
  const std::string body = R"({"format": "fp8opt-checkpoint", "version": 3, )";
  write_file(manifest, body);  // without its checksum it is only damage
  EXPECT_EQ(optimizer_.load(run_).step, 3);
  write_file(manifest, body + fmt::format("\"checksum\": \"{:016x}\"\n}}\n", detail::checksum_of(body)));
  EXPECT_TRUE(throws_naming<CheckpointError>([&] { optimizer_.load(run_); }, {"newer fp8opt"}));
  optimizer_.step();
  EXPECT_TRUE(throws_naming<IoError>([&] { optimizer_.save(run_, {.keep_last = 3}); }, {"newer fp8opt"}));
}

TEST_F(RunDirectory, OnlyCheckpointsThatCanBeResumedPushOthersOut) {
  write_file(run_ + "/step-00000004/manifest.json", "");
  optimizer_.step();
  optimizer_.save(run_, {.keep_last = 2});
  EXPECT_THAT(names_in(run_), ElementsAre("fp8opt.lock", "step-00000003", "step-00000004", "step-00000005"));
  optimizer_.step();
  optimizer_.save(run_, {.optimizer_state = false, .keep_last = 1});
  EXPECT_THAT(names_in(run_), ElementsAre("fp8opt.lock", "step-00000005", "step-00000006"));
}

TEST_F(RunDirectory, WeightsAloneAreTheLastResortOfAResume) {
  optimizer_.step();
  optimizer_.save(run_, {.optimizer_state = false, .keep_last = 1});
  EXPECT_EQ(optimizer_.load(run_, {.optimizer_state = false}).step, 5);
  EXPECT_EQ(optimizer_.load(run_).step, 4);
  corrupt_data(run_ + "/step-00000004");
  EXPECT_EQ(optimizer_.load(run_).step, 5);
}

TEST_F(RunDirectory, WeightsAloneDoNotReplaceTheStateOfTheirStep) {
  EXPECT_TRUE(
      throws_naming<IoError>([&] { optimizer_.save(run_, {.optimizer_state = false, .keep_last = 1}); },
                             {"step-00000004", "optimizer state"}));
  EXPECT_TRUE(optimizer_.load(run_ + "/step-00000004").optimizer_state);
}

TEST_F(RunDirectory, TheBranchThatWasSavedLastWins) {
  optimizer_.load(run_ + "/step-00000002");
  optimizer_.set_lr(0.5);
  optimizer_.step();
  optimizer_.save(run_, {.keep_last = 3});
  EXPECT_THAT(names_in(run_), ElementsAre("fp8opt.lock", "step-00000002", "step-00000003", "step-00000004",
                                          "step-00000004.abandoned"));
  FP8Optimizer restarted = model_.optimizer(sgd(1));
  EXPECT_EQ(restarted.load(run_).step, 3);
  EXPECT_THAT(model_[0].weight.read(), ElementsAre(-2.5));
}

TEST_F(RunDirectory, GoingOnFromAnAbandonedCheckpointTakesTheRunBackToItsBranch) {
  optimizer_.load(run_ + "/step-00000002");
  optimizer_.set_lr(0.5);
  optimizer_.step();
  optimizer_.save(run_, {.keep_last = 3});
  optimizer_.load(run_ + "/step-00000004");
  optimizer_.step();
  optimizer_.save(run_, {.optimizer_state = false, .keep_last = 3});
  EXPECT_THAT(names_in(run_), ElementsAre("fp8opt.lock", "step-00000002", "step-00000004", "step-00000005"));
  optimizer_.load(run_);
  EXPECT_THAT(model_[0].weight.read(), ElementsAre(-4));
}

TEST_F(RunDirectory, ASaveElsewhereDoesNotHideARollback) {
  optimizer_.load(run_ + "/step-00000002");
  for (int step = 3; step <= 4; ++step) optimizer_.step();
  optimizer_.save(scratch_ / "best");
  optimizer_.save(scratch_ / "other run", {.keep_last = 1});
  optimizer_.step();
  optimizer_.save(run_, {.optimizer_state = false, .keep_last = 2});
  EXPECT_EQ(optimizer_.load(run_).step, 2);
}

TEST_F(RunDirectory, AnAbandonedCheckpointThatTheRunHasPassedIsTheLastResortAndTheFirstToGo) {
  optimizer_.load(run_ + "/step-00000002");
  for (int step = 3; step <= 5; ++step) optimizer_.step();
  optimizer_.save(run_, {.keep_last = 3});
  EXPECT_THAT(names_in(run_), ElementsAre("fp8opt.lock", "step-00000002", "step-00000004",
                                          "step-00000004.abandoned", "step-00000005"));
  corrupt_data(run_ + "/step-00000005");
  EXPECT_EQ(optimizer_.load(run_).step, 2);
  corrupt_data(run_ + "/step-00000002");
  EXPECT_EQ(optimizer_.load(run_).step, 4);
}

TEST_F(RunDirectory, ARunThatStartsAfreshByMistakeRemovesNothingThatIsAheadOfIt) {
  FP8Optimizer fresh = model_.optimizer(sgd(1));
  fresh.step();
  fresh.save(run_, {.keep_last = 1});
  EXPECT_EQ(optimizer_.load(run_).step, 1);
  for (const int step : {2, 3, 4})
    EXPECT_EQ(optimizer_.load(fmt::format("{}/step-{:08}", run_, step)).step, step);
}

// Making room must not trust a later checkpoint that the load has just passed over.
TEST_F(RunDirectory, AFailedSaveKeepsTheCheckpointThatTheRunResumedFrom) {
  corrupt_data(run_ + "/step-00000004");
  FP8Optimizer restarted = model_.optimizer(sgd(1));
  EXPECT_EQ(restarted.load(run_).step, 3);
  restarted.step();
  restarted.step();
  write_file(run_ + "/step-00000005", "in the way");
  EXPECT_THROW(restarted.save(run_, {.keep_last = 1}), IoError);
  EXPECT_EQ(restarted.load(run_).step, 3);
}

TEST_F(RunDirectory, BadCallsAreNamed) {
  EXPECT_FALSE(has_checkpoint(scratch_ / "nothing"));
  EXPECT_TRUE(
      throws_naming<IoError>([&] { optimizer_.load(scratch_ / "nothing"); }, {"nothing' does not exist"}));
  EXPECT_TRUE(throws_naming<CheckpointError>([&] { optimizer_.load(scratch_ / ""); }, {"not a checkpoint"}));
  optimizer_.measure();
  EXPECT_TRUE(throws_naming([&] { optimizer_.load(run_); }, {"between measure()"}));
}

}  // namespace
}  // namespace fp8opt::test
