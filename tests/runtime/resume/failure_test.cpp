#include <gmock/gmock.h>

#include <future>

#include "runtime/runtime.h"
#include "tests/checkpoint/memory_file_system.h"
#include "tests/checkpoint/scratch.h"
#include "tests/runtime/resume/training.h"
#include "tests/support/backend.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

using Outcome = MemoryFileSystem::Outcome;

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

}  // namespace
}  // namespace fp8opt::test
