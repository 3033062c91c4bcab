// The stand-in runtime: streams, events and graphs. Queued work runs as late as it may.
#include <algorithm>
#include <chrono>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "tests/emulation/fault.h"
#include "tests/emulation/memory.h"
#include "tests/emulation/runtime.h"
#include "tests/emulation/threads.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
struct CUgraph_st {
  std::vector<std::function<bool()>> nodes;  // in an order that respects every dependency
  bool spoiled = false;
};

struct CUstream_st {
  int device = 0;
  bool destroyed = false;
  std::deque<std::function<bool()>> queue;
  CUgraph_st* capture = nullptr;
};

struct CUevent_st {
  std::shared_ptr<bool> reached = std::make_shared<bool>(true);  // of its latest record
  CUstream_st* stream = nullptr;
  CUgraph_st* capture = nullptr;
};
// NOLINTEND(readability-identifier-naming)

namespace fp8opt::emulation {
namespace {

using Stream = CUstream_st;
using Lock = std::unique_lock<std::recursive_mutex>;

constexpr std::chrono::seconds kDeadlock{120};

thread_local CUgraph_st* thread_capture = nullptr;

// The first is the default stream. None is ever freed, so a destroyed one still finishes its work.
std::list<Stream>& streams() {
  static auto* const all = new std::list<Stream>(1);
  return *all;
}

Stream& new_stream() { return streams().emplace_back(Stream{.device = current_device()}); }

Stream& stream_of_this_thread() {
  thread_local std::map<int, Stream*> by_device;
  Stream*& stream = by_device[current_device()];
  if (stream == nullptr) stream = &new_stream();
  return *stream;
}

Stream& resolve(cudaStream_t stream) {
  if (stream == cudaStreamPerThread) return stream_of_this_thread();
  if (stream != nullptr) return *stream;
  ++counters().default_stream_uses;
  return streams().front();
}

bool run_front(Stream& stream) {
  if (stream.queue.empty() || !stream.queue.front()()) return false;
  stream.queue.pop_front();
  return true;
}

bool run_any_front() {
  bool ran = false;
  for (Stream& stream : streams()) ran |= run_front(stream);
  return ran;
}

// Other streams run only while this one is held up. Returns `done()`.
bool run_until(Stream& stream, const std::function<bool()>& done) {
  if (done()) return true;
  const DeviceAccess access;
  while (!done()) {
    if (!run_front(stream) && !run_any_front()) return false;
  }
  return true;
}

void block_until(Lock& lock, Stream& stream, const std::function<bool()>& done) {
  ++counters().waits;
  const auto deadline = std::chrono::steady_clock::now() + kDeadlock;
  while (!run_until(stream, done)) {
    if (std::chrono::steady_clock::now() > deadline)
      fault("deadlock: a stream waits for work that never comes");
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    lock.lock();
  }
}

cudaError_t wait_until(Lock& lock, Stream& stream, const std::function<bool()>& done) {
  if (const cudaError_t error = refuse_during_capture()) return error;
  block_until(lock, stream, done);
  return report(machine().failure);
}

// Work that was still queued is reported as such, and then runs, so that polling ends.
cudaError_t query(Stream& stream, const std::function<bool()>& done) {
  if (const cudaError_t error = refuse_during_capture()) return error;
  if (done()) return report(machine().failure);
  run_until(stream, done);
  return cudaErrorNotReady;
}

}  // namespace

Lock lock_runtime() {
  static auto* const mutex = new std::recursive_mutex;
  return Lock(*mutex);
}

cudaError_t refuse_during_capture() {
  if (thread_capture == nullptr) return cudaSuccess;
  thread_capture->spoiled = true;
  return report(cudaErrorStreamCaptureUnsupported);
}

void finish_all_work(Lock& lock, int device) {
  Stream& shared_by_all_devices = streams().front();
  const auto is_busy = [&](const Stream& stream) {
    return !stream.queue.empty() && (stream.device == device || &stream == &shared_by_all_devices);
  };
  block_until(lock, shared_by_all_devices, [&] { return std::ranges::none_of(streams(), is_busy); });
}

cudaError_t enqueue(cudaStream_t stream, std::function<bool()> work) {
  const auto lock = lock_runtime();
  if (machine().failure != cudaSuccess) return report(machine().failure);
  ++counters().launches;
  Stream& target = resolve(stream);
  if (target.capture != nullptr) {
    target.capture->nodes.push_back(std::move(work));
  } else {
    target.queue.push_back(std::move(work));
  }
  return cudaSuccess;
}

cudaError_t queue_kernel(const cudaLaunchConfig_t& config, std::function<void()> thread_body) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  const bool grid_fits = grid.x >= 1 && grid.x < 1U << 31 && grid.y - 1 < 65535 && grid.z - 1 < 65535;
  const bool block_fits = block.x >= 1 && block.x <= kMaxThreads && block.y == 1 && block.z == 1;
  if (!grid_fits || !block_fits) return report(cudaErrorInvalidConfiguration);
  if (!machine().has_kernel_image) return report(cudaErrorNoKernelImageForDevice);
  const auto lock = lock_runtime();
  if (config.stream != nullptr) {
    const Stream& target = resolve(config.stream);
    if (target.destroyed || target.device != current_device()) return report(cudaErrorInvalidResourceHandle);
  }
  return enqueue(config.stream, [grid, block, body = std::move(thread_body)] {
    run_grid(grid, block.x, body);
    return true;
  });
}

}  // namespace fp8opt::emulation

