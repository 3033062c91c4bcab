// Copies between pageable host memory and the device, through a bounded amount of pinned memory.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string_view>
#include <type_traits>

#include "fp8opt/detail/tensor/cuda/stream.h"

namespace fp8opt::detail {

struct FreePinned {
  void operator()(std::byte* memory) const noexcept;

  Process owner;
};

// Host memory that kernels can use at the same address.
using PinnedMemory = std::unique_ptr<std::byte, FreePinned>;
PinnedMemory allocate_pinned(std::size_t bytes, std::string_view purpose);

// Two buffers take turns, so that the host fills or drains one while the other is on the bus.
class Staging {
 public:
  static constexpr std::size_t kBufferBytes = std::size_t{4} << 20;

  explicit Staging(const CudaStream& stream) : stream_(stream) {}

  // Waits only for a buffer that is still in use.
  void upload(void* destination, const void* host, std::size_t bytes);
  void download(void* host, const void* source, std::size_t bytes);

 private:
  struct DestroyEvent {
    void operator()(cudaEvent_t event) const noexcept;
  };

  struct Slot {
    PinnedMemory memory;
    std::size_t capacity = 0;
    std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, DestroyEvent> copied;  // goes first, and waits
    bool in_flight = false;

    void wait();
  };

  Slot& next_slot(std::size_t bytes);
  void queue_copy(Slot& slot, void* destination, const void* source, std::size_t bytes);

  CudaStream stream_;
  std::mutex mutex_;
  std::array<Slot, 2> slots_;
  std::size_t turn_ = 0;
};

}  // namespace fp8opt::detail
