#include "tests/support/products.h"

#include <bit>
#include <vector>

namespace fp8opt::test {
namespace {

using Product = MatrixProducts::Product;
using Matrices = MatrixProducts::Matrices;

std::int64_t index_in(const Matrices& matrices, std::int64_t matrix, std::int64_t row, std::int64_t col) {
  if (matrices.transposed) std::swap(row, col);
  return matrix * matrices.matrix_stride + row * matrices.row_stride + col;
}

std::vector<double> operand_values(DType dtype, const Matrices& matrices, std::int64_t matrix,
                                   std::int64_t rows, std::int64_t cols) {
  std::vector<double> values(rows * cols);
  for (std::int64_t i = 0; i < rows * cols && matrices.data != nullptr; ++i) {
    const std::int64_t index = index_in(matrices, matrix, i / cols, i % cols);
    values[i] = dtype == DType::f32
                    ? static_cast<const float*>(matrices.data)[index]
                    : std::bit_cast<float>(
                          std::uint32_t{static_cast<const std::uint16_t*>(matrices.data)[index]} << 16);
  }
  return values;
}

void put_result(const Product& product, std::int64_t index, float value) {
  if (product.dtype == DType::f32) {
    static_cast<float*>(product.result.data)[index] = value;
    return;
  }
  const auto bits = std::bit_cast<std::uint32_t>(value);
  static_cast<std::uint16_t*>(product.result.data)[index] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

class PlainProducts final : public MatrixProducts {
 public:
  PlainProducts(const Context& context, bool bf16) : device_(detail::make_device(context)), bf16_(bf16) {}

  bool prefers_bf16() const override { return bf16_; }

  void multiply(const Product& product, void* /*stream*/) override {
    if (device_->is_host()) return multiply_on_host(product);
    Product on_host = product;
    const auto fetch = [&](Matrices& matrices, std::int64_t rows, std::int64_t cols) {
      if (matrices.data == nullptr) return std::vector<char>();
      const std::int64_t last = index_in(matrices, product.count - 1, rows - 1, cols - 1);
      std::vector<char> bytes(detail::code_bytes(product.dtype, last + 1));
      device_->download(bytes.data(), matrices.data, bytes.size());
      matrices.data = bytes.data();
      return bytes;
    };
    const std::vector<char> copies[] = {
        fetch(on_host.result, product.rows, product.cols), fetch(on_host.left, product.rows, product.depth),
        fetch(on_host.right, product.depth, product.cols), fetch(on_host.addend, product.rows, product.cols)};
    multiply_on_host(on_host);
    device_->upload(product.result.data, copies[0].data(), copies[0].size());
  }

 private:
  std::shared_ptr<detail::Device> device_;
  bool bf16_;
};

}  // namespace

void multiply_on_host(const Product& product) {
  const std::int64_t rows = product.rows;
  const std::int64_t cols = product.cols;
  for (std::int64_t matrix = 0; matrix < product.count; ++matrix) {
    const std::vector<double> left = operand_values(product.dtype, product.left, matrix, rows, product.depth);
    const std::vector<double> right =
        operand_values(product.dtype, product.right, matrix, product.depth, cols);
    const std::vector<double> addend = operand_values(product.dtype, product.addend, matrix, rows, cols);
    for (std::int64_t row = 0; row < rows; ++row) {
      std::vector<double> sums(cols);
      for (std::int64_t k = 0; k < product.depth; ++k) {
        const double factor = left[row * product.depth + k];
        for (std::int64_t col = 0; col < cols; ++col) sums[col] += factor * right[k * cols + col];
      }
      for (std::int64_t col = 0; col < cols; ++col) {
        put_result(product, index_in(product.result, matrix, row, col),
                   static_cast<float>(product.alpha * sums[col] + product.beta * addend[row * cols + col]));
      }
    }
  }
}

Context with_products(Context context, bool bf16) {
  context.products = std::make_shared<PlainProducts>(context, bf16);
  return context;
}

}  // namespace fp8opt::test