using namespace fp8opt::emulation;  // NOLINT(google-build-using-namespace): CUDA's own names are global

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const auto lock = lock_runtime();
  *stream = &new_stream();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto lock = lock_runtime();
  stream->destroyed = true;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  auto lock = lock_runtime();
  Stream& target = resolve(stream);
  return wait_until(lock, target, [&] { return target.queue.empty(); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const auto lock = lock_runtime();
  Stream& target = resolve(stream);
  if (event->capture != nullptr) {
    target.capture = event->capture;
  } else if (target.capture != nullptr && !*event->reached) {
    fault("a captured stream waits for an event from outside the capture");
  } else {
    target.queue.emplace_back([reached = event->reached] { return *reached; });
  }
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  const auto lock = lock_runtime();
  *event = new CUevent_st{.stream = &streams().front()};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = lock_runtime();
  Stream& target = resolve(stream);
  *event = {std::make_shared<bool>(false), &target, target.capture};
  if (target.capture == nullptr)
    target.queue.emplace_back([reached = event->reached] { return *reached = true; });
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  auto lock = lock_runtime();
  if (event->capture != nullptr) return report(cudaErrorInvalidValue);
  return wait_until(lock, *event->stream, [reached = event->reached] { return *reached; });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = lock_runtime();
  if (event->capture != nullptr) return report(cudaErrorInvalidValue);
  return query(*event->stream, [&] { return *event->reached; });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const auto lock = lock_runtime();
  Stream& target = resolve(stream);
  if (stream == nullptr || target.capture != nullptr) return report(cudaErrorStreamCaptureUnsupported);
  target.capture = thread_capture = new CUgraph_st;
  return cudaSuccess;
}

// A capture restricts only its own thread here, so the mode changes nothing.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto lock = lock_runtime();
  *graph = nullptr;
  std::unique_ptr<CUgraph_st> captured(resolve(stream).capture);
  if (!captured) return report(cudaErrorInvalidValue);
  thread_capture = nullptr;
  for (Stream& joined : streams()) {
    if (joined.capture == captured.get()) joined.capture = nullptr;
  }
  if (captured->spoiled) return report(cudaErrorStreamCaptureInvalidated);
  *graph = captured.release();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const auto lock = lock_runtime();
  *status = resolve(stream).capture != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *executable = new CUgraph_st(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const auto lock = lock_runtime();
  ++counters().launches;
  Stream& target = resolve(stream);
  target.queue.insert(target.queue.end(), executable->nodes.begin(), executable->nodes.end());
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return cudaGraphDestroy(executable); }
