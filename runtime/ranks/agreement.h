// What the ranks must agree on before they can share the work.
#pragma once

#include "comm/layout/layout.h"
#include "runtime/parameters/parameter_table.h"
#include "runtime/ranks/ranks.h"

namespace fp8opt::detail {

// Compares settings and parameters with those of the other ranks, which all get the same error if they do
// not fit together. The layout has a piece for each entry.
Layout agree_on_layout(const Ranks& ranks, const ParameterTable& table, const Algorithms& algorithms,
                       const Config& config, Start start);

}  // namespace fp8opt::detail
