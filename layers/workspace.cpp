#include "layers/workspace.h"

#include <algorithm>
#include <climits>
#include <vector>

#include "base/text.h"
#include "fp8opt/layers.h"

namespace fp8opt::detail {

TensorRef rows_of(const TensorRef& matrix, std::int64_t first, std::int64_t count) {
  TensorRef part = matrix;
  if (!matrix.empty()) part.data = matrix.codes_at(first * matrix.cols);
  part.rows = count;
  return part;
}

Workspace::Workspace(const Context& context)
    : context_(context),
      device_(make_device(context)),
      backend_(context.backend == Backend::cuda ? make_cublaslt_backend(device_, context)
                                                : make_blas_backend(device_, context)),
      scratch_(device_) {}

void Workspace::multiply(const Product& product) {
  const TensorRef& result = product.result;
  if (result.size() == 0) return;
  if (product.left.depth() == 0) {
    if (!product.accumulate) zero(result);
    return;
  }
  if (std::max({product.left.outer(), product.left.depth(), result.cols}) > INT_MAX) {
    fail("a product of {} x {} by {} x {} has a dimension over {}, the limit of BLAS", product.left.outer(),
         product.left.depth(), product.left.depth(), result.cols, INT_MAX);
  }
  if (!multiply_directly(product)) multiply_in_fp32(product);
}

bool Workspace::multiply_directly(const Product& product) {
  return product.result.rows == product.left.outer() && backend_->takes_result(product) &&
         backend_->multiply(product, scratch_);
}

// The old value, the product and the bias add up in fp32, so that the result is rounded once.
void Workspace::multiply_in_fp32(const Product& product) {
  const Scratch::Scope scope(scratch_);
  const TensorRef& result = product.result;
  Product wide = product;
  wide.bias = {};
  const bool in_place =
      result.dtype == DType::f32 && result.rows == product.left.outer() && backend_->takes_result(wide);
  if (!in_place) wide.result = scratch_.take(product.left.outer(), result.cols, {});
  const TensorRef sums = rows_of(wide.result, 0, result.rows);

  if (!in_place && product.accumulate) convert(result, sums);
  multiply_or_decode(wide);
  if (!product.bias.empty()) {
    const TensorRef bias = scratch_.take(result.cols, 1, {});
    convert(product.bias, {.data = bias.data, .rows = 1, .cols = result.cols});
    multiply_or_decode({{ones(result.rows, 1, DType::f32)}, {bias}, sums, {}, true});
  }
  if (!in_place) convert(sums, result);
}

// The last resort is a product of the same rounded values, held as aligned floats.
void Workspace::multiply_or_decode(const Product& product) {
  if (backend_->multiply(product, scratch_)) return;
  const Scratch::Scope scope(scratch_);
  Product decoded = product;
  for (Operand* operand : {&decoded.left, &decoded.right}) {
    const TensorRef floats = scratch_.take(operand->tensor.rows, operand->tensor.cols, {});
    convert(operand->tensor, floats);
    operand->tensor = floats;
  }
  if (!backend_->multiply(decoded, scratch_)) {
    fail<DeviceError>("the device has no kernel for {}, even in fp32", text_of(product));
  }
}

void Workspace::sum_rows(const TensorRef& matrix, const TensorRef& sums, bool accumulate) {
  multiply({{ones(1, matrix.rows, matrix.dtype)}, {matrix, true}, sums, {}, accumulate});
}

void Workspace::convert(const TensorRef& source, const TensorRef& destination) {
  if (source.size() > 0) device_->cast(source, destination, destination.all(), {});
}

void Workspace::zero(const TensorRef& matrix) {
  if (!matrix.empty() && matrix.size() > 0) device_->zero(matrix.data, bytes_of(matrix));
}

TensorRef Workspace::padded(const TensorRef& matrix, std::int64_t rows) {
  if (matrix.rows == rows) return matrix;
  const TensorRef copy = scratch_.take(rows, matrix.cols, {matrix.dtype});
  device_->copy(copy.data, matrix.data, bytes_of(matrix));
  zero(rows_of(copy, matrix.rows, rows - matrix.rows));
  return copy;
}

TensorRef Workspace::ones(std::int64_t rows, std::int64_t cols, DType dtype) {
  Buffer<std::byte>& buffer = ones_[dtype];
  if (static_cast<std::int64_t>(buffer.size()) < code_bytes(dtype, rows * cols)) {
    const std::int64_t count = 2 * rows * cols;
    const Buffer<float> floats(device_, std::vector<float>(count, 1), "a vector of ones");
    device_->wait();
    buffer = Buffer<std::byte>(device_, code_bytes(dtype, count), "a vector of ones");
    convert({.data = floats.data(), .rows = 1, .cols = count},
            {.data = buffer.data(), .rows = 1, .cols = count, .dtype = dtype});
    device_->wait();
  }
  return {.data = buffer.data(), .rows = rows, .cols = cols, .dtype = dtype};
}

}  // namespace fp8opt::detail

namespace fp8opt {

LayerWorkspace::LayerWorkspace(const Context& context)
    : workspace_(std::make_shared<detail::Workspace>(context)) {}

FlopCounter& LayerWorkspace::flops() const { return workspace_->flops(); }

std::int64_t LayerWorkspace::bytes() const { return workspace_->scratch().bytes(); }

}  // namespace fp8opt
