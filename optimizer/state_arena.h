// The one allocation that holds masters and moments.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "fp8opt/detail/optimizer/plan.h"
#include "optimizer/state_layout.h"
#include "tensor/device.h"

namespace fp8opt::detail {

// Masters come first and then each slot, every kind ordered by group, so that a group's masters are flat.
class StateArena {
 public:
  StateArena() = default;

  // Fills in `master`, `slots` and `weight_is_master` of each plan, for its owned range.
  StateArena(const std::shared_ptr<Device>& device, std::vector<ParameterPlan>& plans,
             const std::vector<StateLayout>& layouts, const std::vector<Slot>& slots);

  // Without the padding that aligns each array to a cache line.
  std::int64_t bytes() const { return bytes_; }

 private:
  Buffer<std::uint8_t> memory_;
  std::int64_t bytes_ = 0;
};

}  // namespace fp8opt::detail
