// The second pass: unscale, apply the rule, store the state and write the working weight.
#pragma once

#include <cstdint>
#include <memory>

#include "fp8opt/detail/optimizer/decide.h"
#include "optimizer/cpu/route.h"
#include "tensor/cpu/caster.h"

namespace fp8opt::detail {

class RangeUpdate {
 public:
  struct Result {
    std::uint32_t amax_bits = 0;  // of the new masters, if the weight has a per-tensor scale
    int declined_tiles = 0;       // that the commit kernel left to the tile operations
  };

  RangeUpdate(InstructionSet instruction_set, const Rule& rule);

  const Router& router() const { return router_; }

  // The range is cut on the weight's granule.
  Result run(const ParameterPlan& parameter, const UpdateScalars& scalars, Range range) const;

 private:
  class Pass;

  Router router_;
  Caster caster_;
  std::shared_ptr<const void> functor_;
  RuleKernel rule_kernel_;
  RuleKernel feedback_kernel_;
  int array_count_;
};

}  // namespace fp8opt::detail
