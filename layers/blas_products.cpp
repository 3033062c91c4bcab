// Muon's products on the CPU. They are all fp32, as the usual builds of a BLAS have no others.
#include <cblas.h>

#include <algorithm>
#include <climits>
#include <utility>

#include "base/text.h"
#include "layers/blas_threads.h"
#include "layers/matrix_products.h"

namespace fp8opt::detail {
namespace {

void multiply_part(const MatrixProducts::Product& product, std::int64_t matrix, Range rows, Range cols) {
  const auto at = [&](const MatrixProducts::Matrices& matrices, std::int64_t row, std::int64_t col) {
    if (matrices.transposed) std::swap(row, col);
    return static_cast<float*>(matrices.data) + matrix * matrices.matrix_stride + row * matrices.row_stride +
           col;
  };
  for (std::int64_t row = rows.begin; product.beta != 0 && row < rows.end; ++row)
    std::copy_n(at(product.addend, row, cols.begin), cols.size(), at(product.result, row, cols.begin));
  cblas_sgemm(CblasRowMajor, product.left.transposed ? CblasTrans : CblasNoTrans,
              product.right.transposed ? CblasTrans : CblasNoTrans, rows.size(), cols.size(), product.depth,
              product.alpha, at(product.left, rows.begin, 0), product.left.row_stride,
              at(product.right, 0, cols.begin), product.right.row_stride, product.beta,
              at(product.result, rows.begin, cols.begin), product.result.row_stride);
}

class BlasProducts final : public MatrixProducts {
 public:
  explicit BlasProducts(const Context& context) : threads_(context) {}

  void multiply(const Product& product, void* /*stream*/) override {
    if (product.dtype != DType::f32) {
      fail("matrix_products multiplies only f32 matrices on the CPU, but was given {}",
           name_of(product.dtype));
    }
    const std::int64_t longest = std::max({product.rows, product.depth, product.left.row_stride,
                                           product.right.row_stride, product.result.row_stride});
    if (longest > INT_MAX)
      fail("a matrix has a side of {} elements, but BLAS takes at most {}", longest, INT_MAX);
    threads_.for_each_patch(
        product.count, {0, product.rows}, {0, product.cols},
        [&](std::int64_t matrix, Range rows, Range cols) { multiply_part(product, matrix, rows, cols); });
  }

 private:
  BlasThreads threads_;
};

}  // namespace

std::shared_ptr<MatrixProducts> make_blas_products(const Context& context) {
  return std::make_shared<BlasProducts>(context);
}

}  // namespace fp8opt::detail
