#include <fmt/format.h>

#include <atomic>
#include <deque>
#include <future>
#include <mutex>
#include <semaphore>
#include <thread>

#include "base/fork.h"
#include "comm/deadline.h"
#include "comm/membership.h"
#include "fp8opt/detail/tensor/cuda/stream.h"
#include "fp8opt/nccl.h"

namespace fp8opt {
namespace {

using detail::check_cuda;
using detail::DeviceGuard;
using detail::new_event;
using detail::Seconds;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kWatchPeriod{20};
constexpr std::chrono::seconds kGrace{1};          // for a call to give up by itself
constexpr std::chrono::seconds kLongestAbort{10};  // one that takes longer is waiting for a graph
constexpr std::chrono::years kLongestCall{1};      // keeps an infinite deadline within the clock's range

ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = ncclCommGetAsyncError(comm, &state);
  return asked == ncclSuccess ? state : asked;
}

// A non-blocking communicator finishes a call in the background. Still in progress means too late.
ncclResult_t settle(ncclResult_t result, ncclComm_t comm, Seconds deadline) {
  if (result != ncclInProgress) return result;
  detail::poll_until(deadline, [&] {
    result = state_of(comm);
    return result != ncclInProgress;
  });
  return result;
}

std::string failure_text(int rank, int size, const char* operation, ncclResult_t result, Seconds deadline) {
  if (result == ncclInProgress) {
    return fmt::format("rank {} of {} waited {} s for a peer in {}; it is dead, stalled or in another call",
                       rank, size, deadline.count(), operation);
  }
  return fmt::format("{} failed on rank {} of {}: {}; NCCL_DEBUG=WARN tells more", operation, rank, size,
                     ncclGetErrorString(result));
}

void prepare_own_thread(int device) {
  // First, or the next call would start a context on device 0.
  detail::warn_cuda(cudaSetDevice(device), "starting a thread for NCCL");
  // Otherwise this thread's calls would spoil a capture on another.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  detail::warn_cuda(cudaThreadExchangeStreamCaptureMode(&mode), "starting a thread for NCCL");
}

// An abort frees the streams at once, but returns only when every graph that uses the communicator is gone.
// The caller may be the one who holds such a graph.
std::future<void> abort_in_background(ncclComm_t comm, int device) {
  std::packaged_task<void()> task([comm, device] {
    prepare_own_thread(device);
    ncclCommAbort(comm);
  });
  std::future<void> ended = task.get_future();
  std::thread(std::move(task)).detach();
  return ended;
}

// A non-blocking communicator launches from a thread of its own, where cudaStreamPerThread is another stream.
// Work for that stream makes a detour over one that is the same on every thread.
class Detour {
 public:
  Detour() = default;
  Detour(const Detour&) = delete;
  Detour& operator=(const Detour&) = delete;
  ~Detour() {
    if (reached_ != nullptr) detail::warn_cuda(cudaEventDestroy(reached_), "destroying an event");
    if (side_ != nullptr) detail::warn_cuda(cudaStreamDestroy(side_), "destroying a stream");
  }

  cudaStream_t enter(cudaStream_t stream) {
    if (stream != cudaStreamPerThread) return stream;
    if (side_ == nullptr) {
      check_cuda(cudaStreamCreateWithFlags(&side_, cudaStreamNonBlocking), "creating a stream");
    }
    order(stream, side_);
    return side_;
  }

  void leave(cudaStream_t stream) {
    if (stream == cudaStreamPerThread) order(side_, stream);
  }

 private:
  void order(cudaStream_t first, cudaStream_t second) {
    if (reached_ == nullptr) reached_ = new_event();
    check_cuda(cudaEventRecord(reached_, first), "recording an event");
    check_cuda(cudaStreamWaitEvent(second, reached_), "ordering two streams");
  }

  cudaStream_t side_ = nullptr;
  cudaEvent_t reached_ = nullptr;
};

// A thread watches the queued work. When nothing has finished for as long as the deadline, or on an error, it
// aborts the communicator, which frees the stream. That time includes the loop's kernels ahead on the stream.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(ncclComm_t comm, bool owned, Seconds deadline)
      : comm_(comm), owned_(owned), deadline_(deadline) {
    if (ncclCommUserRank(comm, &rank_) != ncclSuccess || ncclCommCount(comm, &size_) != ncclSuccess ||
        ncclCommCuDevice(comm, &device_) != ncclSuccess) {
      throw ArgumentError("nccl_communicator was given an ncclComm_t that is not ready for use");
    }
    watchdog_ = std::thread([this] { watch(); });
  }

