// Writes a snapshot and commits it while training goes on. The thread makes no collective call, so rank 0
// learns that the others are done by seeing their files.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "checkpoint/file_system.h"
#include "checkpoint/io/commit.h"
#include "comm/host_collectives.h"
#include "fp8opt/detail/base/process.h"

namespace fp8opt::detail {

class BackgroundSave {
 public:
  struct Job {
    std::shared_ptr<FileSystem> files;
    Destination destination;
    std::string file_name;
    std::string snapshot;  // this rank's data file

    // On rank 0 only.
    std::unique_ptr<Transaction> transaction;
    Manifest manifest;
  };

  // The save belongs to the process that began it. A forked child has no thread to wait for, and must not
  // remove the parent's files, so it lets its copy be.
  struct EndIfOurs {
    void operator()(BackgroundSave* save) const {
      if (save->is_ours()) delete save;
    }
  };
  using Pointer = std::unique_ptr<BackgroundSave, EndIfOurs>;

  explicit BackgroundSave(Job job);
  // Lets the save end, and logs an error that nothing has thrown.
  ~BackgroundSave();

  bool is_ours() const { return process_.is_current(); }

  // Collective. Waits, and throws any rank's error on all.
  const Destination& finish(const HostCollectives& world);
  // For a save that has failed on another rank.
  void give_up();

 private:
  using Clock = std::chrono::steady_clock;

  void run();
  void write();
  void wait_for_peers();
  void wait_until_written();
  void stop_waiting_after(Clock::duration patience);

  Process process_;
  Job job_;
  bool reported_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  Clock::time_point deadline_ = Clock::time_point::max();
  bool has_written_ = false;  // or has failed to
  std::exception_ptr write_error_;
  std::exception_ptr commit_error_;
  std::jthread thread_;
};

}  // namespace fp8opt::detail
