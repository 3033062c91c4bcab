// The second pass for a parameter whose moments are packed.
#pragma once

#include <cstdint>

#include "optimizer/cpu/packed_kernels.h"
#include "tensor/cpu/caster.h"

namespace fp8opt::detail {

// The kernels always advance the moments. The tile operations move any other array that they do not take.
struct PackedRoute {
  bool takes_grad = false;
  bool takes_master = false;
  bool takes_weight = false;
};

class PackedUpdate {
 public:
  // Adam's weight decay is in its gradient, unless it is `decoupled`.
  PackedUpdate(InstructionSet instruction_set, bool decoupled);

  // For whole blocks. It holds for one step, since the gradient's format may change.
  PackedRoute route(const ParameterPlan& parameter, const UpdateScalars& scalars) const;

  // The range is cut on the weight's granule. Returns the bits of the new masters' amax, if the weight has a
  // per-tensor scale.
  std::uint32_t run(const ParameterPlan& parameter, const UpdateScalars& scalars, Range range) const;

 private:
  class Pass;

  InstructionSet instruction_set_;
  Caster caster_;
  bool decoupled_;
  RuleKernel add_decay_;
};

}  // namespace fp8opt::detail
