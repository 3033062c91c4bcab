// Matrix products by their definition, for tests of Muon on any backend.
#pragma once

#include <memory>

#include "fp8opt/products.h"
#include "tests/support/backend.h"

namespace fp8opt::test {

// The matrices are in host memory. Sums are taken in double.
void multiply_on_host(const MatrixProducts::Product& product);

// The context with such products, which copy a GPU's matrices to the host and back.
Context with_products(Context context = test_context(), bool bf16 = false);

}  // namespace fp8opt::test
