// The optimizer's own stream, which each call forks from the current one and joins again.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <exception>

#include "fp8opt/context.h"
#include "fp8opt/error.h"

// Only a libtorch that is built for CUDA has the first.
#if __has_include(<c10/cuda/impl/cuda_cmake_macros.h>) && __has_include(<cuda_runtime_api.h>)
#include <c10/cuda/CUDAStream.h>
#define FP8OPT_TORCH_CUDA
#endif

namespace fp8opt::detail {

class TorchStream {
 public:
  // The current stream would not do: it is usually the legacy default one, which cannot join a capture.
  explicit TorchStream(c10::Device device)
      : stream_(c10::impl::VirtualGuardImpl(device.type()).getNewStream(device)) {}

  c10::Stream get() const { return stream_; }

  void describe(Context& context) const {
    context.backend = stream_.device().is_cuda() ? Backend::cuda : Backend::cpu;
    if (context.backend == Backend::cpu) return;
    context.device = static_cast<unsigned char>(stream_.device_index());
#ifdef FP8OPT_TORCH_CUDA
    context.stream = c10::cuda::CUDAStream(stream_).stream();
#else
    throw DeviceError("the parameters are on a GPU, but fp8opt/torch.h was compiled without CUDA's headers");
#endif
  }

  // Runs the work on this stream as if it were on the current one, and so in that one's capture, if any.
  template <class Work>
  auto run(const Work& work) const {
    const Fork fork(stream_);
    const c10::StreamGuard guard(stream_);
    return work();
  }

  // Call it within run().
  bool is_capturing() const {
#ifdef FP8OPT_TORCH_CUDA
    if (!stream_.device().is_cuda()) return false;
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    C10_CUDA_CHECK(cudaStreamIsCapturing(c10::cuda::CUDAStream(stream_).stream(), &status));
    return status != cudaStreamCaptureStatusNone;
#else
    return false;
#endif
  }

 private:
  // It joins after a refusal too, as a capture cannot end with a loose branch.
  class Fork {
   public:
    explicit Fork(c10::Stream branch)
        : branch_(branch),
          trunk_(c10::impl::VirtualGuardImpl(branch.device_type()).getStream(branch.device())) {
      order(trunk_, branch_);
    }
    Fork(const Fork&) = delete;
    Fork& operator=(const Fork&) = delete;

    ~Fork() noexcept(false) {
      try {
        order(branch_, trunk_);
      } catch (const c10::Error&) {
        if (std::uncaught_exceptions() == exceptions_) throw;  // or else the work's own error is the cause
      }
    }

   private:
    c10::Stream branch_;
    c10::Stream trunk_;
    int exceptions_ = std::uncaught_exceptions();
  };

  static void order(const c10::Stream& first, const c10::Stream& then) {
    if (first == then) return;
    c10::Event event(first.device_type());
    event.record(first);
    event.block(then);
  }

  c10::Stream stream_;
};

}  // namespace fp8opt::detail