  ~NcclCommunicator() override {
    closing_.release();
    watchdog_.join();
    for (const Pending& operation : pending_) spare_events_.push_back(operation.done);
    for (cudaEvent_t event : spare_events_) detail::warn_cuda(cudaEventDestroy(event), "destroying an event");
    if (owned_ && !failed_) {
      const ncclResult_t result = settle(ncclCommFinalize(comm_), comm_, deadline_);
      if (result == ncclSuccess) {
        ncclCommDestroy(comm_);
      } else {
        aborted_ = abort_in_background(comm_, device_);
      }
    }
    if (aborted_.valid()) aborted_.wait_for(std::min<Seconds>(deadline_ + kGrace, kLongestAbort));
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  Backend backend() const override { return Backend::cuda; }

  void sum(std::uint64_t* values, std::size_t count, void* stream) override {
    queue("an all-reduce", stream, [&](cudaStream_t on) {
      return ncclAllReduce(values, values, count, ncclUint64, ncclSum, comm_, on);
    });
  }

  void max(std::uint32_t* values, std::size_t count, void* stream) override {
    queue("an all-reduce", stream, [&](cudaStream_t on) {
      return ncclAllReduce(values, values, count, ncclUint32, ncclMax, comm_, on);
    });
  }

  void all_gather(void* parts, std::size_t bytes_per_part, void* stream) override {
    const std::byte* own = static_cast<std::byte*>(parts) + rank_ * bytes_per_part;
    queue("an all-gather", stream,
          [&](cudaStream_t on) { return ncclAllGather(own, parts, bytes_per_part, ncclUint8, comm_, on); });
  }

  void exchange(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives,
                void* stream) override {
    if (sends.empty() && receives.empty()) return;
    queue("an exchange", stream, [&](cudaStream_t on) {
      ncclResult_t refusal = ncclSuccess;
      const auto note = [&](ncclResult_t result) {
        if (result != ncclSuccess && result != ncclInProgress) refusal = result;
      };
      note(ncclGroupStart());
      for (const Transfer& send : sends)
        note(ncclSend(send.data, send.bytes, ncclUint8, send.peer, comm_, on));
      for (const Transfer& receive : receives) {
        note(ncclRecv(receive.data, receive.bytes, ncclUint8, receive.peer, comm_, on));
      }
      const ncclResult_t ended = ncclGroupEnd();
      return refusal == ncclSuccess ? ended : refusal;
    });
  }

  void check() override {
    detail::require_same_process(process_);
    const std::lock_guard lock(mutex_);
    poll_for_errors();
    throw_any_failure();
  }

 private:
  struct Pending {
    cudaEvent_t done;
    const char* operation;
  };

  template <class Call>
  void queue(const char* operation, void* stream, const Call& call) {
    detail::require_same_process(process_);
    const std::lock_guard lock(mutex_);
    throw_any_failure();
    const DeviceGuard guard(device_);
    const auto on = static_cast<cudaStream_t>(stream);
    const ncclResult_t result = settle(call(detour_.enter(on)), comm_, deadline_);
    if (result != ncclSuccess) give_up(operation, result);
    throw_any_failure();
    detour_.leave(on);

    // What a graph captures runs later, out of the watchdog's sight.
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check_cuda(cudaStreamIsCapturing(on, &capture), "asking about a stream");
    if (capture != cudaStreamCaptureStatusNone) return;
    if (spare_events_.empty()) spare_events_.push_back(new_event());
    check_cuda(cudaEventRecord(spare_events_.back(), on), "recording an event");
    if (pending_.empty()) last_progress_ = Clock::now();
    pending_.push_back({spare_events_.back(), operation});
    spare_events_.pop_back();
  }

  void watch() {
    prepare_own_thread(device_);
    for (bool closing = false; !failed_;) {
      closing = closing_.try_acquire_for(kWatchPeriod) || closing;
      // A blocking communicator can hang inside a call. Aborting it from here is then the only way out.
      const std::unique_lock lock(mutex_, std::min<Seconds>(deadline_ + kGrace, kLongestCall));
      if (!lock) return give_up("a call of NCCL", ncclInProgress);
      if (!failed_) inspect();
      if (closing && pending_.empty()) return;
    }
  }

  void inspect() {
    while (!pending_.empty()) {
      const cudaError_t status = cudaEventQuery(pending_.front().done);
      if (status == cudaErrorNotReady) break;
      if (status != cudaSuccess) return give_up(pending_.front().operation, ncclUnhandledCudaError);
      spare_events_.push_back(pending_.front().done);
      pending_.pop_front();
      last_progress_ = Clock::now();
    }
    // Polling races with any other call, and the owner of a borrowed communicator does not take the lock.
    if (owned_) poll_for_errors();
    if (!pending_.empty() && Clock::now() - last_progress_ > deadline_) {
      give_up(pending_.front().operation, ncclInProgress);
    }
  }

  void poll_for_errors() {
    if (failed_) return;
    const ncclResult_t state = state_of(comm_);
    if (state == ncclSuccess || state == ncclInProgress) return;
    give_up(pending_.empty() ? "NCCL" : pending_.front().operation, state);
  }

  void throw_any_failure() const {
    if (failed_) throw CommunicationError(failure_);
  }

  // The failure is known before the abort lets the stream go on, so no one trusts what it then computes.
  void give_up(const char* operation, ncclResult_t result) {
    std::call_once(giving_up_, [&] {
      failure_ = failure_text(rank_, size_, operation, result, deadline_);
      failed_ = true;
      aborted_ = abort_in_background(comm_, device_);
    });
  }

  ncclComm_t comm_;
  bool owned_;
  Seconds deadline_;
  int rank_ = 0;
  int size_ = 1;
  int device_ = 0;
  detail::Process process_;

  std::string failure_;  // written once, before failed_
  std::atomic<bool> failed_ = false;

  std::binary_semaphore closing_{0};
  std::once_flag giving_up_;
  std::future<void> aborted_;

  std::timed_mutex mutex_;  // NCCL takes one thread at a time; it also guards the fields below
  Detour detour_;
  std::deque<Pending> pending_;
  std::vector<cudaEvent_t> spare_events_;
  Clock::time_point last_progress_;
  std::thread watchdog_;
};

// Rank 0's id, and whether every rank could select its device, in one sum.
ncclUniqueId share_id(Communicator& host, int device) {
  struct {
    ncclUniqueId id;
    std::uint64_t failures;
  } shared{};
  int device_count = 0;
  const bool has_device =
      cudaGetDeviceCount(&device_count) == cudaSuccess && device >= 0 && device < device_count;
  const ncclResult_t made = has_device && host.rank() == 0 ? ncclGetUniqueId(&shared.id) : ncclSuccess;
  shared.failures = has_device && made == ncclSuccess ? 0 : 1;
  host.sum(reinterpret_cast<std::uint64_t*>(&shared), sizeof shared / sizeof(std::uint64_t), nullptr);

  if (!has_device) {
    throw DeviceError(fmt::format("rank {} asks for CUDA device {}, but sees {} devices", host.rank(), device,
                                  device_count));
  }
  if (made != ncclSuccess)
    throw CommunicationError(failure_text(0, host.size(), "ncclGetUniqueId", made, {}));
  if (shared.failures != 0) {
    throw CommunicationError(fmt::format("{} of {} ranks cannot start NCCL; their own errors say why",
                                         shared.failures, host.size()));
  }
  return shared.id;
}

}  // namespace

