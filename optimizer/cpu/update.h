// The second pass: unscale, apply the rule, store the state and write the working weight.
#pragma once

#include <cstdint>
#include <memory>

#include "fp8opt/detail/optimizer/decide.h"
#include "tensor/cpu/caster.h"

namespace fp8opt::detail {

class RangeUpdate {
 public:
  RangeUpdate(InstructionSet instruction_set, const Rule& rule);

  // The range is cut on the weight's granule. Returns the bits of the new masters' amax, if the weight has a
  // per-tensor scale.
  std::uint32_t update(const ParameterPlan& parameter, const UpdateScalars& scalars, Range range) const;

 private:
  class Task;

  InstructionSet instruction_set_;
  Caster caster_;
  std::shared_ptr<const void> functor_;
  RuleKernel rule_kernel_;
  RuleKernel feedback_kernel_;
  bool is_adamw_;
  int slot_count_;
  int momentum_slot_;  // the first slot of its kind, or -1
  int variance_slot_;
};

}  // namespace fp8opt::detail
