// Which fused kernels take a parameter.
#pragma once

#include "optimizer/cpu/fused.h"

namespace fp8opt::detail {

// A bit for each array of a parameter, and one for its weight.
using ArraySet = unsigned;
inline constexpr ArraySet kMasterBit = 1 << kMaster;
inline constexpr ArraySet kWeightBit = 1 << kArrays;

inline const TensorRef& state_of(const ParameterPlan& parameter, int array) {
  return array == kMaster ? parameter.master : parameter.slots[array - 1];
}

// The tile operations do whatever has no kernel here, and so by default everything.
struct UpdateRoute {
  TileKernel take_gradient = nullptr;  // decodes it, or advances AdamW's moments
  TileKernel advance_master = nullptr;
  ArrayKernel decode[kArrays] = {};
  TileKernel store_own_master = nullptr;
  ArrayKernel measure = nullptr;
  CommitKernel commit = nullptr;

  bool grad_in_place = false;  // take_gradient reads the gradient's own memory
  ArraySet in_place = 0;       // fp32, which is updated where it is
  ArraySet fused = 0;          // decoded and stored by the kernels
  ArraySet committed = 0;      // those of them that `commit` stores
  ArraySet unmeasured = 0;     // those of these whose amax is left to `measure`
};

class Router {
 public:
  Router(InstructionSet instruction_set, const Rule& rule);

  // It holds for one step, since the gradient's format, the scales and the betas may change.
  UpdateRoute route(const ParameterPlan& parameter, const UpdateScalars& scalars) const;

  // The arrays that the commit kernel takes for the moments. Without such a slot, it is the master.
  int momentum() const { return momentum_; }
  int variance() const { return variance_; }

 private:
  bool route_slots(const ParameterPlan& parameter, const UpdateScalars& scalars, UpdateRoute& route) const;
  void route_master(const ParameterPlan& parameter, const UpdateScalars& scalars, UpdateRoute& route) const;
  void route_scaled(const ParameterPlan& parameter, const UpdateScalars& scalars, UpdateRoute& route) const;

  const FusedKernels* kernels_;
  FusedRule rule_;
  int array_count_;
  int momentum_;
  int variance_;
};

}  // namespace fp8opt::detail
