// Checked CUDA calls, and kernel launches that compile with or without nvcc.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>

#include "fp8opt/context.h"
#include "fp8opt/detail/base/process.h"
#include "fp8opt/detail/macros.h"

namespace fp8opt::detail {

// Throws DeviceError, which says that it came up while `doing` something.
FP8OPT_API void check_cuda(cudaError_t status, std::string_view doing);

// For destructors: a failure is logged.
FP8OPT_API void warn_cuda(cudaError_t status, std::string_view doing) noexcept;

// For ordering work, not for timing it. The caller destroys it, so it is inline, to use the caller's runtime.
inline cudaEvent_t new_event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return event;
}

// Makes a device current, and puts the caller's back.
class FP8OPT_API DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int device_;
  int previous_ = 0;
};

// A context's device and its borrowed stream.
class FP8OPT_API CudaStream {
 public:
  // Throws DeviceError if there is no driver, no such device, or one that is too old.
  explicit CudaStream(const Context& context);

  int device() const { return device_; }
  cudaStream_t get() const { return stream_; }
  int compute_capability() const { return compute_capability_; }  // 90 for sm_90

  // The grid of a kernel whose blocks loop over `tasks`: enough to fill the device, and at least one.
  unsigned grid_for(std::int64_t tasks, int blocks_per_multiprocessor) const {
    const std::int64_t resident = std::int64_t{multiprocessors_} * blocks_per_multiprocessor;
    return static_cast<unsigned>(std::clamp<std::int64_t>(tasks, 1, resident));
  }

  template <class... Parameters, class... Arguments>
  void launch(std::string_view doing, void (*kernel)(Parameters...), dim3 grid, unsigned threads,
              Arguments&&... arguments) const {
    require_own_process();
    const DeviceGuard guard(device_);
    cudaLaunchConfig_t config{};
    config.gridDim = grid;
    config.blockDim = threads;
    config.stream = stream_;
    check_cuda(cudaLaunchKernelEx(&config, kernel, std::forward<Arguments>(arguments)...), doing);
  }

  // Loads a kernel now, as its first launch may wait for that. Throws DeviceError without code for this GPU.
  template <class... Parameters>
  void preload(void (*kernel)(Parameters...)) const {
    // Inline, because only the runtime that is linked with a kernel knows it.
    const DeviceGuard guard(device_);
    cudaFuncAttributes attributes{};
    check_loaded(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)));
  }

  bool in_own_process() const { return process_.is_current(); }
  // Throws DeviceError in a forked child, where a call of CUDA fails or hangs.
  void require_own_process() const;

  bool is_capturing() const;
  // Throws ArgumentError if the stream is being captured, which a wait would spoil.
  void require_no_capture(std::string_view doing) const;
  void wait() const;

 private:
  void check_loaded(cudaError_t status) const;

  int device_;
  cudaStream_t stream_;
  int compute_capability_ = 0;
  int multiprocessors_ = 0;
  Process process_;
};

}  // namespace fp8opt::detail
