#include "tensor/cuda/staging.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "base/text.h"

namespace fp8opt::detail {

void FreePinned::operator()(std::byte* memory) const noexcept {
  if (owner.is_current()) warn_cuda(cudaFreeHost(memory), "freeing pinned memory");
}

PinnedMemory allocate_pinned(std::size_t bytes, std::string_view purpose) {
  void* memory = nullptr;
  check_cuda(
      cudaHostAlloc(&memory, bytes, cudaHostAllocMapped),
      fmt::format("pinning {} of host memory for {}", bytes_text(static_cast<double>(bytes)), purpose));
  return PinnedMemory(static_cast<std::byte*>(memory));
}

void Staging::DestroyEvent::operator()(cudaEvent_t event) const noexcept {
  warn_cuda(cudaEventSynchronize(event), "finishing a copy");
  warn_cuda(cudaEventDestroy(event), "destroying an event");
}

void Staging::Slot::wait() {
  if (in_flight) check_cuda(cudaEventSynchronize(copied.get()), "waiting for a copy");
  in_flight = false;
}

Staging::Slot& Staging::next_slot(std::size_t bytes) {
  constexpr std::size_t kSmallest = std::size_t{64} << 10;
  Slot& slot = slots_[turn_++ % slots_.size()];
  slot.wait();
  if (!slot.copied) slot.copied.reset(new_event());
  if (slot.capacity < bytes) {
    const std::size_t capacity = std::max(kSmallest, std::bit_ceil(bytes));
    slot.memory = allocate_pinned(capacity, "staging copies");
    slot.capacity = capacity;
  }
  return slot;
}

void Staging::queue_copy(Slot& slot, void* destination, const void* source, std::size_t bytes) {
  check_cuda(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream_.get()),
             "copying between host and device");
  check_cuda(cudaEventRecord(slot.copied.get(), stream_.get()), "recording an event");
  slot.in_flight = true;
}

void Staging::upload(void* destination, const void* host, std::size_t bytes) {
  stream_.require_no_capture("copying from the host");
  const std::lock_guard lock(mutex_);
  const DeviceGuard guard(stream_.device());
  for (std::size_t done = 0; done < bytes; done += kBufferBytes) {
    const std::size_t part = std::min(kBufferBytes, bytes - done);
    Slot& slot = next_slot(part);
    std::memcpy(slot.memory.get(), static_cast<const std::byte*>(host) + done, part);
    queue_copy(slot, static_cast<std::byte*>(destination) + done, slot.memory.get(), part);
  }
}

void Staging::download(void* host, const void* source, std::size_t bytes) {
  stream_.require_no_capture("reading a result from the GPU");
  const std::lock_guard lock(mutex_);
  const DeviceGuard guard(stream_.device());
  Slot* arriving = nullptr;
  std::span<std::byte> target;
  const auto collect = [&] {
    if (arriving == nullptr) return;
    arriving->wait();
    std::memcpy(target.data(), arriving->memory.get(), target.size());
  };
  for (std::size_t done = 0; done < bytes; done += kBufferBytes) {
    const std::size_t part = std::min(kBufferBytes, bytes - done);
    Slot& slot = next_slot(part);
    queue_copy(slot, slot.memory.get(), static_cast<const std::byte*>(source) + done, part);
    collect();
    arriving = &slot;
    target = {static_cast<std::byte*>(host) + done, part};
  }
  collect();
}

}  // namespace fp8opt::detail
