// Adds a plain gradient to a held sum in one pass, with the bits of the tile operations.
#pragma once

#include "tensor/cpu/tiles.h"

namespace fp8opt::detail {

// For whole blocks, with stochastic rounding. Unless it `adds`, it replaces the sum, whose blocks have to
// start on cache lines.
using Accumulate = void (*)(const TensorRef& gradient, const TensorRef& sum, Range range, bool adds,
                            const TileRounding& rounding);

// Null if the tile operations have to do it.
Accumulate accumulate_for(InstructionSet instruction_set, const TensorRef& gradient, Storage sum);

}  // namespace fp8opt::detail
