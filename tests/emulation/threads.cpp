#include "tests/emulation/threads.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <random>
#include <vector>

#include "base/float_mode.h"
#include "tests/emulation/fault.h"
#include "tests/emulation/fiber.h"

namespace fp8opt::emulation {
namespace {

constexpr unsigned kLanes = 32;
constexpr unsigned kMaxWarps = kMaxThreads / kLanes;

struct Request {
  WarpOperation operation;
  unsigned mask;
  unsigned source_lane;
  std::uint64_t value;
};

struct Warp {
  unsigned runnable;
  unsigned waiting;  // at a warp operation
  std::array<Request, kLanes> requests;
  std::array<std::uint64_t, kLanes> results;
};

template <class Visit>
void for_each_lane(unsigned mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(std::countr_zero(mask));
}

// Gives each lane of the mask its result, and wakes it.
void complete(Warp& warp, WarpOperation operation, unsigned mask) {
  std::uint64_t combined = 0;
  for_each_lane(mask, [&](int lane) {
    const Request& request = warp.requests[lane];
    if (request.operation != operation || request.mask != mask)
      fault("lanes meet at different warp operations");
    if (operation == WarpOperation::ballot) combined |= request.value << lane;
    if (operation == WarpOperation::max) combined = std::max(combined, request.value);
    if (operation == WarpOperation::shuffle) {
      if ((mask >> request.source_lane & 1) == 0) fault("a shuffle reads a lane outside its mask");
      warp.results[lane] = warp.requests[request.source_lane].value;
    }
  });
  if (operation != WarpOperation::shuffle)
    for_each_lane(mask, [&](int lane) { warp.results[lane] = combined; });
  warp.waiting &= ~mask;
  warp.runnable |= mask;
}

class Scheduler {
 public:
  void run_grid(dim3 grid, unsigned threads, const std::function<void()>& thread_body);
  void block_barrier(int line);
  std::uint64_t warp_collective(const Request& request);

 private:
  static void thread_main();
  void run_block();
  void wake_all();
  void yield();
  Fiber& next_fiber();

  Fiber host_;
  std::array<Fiber, kMaxThreads> fibers_;
  unsigned fiber_count_ = 0;

  const std::function<void()>* body_ = nullptr;
  std::array<Warp, kMaxWarps> warps_{};
  std::vector<unsigned> warp_order_;  // those still to run before the next barrier, last first
  bool lanes_ascend_ = true;
  unsigned finished_ = 0;
  unsigned at_barrier_ = 0;
  int barrier_line_ = 0;
  std::minstd_rand random_;  // NOLINT(cert-msc32-c, cert-msc51-cpp): runs are meant to repeat
};

Scheduler scheduler;

void Scheduler::thread_main() {
  for (;;) {
    (*scheduler.body_)();
    ++scheduler.finished_;
    scheduler.yield();
  }
}

void Scheduler::run_grid(dim3 grid, unsigned threads, const std::function<void()>& thread_body) {
  while (fiber_count_ < threads) fibers_[fiber_count_++].create(thread_main);
  body_ = &thread_body;
  gridDim = grid;
  blockDim = threads;
  std::vector<unsigned> blocks(std::size_t{grid.x} * grid.y * grid.z);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), random_);
  for (const unsigned block : blocks) {
    blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    run_block();
  }
}

void Scheduler::run_block() {
  finished_ = 0;
  threadIdx = {0, 0, 0};
  wake_all();
  host_.switch_to(next_fiber());
  if (at_barrier_ != 0) fault("divergent barrier: some threads of a block never reach it");
  if (finished_ != blockDim.x) fault("divergent warp operation: some lanes of its mask never reach it");
}

void Scheduler::wake_all() {
  warp_order_.clear();
  for (unsigned first = 0; first < blockDim.x; first += kLanes) {
    warps_[first / kLanes].runnable = ~0U >> (kLanes - std::min(kLanes, blockDim.x - first));
    warp_order_.push_back(first / kLanes);
  }
  std::shuffle(warp_order_.begin(), warp_order_.end(), random_);
  lanes_ascend_ = (random_() & 0x100) != 0;
}

Fiber& Scheduler::next_fiber() {
  for (; !warp_order_.empty(); warp_order_.pop_back()) {
    unsigned& runnable = warps_[warp_order_.back()].runnable;
    if (runnable == 0) continue;
    const unsigned lane = lanes_ascend_ ? std::countr_zero(runnable) : std::bit_width(runnable) - 1;
    runnable &= ~(1U << lane);
    threadIdx.x = warp_order_.back() * kLanes + lane;
    return fibers_[threadIdx.x];
  }
  return host_;
}

void Scheduler::yield() {
  Fiber& current = fibers_[threadIdx.x];
  current.switch_to(next_fiber());
}

void Scheduler::block_barrier(int line) {
  if (at_barrier_ != 0 && line != barrier_line_) fault("divergent barrier: threads wait at different ones");
  barrier_line_ = line;
  if (++at_barrier_ == blockDim.x) {
    at_barrier_ = 0;
    wake_all();
  }
  yield();
}

std::uint64_t Scheduler::warp_collective(const Request& request) {
  Warp& warp = warps_[threadIdx.x / kLanes];
  const unsigned lane = threadIdx.x % kLanes;
  if ((request.mask >> lane & 1) == 0) fault("a lane is outside the mask of its own warp operation");
  warp.requests[lane] = request;
  warp.waiting |= 1U << lane;
  if ((warp.waiting & request.mask) == request.mask) complete(warp, request.operation, request.mask);
  yield();
  return warp.results[lane];
}

}  // namespace

void run_grid(dim3 grid, unsigned threads, const std::function<void()>& thread_body) {
  const detail::IeeeMode ieee;  // whatever the waiting thread has set
  scheduler.run_grid(grid, threads, thread_body);
}

void block_barrier(int line) { scheduler.block_barrier(line); }

std::uint64_t warp_collective(WarpOperation operation, unsigned mask, std::uint64_t value,
                              unsigned source_lane) {
  return scheduler.warp_collective({operation, mask, source_lane, value});
}

}  // namespace fp8opt::emulation