std::shared_ptr<Communicator> nccl_communicator(ncclComm_t comm, std::chrono::duration<double> deadline) {
  if (comm == nullptr) throw ArgumentError("nccl_communicator was given a null ncclComm_t");
  return detail::make_process_bound<NcclCommunicator>(comm, false, detail::checked_deadline(deadline));
}

std::shared_ptr<Communicator> nccl_communicator_from(const std::shared_ptr<Communicator>& host, int device,
                                                     std::chrono::duration<double> deadline) {
  if (!host || host->backend() != Backend::cpu) {
    throw ArgumentError(
        "nccl_communicator_from needs a communicator of the CPU backend, such as "
        "mpi_communicator(MPI_COMM_WORLD)");
  }
  detail::checked_deadline(deadline);
  const ncclUniqueId id = share_id(*host, device);

  const DeviceGuard guard(device);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  ncclResult_t result = ncclCommInitRankConfig(&comm, host->size(), id, host->rank(), &config);
  // A non-blocking start may report success while it is still under way.
  if (result == ncclSuccess || result == ncclInProgress) result = settle(ncclInProgress, comm, deadline);
  if (result != ncclSuccess) {
    if (comm != nullptr) ncclCommAbort(comm);
    throw CommunicationError(failure_text(host->rank(), host->size(), "the start of NCCL", result, deadline));
  }
  return detail::make_process_bound<NcclCommunicator>(comm, true, deadline);
}

}  // namespace fp8opt
