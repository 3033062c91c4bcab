// The first pass: sums of squares of a gradient.
#pragma once

#include "fp8opt/detail/optimizer/exact_sum.h"
#include "tensor/cpu/caster.h"

namespace fp8opt::detail {

// Adds the squares of the range, which starts on a block, to `sum`. Returns false if a value is not finite.
using AddSquares = bool (*)(const Caster& caster, const TensorRef& grad, Range range, ExactSum& sum);

AddSquares add_squares_for(InstructionSet instruction_set);

}  // namespace fp8opt::detail
