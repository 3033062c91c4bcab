// Fails every file-system call of a save in turn, and after each call loads every state that a power loss
// could leave, so leaving out any one sync fails a test. It also kills a real writer at random.
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <random>

#include "checkpoint/format/file_names.h"
#include "checkpoint/io/atomic_file.h"
#include "tests/checkpoint/memory_file_system.h"
#include "tests/checkpoint/sample.h"
#include "tests/checkpoint/scratch.h"

namespace fp8opt::test {
namespace {

using detail::make_posix_file_system;
using Outcome = MemoryFileSystem::Outcome;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr const char* kPath = "runs/a";

// Makes saves, and after every call looks at everything that a power loss could leave.
class PowerLossWatch {
 public:
  using Interference = std::function<Outcome(const std::string& call)>;

  PowerLossWatch(int keep_last, Interference interfere) : keep_last_(keep_last) {
    files->before = [this, interfere = std::move(interfere)](const std::string& call) {
      look();
      return interfere(call);
    };
  }

  bool save(std::int64_t step) {
    attempted_ = step;
    try {
      save_sample(files, {kPath, keep_last_, step});
      acknowledged = step;
    } catch (const IoError&) {
      ++failures;
    }
    look();
    return acknowledged == step;
  }

  std::shared_ptr<MemoryFileSystem> files = std::make_shared<MemoryFileSystem>();
  std::int64_t acknowledged = kNoSample;
  int failures = 0;
  int losses = 0;
  bool watching = true;

 private:
  void look() {
    for (std::size_t subset = 0; watching && losses == 0 && subset < files->power_loss_count(); ++subset) {
      const std::int64_t step = sample_step(files->after_power_loss(subset), kPath);
      if (step < acknowledged || step > attempted_) ++losses;
    }
  }

