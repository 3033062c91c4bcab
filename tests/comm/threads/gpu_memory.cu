#include "fp8opt/detail/tensor/cuda/stream.h"
#include "tests/comm/threads/thread_communicator.h"

namespace fp8opt::test {
namespace {

using detail::check_cuda;

constexpr unsigned kThreads = 128;

__global__ void sum_kernel(std::uint64_t* own, const std::uint64_t* offered, std::size_t count) {
  for (std::size_t i = threadIdx.x; i < count; i += kThreads) own[i] += offered[i];
}

__global__ void max_kernel(std::uint32_t* own, const std::uint32_t* offered, std::size_t count) {
  for (std::size_t i = threadIdx.x; i < count; i += kThreads) {
    if (offered[i] > own[i]) own[i] = offered[i];
  }
}

template <class T>
void launch_merge(void (*kernel)(T*, const T*, std::size_t), void* own, const void* offered,
                  std::size_t bytes, void* stream) {
  const detail::CudaStream on({.backend = Backend::cuda, .stream = stream});
  on.launch("merging two ranks' arrays", kernel, 1, kThreads, static_cast<T*>(own),
            static_cast<const T*>(offered), bytes / sizeof(T));
}

class GpuMemory final : public SharedMemory {
 public:
  Backend backend() const override { return Backend::cuda; }

  void merge(Merge how, void* own, const void* offered, std::size_t bytes, void* stream) const override {
    if (how == Merge::copy) {
      const auto on = static_cast<cudaStream_t>(stream);
      check_cuda(cudaMemcpyAsync(own, offered, bytes, cudaMemcpyDeviceToDevice, on), "copying between ranks");
    } else if (how == Merge::sum_uint64) {
      launch_merge(sum_kernel, own, offered, bytes, stream);
    } else {
      launch_merge(max_kernel, own, offered, bytes, stream);
    }
  }

  Mark mark(void* stream) const override {
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    Mark owner(event, cudaEventDestroy);
    check_cuda(cudaEventRecord(event, static_cast<cudaStream_t>(stream)), "recording an event");
    return owner;
  }

  void follow(const Mark& mark, void* stream) const override {
    check_cuda(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), static_cast<cudaEvent_t>(mark.get())),
               "ordering two ranks' streams");
  }
};

}  // namespace

const SharedMemory& gpu_memory() {
  static const GpuMemory memory;
  return memory;
}

}  // namespace fp8opt::test
