#include "layers/matrix_products.h"

#include "fp8opt/layers.h"

namespace fp8opt {

std::shared_ptr<MatrixProducts> matrix_products(const Context& context) {
  return context.backend == Backend::cuda ? detail::make_cublaslt_products(context)
                                          : detail::make_blas_products(context);
}

}  // namespace fp8opt
