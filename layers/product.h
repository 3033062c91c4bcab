// The one operation that a backend supplies to the layers.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "fp8opt/context.h"
#include "fp8opt/detail/tensor/tensor_ref.h"
#include "fp8opt/recipe.h"
#include "layers/scratch.h"

namespace fp8opt::detail {

constexpr bool is_narrow(DType dtype) { return format_of(dtype).bits <= 8; }

// A matrix of outer() x depth(), where the depth is summed over. With `transposed` it lies depth() x outer().
struct Operand {
  TensorRef tensor;
  bool transposed = false;

  std::int64_t outer() const { return transposed ? tensor.cols : tensor.rows; }
  std::int64_t depth() const { return transposed ? tensor.rows : tensor.cols; }
};

// result[i][j] = sum over k of left[i][k] * right[j][k], plus bias[j], plus its old value if it accumulates.
struct Product {
  Operand left;
  Operand right;
  TensorRef result;
  TensorRef bias;  // may be empty
  bool accumulate = false;
};

// "a 48 x 640 e4m3 matrix times a 384 x 640 e4m3 one, giving bf16 with a bias"
std::string text_of(const Product& product);

// What a backend asks of operands in some format.
struct OperandRules {
  bool takes_transposed = true;
  std::int64_t size_multiple = 1;  // of rows and of columns
  std::int64_t address_multiple = 1;
};

class ProductBackend {
 public:
  virtual ~ProductBackend() = default;

  // Throws DeviceError, starting with `what`, if the device has no products in this format.
  virtual OperandRules rules(TensorFormat format, std::string_view what) const = 0;

  // Throws ArgumentError in a graph's capture: a replay would find its scratch moved and its noise stale.
  virtual void require_no_capture() const {}

  // Whether multiply() may be asked for this result and bias. It may for an aligned fp32 one with no bias.
  virtual bool takes_result(const Product& product) const = 0;

  // No dimension is zero, and the operands follow the rules. If it turns out to have no kernel for the
  // product, it logs that, leaves the result alone and returns false.
  [[nodiscard]] virtual bool multiply(const Product& product, Scratch& scratch) = 0;
};

std::unique_ptr<ProductBackend> make_blas_backend(std::shared_ptr<Device> device, const Context& context);
// Defined by the CUDA backend, or by the twin that reports it absent.
std::unique_ptr<ProductBackend> make_cublaslt_backend(const std::shared_ptr<Device>& device,
                                                      const Context& context);

}  // namespace fp8opt::detail
