#include "base/text.h"
#include "layers/matrix_products.h"
#include "layers/product.h"

namespace fp8opt::detail {

std::unique_ptr<ProductBackend> make_cublaslt_backend(const std::shared_ptr<Device>& /*device*/,
                                                      const Context& /*context*/) {
  fail<DeviceError>("the layers were built without cuBLASLt");
}

std::shared_ptr<MatrixProducts> make_cublaslt_products(const Context& /*context*/) {
  fail<DeviceError>("the layers were built without cuBLASLt");
}

}  // namespace fp8opt::detail
