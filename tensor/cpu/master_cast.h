// The cast that ends a step under blockwise or MXFP8 weights: from a scaled master to E4M3. Both sides
// have power-of-two scales, so it runs in 16-bit integer lanes, with the bits of the general cast.
#pragma once

#include <cstdint>

#include "fp8opt/context.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {

// Casts the start of the range, to nearest, and returns the first element that it has left undone. For any
// other pair of formats, that is the first one.
using MasterCast = std::int64_t (*)(const TensorRef& source, const TensorRef& destination, Range range);

MasterCast master_cast_for(InstructionSet instruction_set);

}  // namespace fp8opt::detail
