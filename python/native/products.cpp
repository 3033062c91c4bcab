#include "python/native/products.h"

#include <bit>
#include <utility>

namespace fp8opt::python {

PythonProducts::PythonProducts(nb::object lender)
    : lender_(std::move(lender)), prefers_bf16_(nb::cast<bool>(lender_.attr("prefers_bf16"))) {}

PythonProducts::~PythonProducts() {
  const nb::gil_scoped_acquire gil;
  calls_.clear();
  lender_.reset();
}

PythonProducts::Key PythonProducts::key_of(const Product& product) {
  Key key{static_cast<std::int64_t>(product.dtype),
          product.count,
          product.rows,
          product.cols,
          product.depth,
          std::bit_cast<std::int32_t>(product.alpha),
          std::bit_cast<std::int32_t>(product.beta)};
  std::size_t end = key.size();
  for (const Matrices& matrices : {product.left, product.right, product.addend, product.result}) {
    key[--end] = static_cast<std::int64_t>(address_of(matrices.data));
    key[--end] = matrices.row_stride;
    key[--end] = matrices.matrix_stride;
    key[--end] = static_cast<std::int64_t>(matrices.transposed);
  }
  return key;
}

nb::object PythonProducts::prepare(const Product& product) const {
  const auto operand = [&](const Matrices& matrices, std::int64_t rows, std::int64_t cols) {
    const std::int64_t down = matrices.transposed ? 1 : matrices.row_stride;
    const std::int64_t across = matrices.transposed ? matrices.row_stride : 1;
    return nb::make_tuple(address_of(matrices.data), nb::make_tuple(product.count, rows, cols),
                          nb::make_tuple(matrices.matrix_stride, down, across));
  };
  const Matrices& addend = product.beta != 0 ? product.addend : product.result;
  return lender_.attr("prepare")(
      product.dtype == DType::bf16, product.alpha, operand(product.left, product.rows, product.depth),
      operand(product.right, product.depth, product.cols), product.beta,
      operand(addend, product.rows, product.cols), operand(product.result, product.rows, product.cols));
}

// The Binding has made the library's stream the current one.
void PythonProducts::multiply(const Product& product, void* /*stream*/) {
  const nb::gil_scoped_acquire gil;
  nb::object& call = calls_[key_of(product)];
  while (true) {
    try {
      if (!call.is_valid()) call = prepare(product);
      call();
      return;
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_Exception) || postponed_) throw;  // whoever insists is heard at once
      postponed_ = std::current_exception();  // the result overlaps no operand, so it can be made again
    }
  }
}

void PythonProducts::throw_postponed() {
  if (postponed_) std::rethrow_exception(std::exchange(postponed_, nullptr));
}

}  // namespace fp8opt::python
