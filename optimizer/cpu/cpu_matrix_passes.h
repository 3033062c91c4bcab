#pragma once

#include <memory>

#include "optimizer/matrix_passes.h"
#include "tensor/cpu/processor.h"

namespace fp8opt::detail {

std::unique_ptr<MatrixPasses> make_cpu_matrix_passes(const Processor& processor);

}  // namespace fp8opt::detail
