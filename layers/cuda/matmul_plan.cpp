#include "layers/cuda/matmul_plan.h"

#include <climits>

#include "base/text.h"

namespace fp8opt::detail {
namespace {

// Of addresses and leading dimensions in FP8 and FP4 products.
constexpr std::uint32_t kNarrowAlignment = 16;

struct Capabilities {
  int first;
  int last = INT_MAX;
};

Capabilities capabilities_for(TensorFormat format) {
  if (format.dtype == DType::bf16) return {80};
  if (!is_narrow(format.dtype)) return {0};
  if (!has_blocks(format.scaling)) return {89};
  if (block_of(format.scaling).cols == 128) return {90, 90};
  return {100};
}

std::string capability_text(int capability) { return fmt::format("{}.{}", capability / 10, capability % 10); }

std::uint32_t alignment_of(const TensorRef& tensor) {
  constexpr std::uint64_t kLargest = 256;
  const std::uint64_t bits =
      reinterpret_cast<std::uintptr_t>(tensor.data) | code_bytes(tensor.dtype, tensor.cols) | kLargest;
  return bits & -bits;
}

ScaleLayout scale_layout(const TensorRef& tensor) {
  if (tensor.block_scales == nullptr) return {};
  const std::int64_t cols = ceil_div(tensor.cols, block_of(tensor.scaling).cols);
  switch (tensor.scaling) {
    case Scaling::block_1x128: return {ScaleMode::vec128, tensor.rows, cols};
    case Scaling::block_128x128: return {ScaleMode::block_128x128, ceil_div(tensor.rows, 128), cols};
    case Scaling::mxfp8: return {ScaleMode::vec32_e8m0, tensor.rows, cols};
    case Scaling::nvfp4_1x16: return {ScaleMode::vec16_e4m3, tensor.rows, cols};
    case Scaling::nvfp4_16x16: return {ScaleMode::vec16_e4m3, tensor.rows, cols, 16};
    default: fail<DeviceError>("cuBLASLt has no products with {} scaling", name_of(tensor.scaling));
  }
}

// A row-major matrix is its own transpose in column-major order.
LtMatrix lt_matrix(const TensorRef& tensor, bool transpose) {
  return {tensor, tensor.cols, tensor.rows, transpose, alignment_of(tensor), scale_layout(tensor)};
}

}  // namespace

OperandRules cublaslt_rules(TensorFormat format, int compute_capability, std::string_view what) {
  if (format.dtype == DType::hif8) {
    fail<DeviceError>(
        "{}: no CUDA device can multiply hif8 matrices; choose another recipe, or the CPU backend", what);
  }
  const Capabilities needed = capabilities_for(format);
  if (compute_capability < needed.first || compute_capability > needed.last) {
    const bool has_scaling = is_narrow(format.dtype);
    fail<DeviceError>("{}: {} products{} need compute capability {}{}, but this GPU has {}", what,
                      name_of(format.dtype),
                      has_scaling ? fmt::format(" with {} scaling", name_of(format.scaling)) : "",
                      capability_text(needed.first), needed.first == needed.last ? "" : " or later",
                      capability_text(compute_capability));
  }
  if (!is_narrow(format.dtype)) return {};
  // cuBLASLt takes FP8 and FP4 only in the TN layout, with rows of a multiple of 16 bytes. Those hold 32 FP4
  // values, and an MXFP8 block is never ragged.
  const bool needs_32 = format.dtype == DType::e2m1 || format.scaling == Scaling::mxfp8;
  return {
      .takes_transposed = false, .size_multiple = needs_32 ? 32 : 16, .address_multiple = kNarrowAlignment};
}

bool cublaslt_takes_result(const Product& product) {
  const DType operands = product.left.tensor.dtype;
  const DType result = product.result.dtype;
  const bool narrow = is_narrow(operands);
  if (narrow && alignment_of(product.result) < kNarrowAlignment) return false;
  if (operands == DType::e2m1 && result == DType::f16) return false;
  if (!narrow && result != operands && result != DType::f32) return false;
  if (product.bias.empty()) return true;

  const DType bias = narrow && result == DType::f32 ? DType::bf16 : result;
  return product.bias.dtype == bias && alignment_of(product.bias) >= kNarrowAlignment;
}

// In column-major terms the result is its transpose: right * left^T.
MatmulPlan plan_matmul(const Product& product) {
  MatmulPlan plan;
  plan.a = lt_matrix(product.right.tensor, !product.right.transposed);
  plan.b = lt_matrix(product.left.tensor, product.left.transposed);
  plan.d = lt_matrix(product.result, false);
  plan.bias = product.bias;
  plan.beta = product.accumulate ? 1 : 0;
  const bool has_tensor_scale = plan.a.tensor.scale_inv != nullptr || plan.b.tensor.scale_inv != nullptr;
  plan.scales_in_alpha = has_tensor_scale && plan.a.scales.mode != ScaleMode::scalar;
  return plan;
}

}  // namespace fp8opt::detail