  int keep_last_;
  std::int64_t attempted_ = kNoSample;
};

struct History {
  int syncs = 0;
  int losses = 0;
};

// A first save, a second, one that fails just after its rename, and one that has to clear that up.
History run_saves(int keep_last, int skipped_sync) {
  History history;
  bool sabotage = false;
  std::string previous;
  PowerLossWatch watch(keep_last, [&](const std::string& call) {
    if (std::exchange(previous, call) == "rename" && sabotage) return Outcome::fail;
    return call.starts_with("sync") && history.syncs++ == skipped_sync ? Outcome::skip : Outcome::proceed;
  });
  for (const std::int64_t step : {1, 2, 3, 4}) {
    sabotage = step == 3 && keep_last == 0;
    if (step == 3 && !sabotage) break;
    EXPECT_EQ(watch.save(step), !sabotage);
  }
  history.losses = watch.losses;
  return history;
}

class Durability : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(KeepLast, Durability, testing::Values(0, 1));

TEST_P(Durability, NoPowerLossLosesACheckpointAndEverySyncIsNeeded) {
  const History sound = run_saves(GetParam(), -1);
  EXPECT_EQ(sound.losses, 0);
  ASSERT_GE(sound.syncs, 10);
  for (int sync = 0; sync < sound.syncs; ++sync) {
    EXPECT_GT(run_saves(GetParam(), sync).losses, 0) << "sync " << sync << " is not needed";
  }
}

TEST_P(Durability, NoPowerLossLosesOneWhereNothingCanBeRenamed) {
  PowerLossWatch watch(GetParam(), [](const std::string& /*call*/) { return Outcome::proceed; });
  // A single checkpoint also comes from a file system that can, and goes back to one.
  for (const bool can_rename :
       GetParam() == 0 ? std::vector{true, false, false, true} : std::vector{false, false}) {
    const std::int64_t step = watch.acknowledged + 1;
    watch.files->can_rename = can_rename;
    EXPECT_TRUE(watch.save(step));
  }
  EXPECT_EQ(watch.losses, 0);
}

// The restart saves at another step than the killed save did, and so into another directory.
TEST(KilledSave, LeavesNothingThatFillsADiskWithRoomForOneMore) {
  constexpr int kKeepLast = 2;
  for (const std::int64_t killed_step : {15, 20, 30, 50}) {
    const auto files = std::make_shared<MemoryFileSystem>();
    for (const int step : {10, 20}) save_sample(files, {kPath, kKeepLast, step}, 20'000);
    const std::int64_t one_checkpoint = files->used_bytes() / kKeepLast;
    std::vector<std::shared_ptr<MemoryFileSystem>> survivors;
    files->before = [&](const std::string& /*call*/) {
      survivors.push_back(files->after_kill());
      return Outcome::proceed;
    };
    save_sample(files, {kPath, kKeepLast, killed_step}, 20'000);
    ASSERT_GT(survivors.size(), 20U);
    for (const auto& survivor : survivors) {
      const std::int64_t resumed = sample_step(survivor, kPath);
      ASSERT_THAT(resumed, testing::AnyOf(20, killed_step));
      if (resumed < 20) continue;  // a rollback, whose later steps are kept besides
      survivor->capacity = (kKeepLast + 1) * one_checkpoint;
      ASSERT_NO_THROW(save_sample(
          survivor, {.path = kPath, .keep_last = kKeepLast, .step = resumed + 1, .follows = resumed},
          20'000));
      EXPECT_EQ(survivor->used_bytes(), kKeepLast * one_checkpoint);
    }
  }
}

// Step 30 is damaged, or is of a branch that the run has left.
TEST(Rollback, WhatTheRunHasReachedAgainDoesNotFillTheDisk) {
  for (const std::int64_t step : {30, 35}) {
    const auto files = std::make_shared<MemoryFileSystem>();
    for (const int earlier : {10, 20, 30}) save_sample(files, {kPath, 3, earlier}, 20'000);
    files->capacity = files->used_bytes() + 100;
    save_sample(files, {.path = kPath, .keep_last = 2, .step = step, .follows = 20}, 20'000);
    EXPECT_THAT(checkpoints_at(*files, kPath),
                ElementsAre(HasSubstr(std::to_string(step)), HasSubstr("step-00000020")));
  }
}

TEST(Rollback, APowerLossLeavesTheEndOfTheOldBranchOrOfTheNew) {
  const auto files = std::make_shared<MemoryFileSystem>();
  for (const int step : {10, 20, 30, 40}) save_sample(files, {kPath, 4, step});
  std::set<std::int64_t> resumed;
  const auto look = [&](const std::string& /*call*/) {
    for (std::size_t subset = 0; subset < files->power_loss_count(); ++subset) {
      resumed.insert(sample_step(files->after_power_loss(subset), kPath));
    }
    return Outcome::proceed;
  };
  files->before = look;
  save_sample(files, {.path = kPath, .keep_last = 4, .step = 15, .follows = 10});
  EXPECT_THAT(resumed, testing::IsSubsetOf({15, 40}));
  resumed.clear();
  look("the end");
  EXPECT_THAT(resumed, ElementsAre(15));
}

// Returns whether the save got as far as the call. With `lasting`, every later call goes wrong too.
bool survives_fault(int keep_last, bool can_rename, Outcome fault, bool lasting, int faulty_call) {
  int calls = 0;
  bool armed = false;
  PowerLossWatch watch(keep_last, [&](const std::string& /*call*/) {
    if (!armed) return Outcome::proceed;
    const int call = calls++;
    return call == faulty_call || (lasting && call > faulty_call) ? fault : Outcome::proceed;
  });
  watch.files->can_rename = can_rename;
  watch.watching = false;
  watch.save(1);
  armed = true;
  const bool saved = watch.save(2);
  armed = false;
  EXPECT_TRUE(saved || fault != Outcome::short_write);
  EXPECT_THAT(sample_step(watch.files, kPath), testing::AnyOf(2, watch.acknowledged))
      << "call " << faulty_call;

  // Power may also fail at once, or in the first call of the next save.
  watch.watching = true;
  watch.files->before("look");
  watch.watching = false;
  EXPECT_EQ(watch.losses, 0) << "call " << faulty_call;
  EXPECT_TRUE(watch.save(3));
  EXPECT_EQ(sample_step(watch.files, kPath), 3);
  EXPECT_EQ(watch.files->list(kPath).size(), keep_last == 0 ? (can_rename ? 4U : 5U) : 2U)
      << "files were left behind";
  return calls > faulty_call;
}

TEST_P(Durability, FailingEachCallInTurnKeepsTheOldOrTheNew) {
  for (const Outcome fault : {Outcome::fail, Outcome::fail_late, Outcome::short_write}) {
    for (const bool lasting : {false, true}) {
      for (const bool can_rename : {true, false}) {
        int call = 0;
        while (survives_fault(GetParam(), can_rename, fault, lasting, call)) ++call;
        EXPECT_GT(call, 20);
      }
    }
  }
}

// The child reports each step that it has saved, and is killed at a random moment.
TEST_P(Durability, KillingARealWriterKeepsTheOldOrTheNew) {
  const Scratch scratch;
  const auto files = make_posix_file_system();
  std::mt19937 random(7);
  for (int round = 0; round < 25; ++round) {
    const std::int64_t before = sample_step(files, scratch / "run");
    std::array<int, 2> pipe_ends{};
    ASSERT_EQ(pipe(pipe_ends.data()), 0);
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    for (std::int64_t step = before + 1; child == 0; ++step) {
      save_sample(files, {scratch / "run", GetParam(), step}, 20'000);
      if (::write(pipe_ends[1], &step, sizeof step) < 0) _exit(1);
    }
    close(pipe_ends[1]);
    std::int64_t acknowledged = 0;
    EXPECT_GT(read(pipe_ends[0], &acknowledged, sizeof acknowledged), 0);
    usleep(random() % 8000);
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    while (read(pipe_ends[0], &acknowledged, sizeof acknowledged) > 0) continue;
    close(pipe_ends[0]);
    ASSERT_THAT(sample_step(files, scratch / "run"), testing::AnyOf(acknowledged, acknowledged + 1));
  }
}

class Commit : public testing::Test {
 protected:
  Scratch scratch_;
  std::string path_ = scratch_ / "run";
  std::shared_ptr<detail::FileSystem> files_ = make_posix_file_system();
};

TEST_F(Commit, RefusesASecondWriter) {
  for (const int keep_last : {0, 2}) {
    const std::string path = path_ + std::to_string(keep_last);
    {
      const detail::Transaction first(files_, {path, keep_last, 1});
      EXPECT_THAT(
          [&] {
            save_sample(files_, {path, keep_last, 2});
          },
          ThrowsMessage<IoError>(HasSubstr("another writer")));
    }
    save_sample(files_, {path, keep_last, 2});
  }
}

TEST_F(Commit, KeepsFilesThatItDidNotWrite) {
  save_sample(files_, {path_, 1, 1});
  const std::set<std::string> foreign{"notes.txt", "model.safetensors",
                                      "fp8opt-000001-rank00000.safetensors.bak",
                                      "fp8opt-1-rank0.safetensors"};
  for (const std::string& name : foreign) write_file(path_ + "/step-00000001/" + name, "mine");
  save_sample(files_, {path_, 1, 1});
  save_sample(files_, {path_, 1, 2});
  EXPECT_EQ(names_in(path_ + "/step-00000001"), foreign);
}

TEST_F(Commit, RefusesToReplaceAForeignManifestOrAFile) {
  std::filesystem::create_directory(path_);
  write_file(path_ + "/manifest.json", R"({"name": "a web app"})");
  EXPECT_THAT(
      [&] {
        save_sample(files_, {path_, 0, 1});
      },
      ThrowsMessage<IoError>(HasSubstr("did not write")));
  EXPECT_THAT(names_in(path_), ElementsAre("manifest.json"));
  EXPECT_THAT(
      [&] {
        save_sample(files_, {path_ + "/manifest.json", 0, 1});
      },
      ThrowsMessage<IoError>(HasSubstr("is a file")));
}

TEST_F(Commit, KeepsRunDirectoriesAndCheckpointsApart) {
  save_sample(files_, {path_, 2, 1});
  EXPECT_THAT([&] { save_sample(files_, {path_, 0, 2}); }, ThrowsMessage<IoError>(HasSubstr("keep_last")));
  EXPECT_THROW(save_sample(files_, {path_ + "/step-00000001", 2, 2}), IoError);
  EXPECT_THROW(save_sample(files_, {path_, -1, 2}), ArgumentError);
  EXPECT_THROW(save_sample(files_, {"", 0, 2}), ArgumentError);
}

TEST_F(Commit, KeepsTheLastOfARunAndWhatIsLaterOrLinked) {
  save_sample(files_, {scratch_ / "archive", 0, 5});
  save_sample(files_, {path_, 2, 900});
  std::filesystem::create_directory_symlink(scratch_ / "archive", path_ + "/step-00000005");
  for (const int step : {10, 20, 30}) save_sample(files_, {path_, 2, step});
  EXPECT_THAT(names_in(path_), ElementsAre("fp8opt.lock", "step-00000005", "step-00000020", "step-00000030",
                                           "step-00000900", "step-00000900.abandoned"));
  EXPECT_EQ(sample_step(files_, scratch_ / "archive"), 5);
}

TEST_F(Commit, AReaderThatHasVerifiedOutlivesTheNextSave) {
  save_sample(files_, {path_, 0, 1});
  const detail::CheckpointReader reader(files_, path_);
  const detail::CheckpointReader late(files_, path_);
  reader.verify_all();
  save_sample(files_, {path_, 0, 2});
  EXPECT_THROW(late.verify_all(), detail::ReplacedError);
  EXPECT_EQ(reader.read_bytes(reader.manifest().user_data), "1");
}

TEST_F(Commit, AnAtomicFileAppearsWholeOrNotAtAll) {
  { const detail::AtomicFile abandoned(files_, path_); }
  EXPECT_TRUE(names_in(scratch_ / "").empty());
  detail::AtomicFile file(files_, path_);
  file.file().write("abc", 3);
  file.file().finish();
  file.commit();
  EXPECT_EQ(read_file(path_), "abc");
  EXPECT_THROW(detail::AtomicFile(files_, path_), IoError);
}

}  // namespace
}  // namespace fp8opt::test
