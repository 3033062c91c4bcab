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

  // Fills in `master`, `slots` and `policy` of each plan, for its owned range. `can_feed_back` says that the
  // rule is Adam, whose momentum can carry a weight's rounding error.
  StateArena(const std::shared_ptr<Device>& device, std::vector<ParameterPlan>& plans,
             const std::vector<StateLayout>& layouts, bool can_feed_back);

  // Without the padding that aligns each array to a cache line.
  std::int64_t bytes() const { return bytes_; }

 private:
  Buffer<std::uint8_t> memory_;
  std::int64_t bytes_ = 0;
};

}  // namespace fp8opt::detail
