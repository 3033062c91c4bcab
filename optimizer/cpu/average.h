// The running average of the masters.
#pragma once

#include "fp8opt/detail/optimizer/decide.h"
#include "tensor/cpu/caster.h"

namespace fp8opt::detail {

class RangeAverage {
 public:
  explicit RangeAverage(InstructionSet instruction_set);

  // Follows the update of a range, whose masters are still in the cache. It takes them as they were stored,
  // so it is the same under every rule.
  void run(const ParameterPlan& parameter, const UpdateScalars& scalars, Range range) const;

 private:
  Caster caster_;
  RuleKernel kernel_;
};

}  // namespace fp8opt::detail
