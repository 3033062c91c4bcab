// A parameter's state on this rank, in the terms of a checkpoint.
#pragma once

#include <vector>

#include "checkpoint/format/manifest.h"
#include "runtime/runtime.h"

namespace fp8opt::detail {

// Role 0 is the master, or a frozen weight, and the slots follow.
inline const TensorRef& array_of(const Runtime& runtime, const Entry& entry, std::size_t role) {
  if (entry.plan < 0) return entry.weight;
  const ParameterPlan& plan = runtime.plans[entry.plan];
  return role == 0 ? plan.master : plan.slots[role - 1];
}

struct HeldState {
  HeldState(const Runtime& runtime, const Entry& of)
      : entry(&of),
        plan(of.plan < 0 ? nullptr : &runtime.plans[of.plan]),
        cut{.shape = of.parameter.shape,
            .place = of.parameter.place,
            .range = plan == nullptr ? of.weight.all() : plan->owned,
            .placement = of.placement},
        arrays(plan == nullptr ? 1 : 1 + runtime.slot_names.size()) {
    for (std::size_t role = 0; role < arrays.size(); ++role) arrays[role] = array_of(runtime, of, role);
  }

  const Entry* entry;
  const ParameterPlan* plan;  // null if frozen
  Cut cut;                    // without arrays
  std::vector<TensorRef> arrays;
};

}  // namespace fp8opt::detail
