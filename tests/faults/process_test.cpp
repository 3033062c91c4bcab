// What the process does while a background save is in the middle of its data file.
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <future>

#include "tests/faults/mount.h"
#include "tests/faults/trainee.h"
#include "tests/support/errors.h"
#include "tests/support/forked.h"

namespace fp8opt::test {
namespace {

class DuringASave : public testing::Test {
 protected:
  ~DuringASave() override { std::filesystem::current_path(start_); }

  // Returns once the save's thread has stopped at its first write.
  void begin_save(const std::string& path) {
    mount_.before = [this](const FileCall& call) {
      if (call.name != "pwrite" || has_stopped_.exchange(true)) return 0;
      pthread_sigmask(SIG_BLOCK, nullptr, &blocked_in_the_save_);
      stopped_.set_value();
      released_.get_future().wait();
      return 0;
    };
    trainee_->train_until(1);
    trainee_->optimizer.save(path, {.keep_last = 1, .background = true});
    stopped_.get_future().wait();
  }

  void expect_save_to_end() {
    released_.set_value();
    trainee_->optimizer.wait_for_save();
    EXPECT_EQ(saved_step(path_), 1);
  }

  std::filesystem::path start_ = std::filesystem::current_path();
  Mount mount_;
  std::string path_ = mount_ / "run";
  std::atomic<bool> has_stopped_ = false;
  std::promise<void> stopped_;
  std::promise<void> released_;
  sigset_t blocked_in_the_save_{};
  std::optional<Trainee> trainee_{std::in_place};
};

TEST_F(DuringASave, AChildMayDestroyTheOptimizer) {
  begin_save(path_);
  EXPECT_TRUE(passes_in_a_child([&] { trainee_.reset(); }));
  Trainee other;
  EXPECT_TRUE(
      throws_naming<IoError>([&] { other.optimizer.save(path_, {.keep_last = 1}); }, {"another writer"}));
  expect_save_to_end();
}

TEST_F(DuringASave, AChildMayTrainAndSaveForItself) {
  begin_save(path_);
  EXPECT_TRUE(passes_in_a_child([&] {
    trainee_->optimizer.wait_for_save();
    trainee_->train_until(2);
    EXPECT_TRUE(throws_naming<IoError>([&] { trainee_->optimizer.save(path_, {.keep_last = 1}); },
                                       {"another writer"}));
    trainee_->optimizer.save(mount_ / "childs");
  }));
  EXPECT_EQ(saved_step(mount_ / "childs"), 2);
  expect_save_to_end();
}

// The trainer dies in its save, and a worker that it has forked lives on until the pipe closes.
TEST_F(DuringASave, AnOrphanedWorkerDoesNotLockOutTheRestart) {
  std::array<int, 2> lifeline{};
  std::array<int, 2> started{};
  ASSERT_EQ(pipe(lifeline.data()) + pipe(started.data()), 0);
  EXPECT_TRUE(passes_in_a_child([&] {
    begin_save(path_);
    if (fork() != 0) return;
    close(lifeline[1]);
    char byte = 0;
    std::_Exit(write(started[1], &byte, 1) + read(lifeline[0], &byte, 1) == 1 ? 0 : 1);
  }));
  close(started[1]);
  char byte = 0;
  EXPECT_EQ(read(started[0], &byte, 1), 1);
  trainee_->train_until(2);
  EXPECT_NO_THROW(trainee_->optimizer.save(path_, {.keep_last = 1}));
  for (const int end : {lifeline[0], lifeline[1], started[0]}) close(end);
}

TEST_F(DuringASave, TheWorkingDirectoryAndALinkMayChange) {
  std::filesystem::create_directories(path_);
  std::filesystem::create_directories(mount_ / "elsewhere/link");
  std::filesystem::create_directory_symlink(path_, mount_ / "link");
  std::filesystem::current_path(mount_ / "");
  begin_save("link");
  std::filesystem::current_path(mount_ / "elsewhere");
  std::filesystem::remove(mount_ / "link");
  expect_save_to_end();
  EXPECT_THAT(names_in(mount_ / "elsewhere/link"), testing::IsEmpty());
}

TEST_F(DuringASave, SignalsGoToTheProgramsOwnThreads) {
  begin_save(path_);
  sigset_t here;
  pthread_sigmask(SIG_BLOCK, nullptr, &here);
  for (const int signal : {SIGTERM, SIGUSR1, SIGCHLD}) {
    EXPECT_EQ(sigismember(&blocked_in_the_save_, signal), 1);
    EXPECT_EQ(sigismember(&here, signal), 0);
  }
  expect_save_to_end();
}

TEST_F(DuringASave, ADaemonsOutputDoesNotLandInTheCheckpoint) {
  EXPECT_TRUE(passes_in_a_child([&] {
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) close(stream);
    begin_save(path_);
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
      EXPECT_EQ(write(stream, "log", 3), -1);
    expect_save_to_end();
  }));
}

}  // namespace
}  // namespace fp8opt::test
