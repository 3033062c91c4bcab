#include <cstring>

#include "base/fork.h"
#include "base/text.h"
#include "fp8opt/detail/tensor/cuda/stream.h"
#include "tensor/cuda/kernels.h"
#include "tensor/cuda/staging.h"
#include "tensor/device.h"

namespace fp8opt::detail {
namespace {

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const Context& context) : stream_(context), staging_(stream_) {
    preload_tensor_kernels(stream_);
  }

  bool is_host() const override { return false; }

  void* allocate(std::size_t bytes, std::string_view purpose, Memory where) override {
    stream_.require_no_capture("allocating memory");
    const DeviceGuard guard(stream_.device());
    if (where == Memory::pinned_host) return std::memset(allocate_pinned(bytes, purpose).release(), 0, bytes);
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) fail_out_of_memory(bytes, purpose);
    check_cuda(status, "allocating memory");
    try {
      zero(memory, bytes);
    } catch (const Error&) {
      release(memory, bytes, where);
      throw;
    }
    return memory;
  }

  // Both calls find the memory's device by themselves, and wait for the work that may still use it.
  void release(void* memory, std::size_t /*bytes*/, Memory where) noexcept override {
    if (!stream_.in_own_process()) return;
    warn_cuda(where == Memory::own ? cudaFree(memory) : cudaFreeHost(memory), "freeing memory");
  }

  void check_pointer(const void* pointer, std::string_view what) override {
    const DeviceGuard guard = select_device();
    cudaPointerAttributes attributes{};
    check_cuda(cudaPointerGetAttributes(&attributes, pointer), "checking a pointer");
    if (attributes.type == cudaMemoryTypeManaged) return;
    if (attributes.type != cudaMemoryTypeDevice) {
      fail("{} points to host memory ({}), but the context is CUDA device {}", what, pointer,
           stream_.device());
    }
    if (attributes.device != stream_.device()) {
      fail("{} points to memory of CUDA device {}, but the context is device {}", what, attributes.device,
           stream_.device());
    }
  }

  void upload(void* destination, const void* host, std::size_t bytes) override {
    if (bytes > kSmallUpload) {
      staging_.upload(destination, host, bytes);
    } else if (bytes != 0) {
      launch_small_upload(stream_, destination, host, bytes);
    }
  }

  void download(void* host, const void* source, std::size_t bytes) override {
    staging_.download(host, source, bytes);
  }

  void copy(void* destination, const void* source, std::size_t bytes) override {
    if (bytes == 0) return;
    const DeviceGuard guard = select_device();
    check_cuda(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream_.get()),
               "copying device memory");
  }

  void zero(void* memory, std::size_t bytes) override {
    if (bytes == 0) return;
    const DeviceGuard guard = select_device();
    check_cuda(cudaMemsetAsync(memory, 0, bytes, stream_.get()), "zeroing device memory");
  }

  void wait() override { stream_.wait(); }
  bool can_wait() const override { return !stream_.is_capturing(); }

  void amax(const TensorRef& source, Range range, std::uint32_t* amax_bits) override {
    if (!range.empty()) launch_amax(stream_, source, range, amax_bits);
  }

  void arranged_amax(const TensorRef& source, Arrangement arrangement, std::uint32_t* amax_bits) override {
    if (source.size() != 0) launch_panel_amax(stream_, source, arrangement, amax_bits);
  }

  void run(const ScaleTask& task) override { launch_scale_task(stream_, task); }

  void cast(const TensorRef& source, const TensorRef& destination, Range range,
            const CastSettings& settings) override {
    if (!range.empty()) launch_cast(stream_, source, destination, range, settings);
  }

  void follow_weight(const TensorRef& weight, const TensorRef& master, Range range) override {
    if (!range.empty()) launch_follow_weight(stream_, weight, master, range);
  }

 private:
  DeviceGuard select_device() const {
    stream_.require_own_process();
    return DeviceGuard(stream_.device());
  }

  [[noreturn]] void fail_out_of_memory(std::size_t bytes, std::string_view purpose) const {
    cudaGetLastError();
    std::size_t free = 0;
    std::size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "running out of memory");
    fail<DeviceError>("out of memory on CUDA device {}: {} needed for {}, with {} free of {}",
                      stream_.device(), bytes_text(static_cast<double>(bytes)), purpose,
                      bytes_text(static_cast<double>(free)), bytes_text(static_cast<double>(total)));
  }

  CudaStream stream_;
  Staging staging_;
};

}  // namespace

std::shared_ptr<Device> make_cuda_device(const Context& context) {
  return make_process_bound<CudaDevice>(context);
}

}  // namespace fp8opt::detail
