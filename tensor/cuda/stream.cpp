#include "fp8opt/detail/tensor/cuda/stream.h"

#include <string>

#include "base/fork.h"
#include "base/log.h"
#include "base/text.h"

namespace fp8opt::detail {
namespace {

constexpr int kOldestCapability = 80;

// Also takes the error off the thread, so that the caller's next check does not meet it again.
std::string take_error(cudaError_t status) {
  cudaGetLastError();
  return fmt::format("{} ({})", cudaGetErrorString(status), cudaGetErrorName(status));
}

void require_device(int device) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    fail<DeviceError>("the context asks for CUDA, but there is no NVIDIA driver for CUDA {}.{}: {}",
                      CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, take_error(status));
  }
  if (status != cudaSuccess) {
    fail<DeviceError>(
        "the context asks for CUDA, but there is no usable GPU: {}{}", take_error(status),
        is_forked_child()
            ? ". A forked child has none if its parent had used CUDA; start it with spawn instead"
            : "");
  }
  if (device < 0 || device >= count) {
    fail<DeviceError>("the context asks for CUDA device {}, but the devices are 0 to {}", device, count - 1);
  }
}

int attribute_of(int device, cudaDeviceAttr attribute) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "reading the device's attributes");
  return value;
}

bool captures(const CudaStream& stream, std::string_view doing) {
  stream.require_own_process();
  const DeviceGuard guard(stream.device());
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream.get(), &status), doing);
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

void check_cuda(cudaError_t status, std::string_view doing) {
  if (status != cudaSuccess) fail<DeviceError>("CUDA failed while {}: {}", doing, take_error(status));
}

void warn_cuda(cudaError_t status, std::string_view doing) noexcept {
  if (status == cudaErrorCudartUnloading) return;  // the process is ending, and everything goes with it
  try {
    check_cuda(status, doing);
  } catch (const std::exception& error) {
    log_warning(error.what());
  }
}

DeviceGuard::DeviceGuard(int device) : device_(device) {
  check_cuda(cudaGetDevice(&previous_), "reading the current device");
  if (previous_ != device_) check_cuda(cudaSetDevice(device_), "selecting the device");
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != device_) warn_cuda(cudaSetDevice(previous_), "restoring the current device");
}

CudaStream::CudaStream(const Context& context)
    : device_(context.device), stream_(static_cast<cudaStream_t>(context.stream)) {
  require_device(device_);
  compute_capability_ = 10 * attribute_of(device_, cudaDevAttrComputeCapabilityMajor) +
                        attribute_of(device_, cudaDevAttrComputeCapabilityMinor);
  multiprocessors_ = attribute_of(device_, cudaDevAttrMultiProcessorCount);
  if (compute_capability_ < kOldestCapability) {
    fail<DeviceError>("CUDA device {} is sm_{}, but fp8opt needs sm_{} or later", device_,
                      compute_capability_, kOldestCapability);
  }
}

void CudaStream::check_loaded(cudaError_t status) const {
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    fail<DeviceError>(
        "this build has no code for CUDA device {0}, which is sm_{1}; add {1} to "
        "CMAKE_CUDA_ARCHITECTURES: {2}",
        device_, compute_capability_, take_error(status));
  }
  check_cuda(status, "loading a kernel");
}

void CudaStream::require_own_process() const {
  if (in_own_process()) return;
  fail<DeviceError>(
      "this process was forked from the one that set up CUDA device {}, and cannot use it; start it with "
      "spawn instead",
      device_);
}

bool CudaStream::is_capturing() const { return captures(*this, "asking about the stream"); }

void CudaStream::require_no_capture(std::string_view doing) const {
  if (captures(*this, doing)) {
    fail("{} is not possible while the stream is being captured in a CUDA graph", doing);
  }
}

void CudaStream::wait() const {
  require_no_capture("waiting for the GPU");
  const DeviceGuard guard(device_);
  check_cuda(cudaStreamSynchronize(stream_), "waiting for the GPU");
}

}  // namespace fp8opt::detail
