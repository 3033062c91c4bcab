// Saving on mounts that lack something, or that answer as NFS, Lustre and FUSE do.
#include <gmock/gmock.h>

#include "tests/faults/mount.h"
#include "tests/faults/trainee.h"
#include "tests/support/errors.h"
#include "tests/tools/run_cli.h"

namespace fp8opt::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Mounts : public testing::Test {
 protected:
  void save_three_steps(Trainee& trainee, const std::string& path, const SaveOptions& options) {
    for (const int step : {1, 2, 3}) {
      trainee.train_until(step);
      trainee.optimizer.save(path, options);
    }
    trainee.optimizer.wait_for_save();
    Trainee resumed;
    resumed.optimizer.load(path);
    EXPECT_TRUE(resumed.is_whole_at(3));
  }

  Mount mount_;
  std::string path_ = mount_ / "c";
  Trainee trainee_;
};

TEST_F(Mounts, AnUploadThatFailsAtCloseFailsTheSave) {
  trainee_.optimizer.save(path_);
  trainee_.train_until(1);
  for (const std::string name : {"rank00000", "index", "manifest"}) {
    for (const int error : {EIO, ENOSPC, EDQUOT, EINTR}) {
      mount_.before = [&](const FileCall& call) {
        return call.name == "close" && call.writes && call.path.find(name) != std::string::npos ? error : 0;
      };
      EXPECT_TRUE(throws_naming<IoError>([&] { trainee_.optimizer.save(path_); }, {"cannot close", name}));
      EXPECT_EQ(saved_step(path_), 0);
    }
  }
}

TEST_F(Mounts, WhatAMountLacksCostsOneWarning) {
  const std::vector<std::pair<std::string, std::function<bool(const FileCall&)>>> lacks{
      {"cannot lock", [](const FileCall& call) { return call.name == "flock"; }},
      {"cannot sync '", [](const FileCall& call) { return call.name == "fsync" && call.writes; }},
      {"cannot sync the directory",
       [](const FileCall& call) { return call.name == "fsync" && !call.writes; }}};
  for (const auto& lack : lacks) {
    for (const int error : {ENOSYS, EOPNOTSUPP, EINVAL, 524}) {
      mount_.before = [&](const FileCall& call) { return lack.second(call) ? error : 0; };
      const auto warnings = collect_warnings();
      Trainee trainee;
      save_three_steps(trainee, path_, {.keep_last = 2});
      EXPECT_THAT(*warnings, ElementsAre(HasSubstr(lack.first))) << "errno " << error;
      std::filesystem::remove_all(path_);
    }
  }
}

TEST_F(Mounts, ASignalMayInterruptAnyCallButClose) {
  bool interrupts = false;
  mount_.before = [&](const FileCall& call) {
    if (call.name == "close") return 0;
    interrupts = !interrupts;
    return interrupts ? EINTR : 0;
  };
  save_three_steps(trainee_, path_, {.keep_last = 2});
  EXPECT_THAT(names_in(path_), ElementsAre("fp8opt.lock", "step-00000002", "step-00000003"));
}

// Mountpoint for Amazon S3 neither renames nor opens an existing file for writing.
TEST_F(Mounts, AnObjectStoreTakesCheckpoints) {
  trainee_.optimizer.save(path_);  // as if copied there
  mount_.before = [](const FileCall& call) {
    if (call.name == "open" && call.writes && std::filesystem::exists(call.path)) return EPERM;
    return call.name == "rename" ? ENOSYS : 0;
  };
  save_three_steps(trainee_, path_, {.background = true});
  EXPECT_THAT(names_in(path_), ElementsAre("fp8opt-000004-committed", "fp8opt-000004-index.safetensors",
                                           "fp8opt-000004-manifest.json",
                                           "fp8opt-000004-rank00000.safetensors", "fp8opt.lock"));
  Trainee other;
  save_three_steps(other, mount_ / "run", {.keep_last = 1});
  EXPECT_THAT(names_in(mount_ / "run"), ElementsAre("fp8opt.lock", "step-00000003"));
  EXPECT_EQ(run_cli({"verify", mount_ / "run"}).status, 0);

  mount_.before = nullptr;  // and back on a disk
  trainee_.train_until(4);
  trainee_.optimizer.save(path_);
  EXPECT_EQ(saved_step(path_), 4);
  EXPECT_EQ(names_in(path_).size(), 4U);
}

TEST_F(Mounts, ACommandThatNeedsARenameSaysSoBeforeItWrites) {
  trainee_.optimizer.save(path_);
  mount_.before = [](const FileCall& call) {
    EXPECT_NE(call.name, "pwrite");
    return call.name == "rename" ? ENOSYS : 0;
  };
  const CliResult result = run_cli({"export", path_, mount_ / "out"});
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, HasSubstr("cannot rename"));
  EXPECT_THAT(names_in(mount_ / ""), ElementsAre("c"));
}

// NFS would keep it under a hidden name, and its directory with it.
TEST_F(Mounts, NoFileIsRemovedWhileItIsOpen) {
  int removals = 0;
  mount_.before = [&](const FileCall& call) {
    removals += call.name == "remove" ? 1 : 0;
    EXPECT_FALSE(call.name == "remove" && is_open(call.path)) << call.path;
    return 0;
  };
  save_three_steps(trainee_, path_, {.keep_last = 1});
  EXPECT_GE(removals, 10);
}

TEST_F(Mounts, ARenameThatWasSentTwiceHasSucceeded) {
  mount_.before = [&](const FileCall& call) {
    if (call.name != "rename") return 0;
    std::filesystem::rename(call.path, path_ + "/manifest.json");
    return ENOENT;
  };
  save_three_steps(trainee_, path_, {});
}

TEST_F(Mounts, ASaveMakesNoMoreCallsAsCheckpointsAccumulate) {
  std::vector<int> calls;
  mount_.before = [&](const FileCall& /*call*/) { return ++calls.back(), 0; };
  for (int step = 1; step <= 12; ++step) {
    trainee_.train_until(step);
    calls.push_back(0);
    trainee_.optimizer.save(path_, {.keep_last = 12});
  }
  EXPECT_EQ(calls.back(), calls[1]);
}

}  // namespace
}  // namespace fp8opt::test
