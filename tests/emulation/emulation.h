// What tests may set and see of the emulated GPU. The backend's own sources are compiled against it by the
// host's compiler. It catches
//
//   - missing or divergent barriers and wrong shuffle masks, as threads are fibers in a changing order;
//   - missing waits and wrong streams, as a stream's work is deferred until something waits for it;
//   - host code that touches device memory, and kernels that leave an allocation or its alignment;
//   - a wait or an allocation in a step, which it counts;
//   - bytes that depend on how FP8 is converted or on a NaN's bits, as it models both.
//
// It cannot see timing, races between blocks that run at once, faults of nvcc, or anything that the real
// runtime does against its manual. tools/dev/check_ptx.py and sass_report.py look at the compiled kernels.
#pragma once

#include <cstdint>
#include <functional>

#include "tests/emulation/include/cuda_runtime.h"

namespace fp8opt::emulation {

struct Machine {
  bool has_driver = true;
  int device_count = 8;
  int compute_capability = 90;  // FP8OPT_EMULATED_ARCH sets another; FP8 conversions need 89
  int multiprocessors = 2;
  bool has_kernel_image = true;
  std::size_t memory_bytes = std::size_t{32} << 30;
  cudaError_t failure = cudaSuccess;  // what every launch and wait returns, as after a crashed kernel
};

// Change it only while no other thread uses CUDA.
Machine& machine();

// Puts the machine back as it was.
class MachineGuard {
 public:
  MachineGuard() = default;
  MachineGuard(const MachineGuard&) = delete;
  MachineGuard& operator=(const MachineGuard&) = delete;
  ~MachineGuard() { machine() = saved_; }

 private:
  Machine saved_ = machine();
};

struct Counters {
  std::int64_t launches = 0;  // kernels, copies, fills and whatever else is queued, but for events
  std::int64_t waits = 0;     // calls that may block the host, frees and copies of pageable memory included
  std::int64_t allocations = 0;
  std::int64_t default_stream_uses = 0;
  std::int64_t pinned_bytes = 0;   // that were allocated
  std::int64_t general_loops = 0;  // threads of the update that found no straight loop
};

// Returns the counts since the last call.
Counters take_counters();

// Queues work that may touch device memory, for stand-ins of other libraries. It runs under the emulation's
// lock, once for each replay if it is captured. While it returns false it holds up its stream and is tried
// again, and other streams and host threads go on.
cudaError_t enqueue(cudaStream_t stream, std::function<bool()> work);

}  // namespace fp8opt::emulation
