// Memory and whole-tensor operations of one backend. Work is ordered; only the calls that say so wait for it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "fp8opt/context.h"
#include "fp8opt/detail/tensor/noise.h"
#include "fp8opt/detail/tensor/tensor_ref.h"
#include "fp8opt/error.h"

namespace fp8opt::detail {

struct CastSettings {
  // The scale of the whole tensor, in the backend's memory. Of the block scalings, only NVFP4 takes it.
  const float* scale = nullptr;
  bool stochastic = false;
  NoiseKey noise{};  // follows an element's index in the destination

  // With one, the range is of the source's elements: whole rows, which split none of the destination's
  // blocks, runs or bytes. Not for flat_128.
  Arrangement arrangement{};
};

// It also finds a lowest index, given as its complement. That leaves 0 to stand for none.
FP8OPT_HOST_DEVICE inline void raise_atomically(std::uint32_t& maximum, std::uint32_t value) {
#ifdef __CUDA_ARCH__
  atomicMax(&maximum, value);
#else
  std::uint32_t seen = __atomic_load_n(&maximum, __ATOMIC_RELAXED);
  while (seen < value &&
         !__atomic_compare_exchange_n(&maximum, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

struct ScaleTask;

// Kernels read and write both. On the CPU they are the same.
enum class Memory : std::uint8_t { own, pinned_host };

class Device {
 public:
  virtual ~Device() = default;

  virtual bool is_host() const = 0;

  // Zeroed, and aligned to 256 bytes. Out of memory is a DeviceError that gives the size and the purpose.
  virtual void* allocate(std::size_t bytes, std::string_view purpose, Memory where) = 0;
  virtual void release(void* memory, std::size_t bytes, Memory where) noexcept = 0;

  // Throws ArgumentError, starting with `what`, if this backend cannot use the pointer.
  virtual void check_pointer(const void* pointer, std::string_view what) = 0;
  // The same for a tensor's codes, and for any scales that it has.
  void check_pointers(const TensorRef& tensor, std::string_view what);

  // The host memory is free again on return. Up to kSmallUpload bytes never wait.
  virtual void upload(void* destination, const void* host, std::size_t bytes) = 0;
  // Waits.
  virtual void download(void* host, const void* source, std::size_t bytes) = 0;
  virtual void copy(void* destination, const void* source, std::size_t bytes) = 0;
  virtual void zero(void* memory, std::size_t bytes) = 0;
  virtual void wait() = 0;
  // False while work is being captured in a graph.
  virtual bool can_wait() const = 0;

  // Raises *amax_bits to the bits of the largest magnitude in the range. Inf and NaN rank above all else.
  virtual void amax(const TensorRef& source, Range range, std::uint32_t* amax_bits) = 0;

  // The same for all that a cast with this arrangement would round. Only a Hadamard transform needs it.
  virtual void arranged_amax(const TensorRef& source, Arrangement arrangement, std::uint32_t* amax_bits) = 0;

  // Calls run_scale_task (scales.h).
  virtual void run(const ScaleTask& task) = 0;

  // Writes the codes and block scales of the range, which is cut on the destination's granule. The
  // destination's scale_inv is left to the caller. Finite values saturate; others stay non-finite.
  virtual void cast(const TensorRef& source, const TensorRef& destination, Range range,
                    const CastSettings& settings) = 0;

  // Where a master no longer rounds to its 16-bit weight, it takes the weight's value, if that is finite. The
  // master is f32, or the weight with a remainder. The range starts on a block.
  virtual void follow_weight(const TensorRef& weight, const TensorRef& master, Range range) = 0;

  static constexpr std::size_t kSmallUpload = 256;
};

// Throws DeviceError if the backend is not there.
std::shared_ptr<Device> make_device(const Context& context);

// Each is defined by its backend, or by the twin that reports it absent.
std::shared_ptr<Device> make_cpu_device(const Context& context);
std::shared_ptr<Device> make_cuda_device(const Context& context);

// Decodes a range, which starts on a block, into host memory, through a bounded buffer. It waits.
std::vector<float> download_floats(const std::shared_ptr<Device>& device, const TensorRef& tensor,
                                   Range range);

// An array in a device's memory, zero at first.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(std::shared_ptr<Device> device, std::size_t size, std::string_view purpose,
         Memory where = Memory::own)
      : size_(size) {
    const std::size_t bytes = size * sizeof(T);
    T* memory = bytes == 0 ? nullptr : static_cast<T*>(device->allocate(bytes, purpose, where));
    memory_ = {memory, Release{std::move(device), bytes, where}};
  }
  Buffer(std::shared_ptr<Device> device, const std::vector<T>& values, std::string_view purpose)
      : Buffer(std::move(device), values.size(), purpose) {
    write(values);
  }

  T* data() const { return memory_.get(); }
  std::size_t size() const { return size_; }
  // For memory that something else may still write.
  void leak() { [[maybe_unused]] const T* left = memory_.release(); }

  void write(const std::vector<T>& values) {
    FP8OPT_CHECK(values.size() <= size_);
    if (!values.empty()) device().upload(data(), values.data(), values.size() * sizeof(T));
  }
  void write(std::size_t index, const T& value) { device().upload(data() + index, &value, sizeof(T)); }
  template <class Member, class Owner>
  void write(std::size_t index, Member Owner::*member, const Member& value) {
    device().upload(&(data()[index].*member), &value, sizeof value);
  }

  std::vector<T> read() const {
    std::vector<T> values(size_);
    if (size_ != 0) device().download(values.data(), data(), size_ * sizeof(T));
    return values;
  }
  T read(std::size_t index) const {
    T value;
    device().download(&value, data() + index, sizeof(T));
    return value;
  }

 private:
  struct Release {
    std::shared_ptr<Device> device;
    std::size_t bytes;
    Memory where;
    void operator()(T* memory) const { device->release(memory, bytes, where); }
  };

  Device& device() const { return *memory_.get_deleter().device; }

  std::unique_ptr<T, Release> memory_;
  std::size_t size_ = 0;
};

}  // namespace fp8opt::detail
