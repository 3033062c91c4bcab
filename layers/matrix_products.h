// The products that the layers lend to Muon, for each backend.
#pragma once

#include <memory>

#include "fp8opt/context.h"
#include "fp8opt/products.h"

namespace fp8opt::detail {

std::shared_ptr<MatrixProducts> make_blas_products(const Context& context);
// Defined by the CUDA backend, or by the twin that reports it absent.
std::shared_ptr<MatrixProducts> make_cublaslt_products(const Context& context);

}  // namespace fp8opt::detail
