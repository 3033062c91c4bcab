// The matrix products that Muon borrows. layers.h, torch.h and the Python package each lend theirs; subclass
// this for any other library.
#pragma once

#include <cstdint>

#include "fp8opt/detail/macros.h"
#include "fp8opt/tensor.h"

namespace fp8opt {

class FP8OPT_API MatrixProducts {
 public:
  // Row-major matrices in the backend's memory. Strides count elements.
  struct Matrices {
    void* data = nullptr;
    std::int64_t row_stride = 0;
    std::int64_t matrix_stride = 0;
    bool transposed = false;  // the operand is the transpose of what is stored; only for `left` and `right`
  };

  // For each of `count` matrices, result = alpha * left * right + beta * addend, with sums in fp32 or better.
  // The result overlaps none of the others, and may hold anything at first.
  struct Product {
    DType dtype = DType::f32;  // of all four
    std::int64_t count = 1;
    std::int64_t rows = 0;
    std::int64_t cols = 0;
    std::int64_t depth = 0;
    float alpha = 1;
    float beta = 0;  // 0 if there is no addend
    Matrices left{};
    Matrices right{};
    Matrices addend{};  // has the result's strides
    Matrices result{};
  };

  virtual ~MatrixProducts() = default;

  // Whether bf16 products are faster here than f32 ones. If not, none is asked for.
  virtual bool prefers_bf16() const { return false; }

  // On a GPU it queues the work on `stream`, a cudaStream_t, and does not wait. Every step asks for the same
  // products at the same addresses. Equal operands must give equal bits, on every rank.
  virtual void multiply(const Product& product, void* stream) = 0;
};

}  // namespace fp8opt
