#include "runtime/resume/background_save.h"

#include <algorithm>

#include "base/errors.h"
#include "base/float_mode.h"
#include "base/log.h"
#include "base/text.h"
#include "checkpoint/format/file_names.h"
#include "checkpoint/io/parallel.h"

namespace fp8opt::detail {
namespace {

constexpr std::chrono::milliseconds kPollInterval{100};
// For slower ranks once the optimizer is being destroyed, or for a network file system to show their files.
constexpr std::chrono::minutes kPatience{2};

template <class Work>
std::exception_ptr error_of(const Work& work) {
  try {
    work();
    return nullptr;
  } catch (const std::exception&) {
    return std::current_exception();
  }
}

void throw_any(const std::exception_ptr& error) {
  if (error) std::rethrow_exception(error);
}

}  // namespace

BackgroundSave::BackgroundSave(Job job) : job_(std::move(job)), thread_(start_thread([this] { run(); })) {}

BackgroundSave::~BackgroundSave() {
  wait_until_written();
  stop_waiting_after(kPatience);
  if (thread_.joinable()) thread_.join();
  try {
    if (!reported_) throw_any(write_error_ ? write_error_ : commit_error_);
  } catch (const std::exception& error) {
    unless_out_of_memory([&] {
      log_warning(fmt::format("the background save to {} failed: {}", quote(job_.destination.directory()),
                              error.what()));
    });
  }
}

const Destination& BackgroundSave::finish(const HostCollectives& world) {
  reported_ = true;
  wait_until_written();
  try {
    world.together([&] { throw_any(write_error_); });
  } catch (...) {
    give_up();
    throw;
  }
  stop_waiting_after(kPatience);
  thread_.join();
  world.together([&] { throw_any(commit_error_); });
  return job_.destination;
}

void BackgroundSave::give_up() {
  reported_ = true;
  stop_waiting_after({});
}

// After a failure the transaction stays until the ranks have all stopped writing, and then removes their
// files.
void BackgroundSave::run() {
  const IeeeMode ieee;
  const std::exception_ptr error = error_of([&] { write(); });
  {
    const std::lock_guard lock(mutex_);
    has_written_ = true;
    write_error_ = error;
  }
  changed_.notify_all();
  if (error || job_.transaction == nullptr) return;
  commit_error_ = error_of([&] {
    wait_for_peers();
    job_.transaction->commit(job_.manifest);
    job_.transaction.reset();
    job_.manifest = {};
  });
}

void BackgroundSave::write() {
  const std::string snapshot = std::move(job_.snapshot);
  const std::string path = join_path(job_.destination.directory(), job_.file_name);
  job_.files->write_file(path, snapshot);
  if (job_.transaction == nullptr) job_.files->write_file(path + std::string(kDoneSuffix));
}

void BackgroundSave::wait_for_peers() {
  const std::string directory = job_.destination.directory();
  for (std::size_t rank = 1; rank < job_.manifest.files.size(); ++rank) {
    const std::string path = join_path(directory, job_.manifest.files[rank].name);
    while (!job_.files->has_appeared(path + std::string(kDoneSuffix))) {
      std::unique_lock lock(mutex_);
      if (Clock::now() >= deadline_)
        fail<IoError>(
            "rank {} did not finish {} in time, so the checkpoint was not saved; that rank may be dead or "
            "stalled",
            rank, quote(path));
      changed_.wait_for(lock, kPollInterval);
    }
  }
}

void BackgroundSave::wait_until_written() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return has_written_; });
}

void BackgroundSave::stop_waiting_after(Clock::duration patience) {
  const std::lock_guard lock(mutex_);
  deadline_ = std::min(deadline_, Clock::now() + patience);
  changed_.notify_all();
}

}  // namespace fp8opt::detail
