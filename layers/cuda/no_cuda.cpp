#include "fp8opt/error.h"
#include "layers/matrix_products.h"
#include "layers/product.h"

namespace fp8opt::detail {

constexpr const char* kNoCublasLt =
    "the context asks for CUDA, but fp8opt::layers was built without cuBLASLt; build it again with nvcc on "
    "the PATH and -DFP8OPT_CUDA=ON";

std::unique_ptr<ProductBackend> make_cublaslt_backend(const std::shared_ptr<Device>& /*device*/,
                                                      const Context& /*context*/) {
  throw DeviceError(kNoCublasLt);
}

std::shared_ptr<MatrixProducts> make_cublaslt_products(const Context& /*context*/) {
  throw DeviceError(kNoCublasLt);
}

}  // namespace fp8opt::detail
