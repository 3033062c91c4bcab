// The second pass: unscale, apply the rule, store the state and write the working weight.
#pragma once

#include <cstdint>
#include <memory>

#include "fp8opt/detail/optimizer/decide.h"
#include "optimizer/cpu/fused.h"
#include "tensor/cpu/caster.h"

namespace fp8opt::detail {

// A bit for each array of a parameter. The master is array 0, and the slots follow it.
using ArraySet = unsigned;
inline constexpr ArraySet kMasterBit = 1;
inline constexpr ArraySet kWeightBit = 2 << kMaxSlots;

// What the fused kernels do for a parameter. The tile operations do the rest, and so by default everything.
struct UpdateRoute {
  FusedKernels kernels;
  bool grad_in_place = false;  // kernels.advance reads the gradient's own memory
  ArraySet in_place = 0;       // fp32, which kernels.advance updates where it is
  ArraySet fused = 0;          // decoded and stored by the kernels
};

class RangeUpdate {
 public:
  struct Result {
    std::uint32_t amax_bits = 0;  // of the new masters, if the weight has a per-tensor scale
    int declined_tiles = 0;       // that kernels.commit left to the tile operations
  };

  RangeUpdate(InstructionSet instruction_set, const Rule& rule);

  // It holds for one step, since the gradient's format and the betas may change.
  UpdateRoute route(const ParameterPlan& parameter, const UpdateScalars& scalars) const;

  // The range is cut on the weight's granule.
  Result run(const ParameterPlan& parameter, const UpdateScalars& scalars, Range range) const;

 private:
  class Pass;

  InstructionSet instruction_set_;
  Caster caster_;
  std::shared_ptr<const void> functor_;
  RuleKernel rule_kernel_;
  RuleKernel feedback_kernel_;
  bool is_adamw_;
  int array_count_;
  int array_of_[kFusedArrays];  // which array each of the kernels' is; -1 for none
};

}  // namespace fp8opt::detail
