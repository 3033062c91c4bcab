// What cuBLASLt is told about a product. These are pure functions, which are tested without CUDA.
#pragma once

#include <cstdint>
#include <string_view>

#include "fp8opt/detail/macros.h"
#include "layers/product.h"

namespace fp8opt::detail {

// The values are those of cublasLtMatmulMatrixScale_t.
enum class ScaleMode : std::uint8_t {
  scalar = 0,
  vec16_e4m3 = 1,
  vec32_e8m0 = 2,
  vec128 = 4,
  block_128x128 = 5,
};

// An operand's block scales: `rows` x `cols` of them, row-major here, and as index() says for cuBLASLt.
struct ScaleLayout {
  ScaleMode mode = ScaleMode::scalar;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  // cuBLASLt has no 16x16 blocks, so each of their scales stands for this many rows.
  std::int64_t repeat = 1;

  FP8OPT_HOST_DEVICE bool is_swizzled() const {
    return mode == ScaleMode::vec16_e4m3 || mode == ScaleMode::vec32_e8m0;
  }

  // With the zeros that pad it.
  FP8OPT_HOST_DEVICE std::int64_t bytes() const {
    if (is_swizzled()) return round_up(rows, 128) * round_up(cols, 4);
    return 4 * rows * (mode == ScaleMode::block_128x128 ? round_up(cols, 4) : cols);
  }

  FP8OPT_HOST_DEVICE std::int64_t index(std::int64_t row, std::int64_t col) const {
    if (mode == ScaleMode::vec128) return col * rows + row;
    if (mode == ScaleMode::block_128x128) return row * round_up(cols, 4) + col;
    const std::int64_t group = row / 128 * ceil_div(cols, 4) + col / 4;
    return group * 512 + row % 32 * 16 + row % 128 / 32 * 4 + col % 4;
  }

  // Moves the scale at a row-major position into cuBLASLt's array.
  FP8OPT_HOST_DEVICE void move(std::int64_t position, const void* ours, void* theirs) const {
    const std::int64_t row = position / cols;
    const std::int64_t col = position % cols;
    const std::int64_t source = row / repeat * cols + col;
    if (is_swizzled()) {
      static_cast<std::uint8_t*>(theirs)[index(row, col)] = static_cast<const std::uint8_t*>(ours)[source];
    } else {
      static_cast<float*>(theirs)[index(row, col)] = static_cast<const float*>(ours)[source];
    }
  }
};

// A column-major matrix whose leading dimension is `rows`.
struct LtMatrix {
  TensorRef tensor;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  bool transpose = false;
  std::uint32_t alignment = 0;  // in bytes, of its address and its columns; at most 256
  ScaleLayout scales;
};

// D = alpha * op(A) * op(B) + beta * D + bias
struct MatmulPlan {
  LtMatrix a;
  LtMatrix b;
  LtMatrix d;
  TensorRef bias;
  float beta = 0;
  // The scale pointers hold block scales, so the product of the tensors' own scales has to be alpha.
  bool scales_in_alpha = false;
};

// These three serve ProductBackend. A compute capability of 8.9 is 89.
OperandRules cublaslt_rules(TensorFormat format, int compute_capability, std::string_view what);
bool cublaslt_takes_result(const Product& product);
MatmulPlan plan_matmul(const Product& product);

}  // namespace fp8opt::detail
