// The memory that holds masters and moments: one allocation, and one more for those that are offloaded.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "fp8opt/detail/optimizer/plan.h"
#include "optimizer/state_layout.h"
#include "tensor/device.h"

namespace fp8opt::detail {

inline constexpr std::int64_t kCacheLine = 64;

// The arena pads each array to this, and tensors that share fp32 scratch do the same.
inline std::int64_t in_whole_cache_lines(std::int64_t floats) {
  return round_up(floats, kCacheLine / std::int64_t{sizeof(float)});
}

// Masters come first and then each slot, every kind ordered by group, so that a group's masters are flat.
class StateArena {
 public:
  StateArena() = default;

  // Fills in `master`, `slots`, `average` and `policy` of each plan, for its owned range. `offload` is the
  // share of the bytes that goes to host memory, as whole tensors from the first on.
  StateArena(const std::shared_ptr<Device>& device, std::vector<ParameterPlan>& plans,
             const std::vector<StateLayout>& layouts, double offload = 0);

  // Without the padding that aligns each array to a cache line.
  std::int64_t bytes() const { return bytes_; }
  std::int64_t offloaded_bytes() const { return offloaded_bytes_; }

 private:
  Buffer<std::uint8_t> memory_;
  Buffer<std::uint8_t> offloaded_;
  std::int64_t bytes_ = 0;
  std::int64_t offloaded_bytes_ = 0;
};

}  // namespace fp8opt::detail
