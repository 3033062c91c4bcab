// Products of small integers, which are exact in bf16 too, inside wider matrices.
#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "fp8opt/products.h"

namespace fp8opt::test {

class IntegerProduct {
 public:
  // It takes the sizes, the factors and the transpositions. Operands are -1, 0 or 1, so with an alpha of 0.5,
  // an integer beta and a depth under 100, no result has more than 8 bits.
  explicit IntegerProduct(const MatrixProducts::Product& wanted) : product_(wanted) {
    left = lay_out(product_.left, wanted.rows, wanted.depth);
    right = lay_out(product_.right, wanted.depth, wanted.cols);
    addend = lay_out(product_.addend, wanted.rows, wanted.cols);
    result = lay_out(product_.result, wanted.rows, wanted.cols);
    expected = result;
    for (std::int64_t matrix = 0; matrix < wanted.count; ++matrix) {
      for (std::int64_t row = 0; row < wanted.rows; ++row) {
        for (std::int64_t col = 0; col < wanted.cols; ++col) define(matrix, row, col);
      }
    }
  }

  MatrixProducts::Product at(void* left_data, void* right_data, void* addend_data, void* result_data) const {
    MatrixProducts::Product placed = product_;
    placed.left.data = left_data;
    placed.right.data = right_data;
    placed.addend.data = addend_data;
    placed.result.data = result_data;
    if (placed.beta == 0) placed.addend = {};
    return placed;
  }

  // The result starts as NaN, amid values that have to stay.
  std::vector<double> left, right, addend, result, expected;

 private:
  static std::int64_t index(const MatrixProducts::Matrices& matrices, std::int64_t matrix, std::int64_t row,
                            std::int64_t col) {
    if (matrices.transposed) std::swap(row, col);
    return matrix * matrices.matrix_stride + row * matrices.row_stride + col;
  }

  std::vector<double> lay_out(MatrixProducts::Matrices& matrices, std::int64_t rows, std::int64_t cols) {
    if (matrices.transposed) std::swap(rows, cols);
    matrices.row_stride = cols + 3;
    matrices.matrix_stride = (rows + 1) * matrices.row_stride;
    std::vector<double> values(product_.count * matrices.matrix_stride);
    for (double& value : values) value = static_cast<double>(random_() % 3) - 1;
    return values;
  }

  void define(std::int64_t matrix, std::int64_t row, std::int64_t col) {
    double sum = 0;
    for (std::int64_t k = 0; k < product_.depth; ++k)
      sum += left[index(product_.left, matrix, row, k)] * right[index(product_.right, matrix, k, col)];
    const std::int64_t place = index(product_.result, matrix, row, col);
    expected[place] = product_.alpha * sum + product_.beta * addend[place];
    result[place] = NAN;
  }

  MatrixProducts::Product product_;
  std::minstd_rand random_;
};

// One matrix and several, in each transposition, with an addend and without.
inline std::vector<MatrixProducts::Product> product_cases(DType dtype, std::int64_t rows, std::int64_t cols,
                                                          std::int64_t depth) {
  std::vector<MatrixProducts::Product> cases;
  for (int bits = 0; bits < 16; ++bits) {
    const auto has = [&](int bit) { return (bits >> bit & 1) != 0; };
    cases.push_back({dtype, has(0) ? 3 : 1, rows, cols, depth, 0.5F, has(1) ? -2.0F : 0.0F});
    cases.back().left.transposed = has(2);
    cases.back().right.transposed = has(3);
  }
  return cases;
}

}  // namespace fp8opt::test
