#include <gmock/gmock.h>

#include <future>

#include "base/text.h"
#include "checkpoint/format/checksum.h"
#include "runtime/runtime.h"
#include "tests/checkpoint/memory_file_system.h"
#include "tests/checkpoint/scratch.h"
#include "tests/runtime/resume/training.h"
#include "tests/support/backend.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

using Outcome = MemoryFileSystem::Outcome;
using testing::ElementsAre;

// A Runtime whose files are in memory, and whose one weight is minus the number of its steps.
class Counter {
 public:
  explicit Counter(const std::shared_ptr<MemoryFileSystem>& files)
      : runtime(model_.parameters(), sgd(1), model_.context(), {}, detail::Start::from_weights) {
    runtime.resume.files = files;
    model_[0].grad.write({1});
  }

  void step() { runtime.stepper.step(); }
  void save(bool background = false) { runtime.save("c", {.background = background}); }
  void wait_for_save() { finish_background_save(runtime.resume, runtime.ranks.world()); }
  void load() { runtime.load("c", {}, detail::Start::from_weights); }
  float weight() { return model_[0].weight.read()[0]; }

 private:
  Model model_{{"w", {0}}};

 public:
  detail::Runtime runtime;
};

float saved_weight(const std::shared_ptr<MemoryFileSystem>& files) {
  Counter reader(files);
  reader.load();
  return reader.weight();
}

TEST(FailedSave, LeavesTheOldCheckpointWhicheverWriteFails) {
  for (const bool background : {false, true}) {
    const auto files = std::make_shared<MemoryFileSystem>();
    Counter counter(files);
    counter.save();
    counter.step();
    int failures = 0;
    for (bool saved = false; !saved;) {
      int writes = 0;
      files->before = [&](const std::string& call) {
        return call == "write" && writes++ == failures ? Outcome::fail : Outcome::proceed;
      };
      try {
        counter.save(background);
        counter.wait_for_save();
        saved = true;
      } catch (const IoError&) {
        ++failures;
      }
      EXPECT_EQ(saved_weight(files), saved ? -1 : 0);
      EXPECT_EQ(files->list("c").size(), 4U);
    }
    EXPECT_EQ(failures, 3);  // the data, the index and the manifest
  }
}

TEST(BackgroundSave, HoldsOneStepWhileTrainingGoesOn) {
  const auto files = std::make_shared<MemoryFileSystem>();
  Counter counter(files);
  std::promise<void> release;
  files->before = [released = release.get_future().share()](const std::string& call) {
    if (call == "write") released.wait();
    return Outcome::proceed;
  };
  counter.step();
  counter.save(true);
  counter.step();
  EXPECT_EQ(counter.weight(), -2);
  release.set_value();
  counter.wait_for_save();
  EXPECT_EQ(saved_weight(files), -1);
}

TEST(BackgroundSave, ItsErrorIsThrownOnceByTheNextSave) {
  const auto files = std::make_shared<MemoryFileSystem>();
  Counter counter(files);
  int syncs = 0;
  files->before = [&](const std::string& call) {
    return call == "sync" && syncs++ == 0 ? Outcome::fail : Outcome::proceed;
  };
  counter.save(true);
  EXPECT_TRUE(throws_naming<IoError>([&] { counter.save(); }, {"no space"}));
  counter.save();
}

TEST(BackgroundSave, EndsBeforeTheOptimizerDoes) {
  const Scratch scratch;
  Model model = mixed_model(1);
  std::vector<Bytes> expected;
  {
    FP8Optimizer optimizer = model.optimizer(mixed_config());
    train_until(model, optimizer, 2);
    expected = everything(model, optimizer);
    optimizer.save(scratch / "c", {.background = true});
    train_until(model, optimizer, 6);
  }
  const FP8Optimizer resumed(FromCheckpoint{scratch / "c"}, model.parameters(), mixed_config(),
                             model.context());
  EXPECT_TRUE(everything(model, resumed) == expected);
}

// The last read of a load comes after everything has been verified.
TEST(FailedLoad, AfterVerificationStopsStepsAndSavesUntilALoadSucceeds) {
  const auto files = std::make_shared<MemoryFileSystem>();
  Counter counter(files);
  counter.save();
  int reads = 0;
  int failing = -1;
  files->before = [&](const std::string& call) {
    return call == "read" && reads++ == failing ? Outcome::fail : Outcome::proceed;
  };
  counter.load();
  const int total = reads;
  for (failing = 0; failing < total; ++failing) {
    EXPECT_NO_THROW(counter.step());
    reads = 0;
    EXPECT_THROW(counter.load(), IoError);
  }
  failing = -1;
  EXPECT_TRUE(throws_naming<Error>([&] { counter.step(); }, {"until a load succeeds"}));
  EXPECT_TRUE(throws_naming<Error>([&] { counter.save(); }, {"until a load succeeds"}));
  counter.load();
  counter.step();
  EXPECT_EQ(counter.weight(), -1);
}

// The checkpoint has fp8 state, a compressed piece of a tensor, a frozen weight and the caller's bytes.
TEST(DamagedCheckpoint, EveryTruncationAndFlippedByteIsRefusedOrHarmless) {
  CPU_ONLY();
  const Scratch scratch;
  const std::string path = scratch / "c";
  Model model({{"w", gaussian(130, 1), DType::e4m3}, {"frozen", {1, 2}}}, {.threads = 1});
  model[0].parameter.place = {.whole_shape = {4096}};
  model[1].parameter.frozen = true;
  FP8Optimizer optimizer = model.optimizer(mixed_config());
  train_until(model, optimizer, 1);
  optimizer.save(path, {.user_data = "position"});
  const std::vector<Bytes> saved = everything(model, optimizer);

  int harmless = 0;
  int refused = 0;
  train_until(model, optimizer, 2);
  const std::vector<Bytes> later = everything(model, optimizer);
  const auto try_load = [&] {
    try {
      EXPECT_EQ(optimizer.load(path).user_data, "position");
      EXPECT_TRUE(everything(model, optimizer) == saved);
      train_until(model, optimizer, 2);
      ++harmless;
    } catch (const CheckpointError&) {
      ++refused;
    }
    return everything(model, optimizer) == later;
  };
  for (const std::string& name : names_in(path)) {
    const std::string file = path + "/" + name;
    const std::string original = read_file(file);
    std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
    const auto put = [&](std::size_t at, int byte) {
      stream.seekp(static_cast<std::streamoff>(at)).put(static_cast<char>(byte)).flush();
    };
    for (std::size_t at = 0; at < original.size(); ++at) {
      for (const int mask : {1 << at % 8, 0xFF}) {
        put(at, original[at] ^ mask);
        ASSERT_TRUE(try_load()) << name << " flipped at " << at;
      }
      put(at, original[at]);
    }
    const int harmless_flips = harmless;
    for (std::size_t size = original.size(); size-- > 0;) {
      std::filesystem::resize_file(file, size);
      ASSERT_TRUE(try_load()) << name << " cut to " << size;
    }
    EXPECT_EQ(harmless, harmless_flips);
    write_file(file, original);
  }
  EXPECT_GT(refused, 6000);
  EXPECT_LT(harmless, 8);  // the padding of the data file's header
}

TEST(ModelLimit, IsToldAtConstruction) {
  CPU_ONLY();
  const std::vector<Parameter> too_many(1'000'001);
  EXPECT_TRUE(throws_naming([&] { FP8Optimizer(too_many, {}, Context{}); }, {"1000001 tensors", "1000000"}));
}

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
