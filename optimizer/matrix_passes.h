// What Muon does to matrices besides multiplying them. Both backends give the same bits.
#pragma once

#include <cmath>
#include <cstdint>

#include "fp8opt/detail/optimizer/exact_sum.h"
#include "fp8opt/detail/tensor/placement.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {

// Divides each of `count` matrices, which lie end to end, by its norm or else by `least_norm`.
struct Normalization {
  const float* source;
  void* destination;
  DType dtype;  // f32 or bf16
  std::int64_t count;
  std::int64_t elements;  // of each
  double least_norm;

  FP8OPT_HOST_DEVICE float scale(const ExactSum& squares) const {
    const double norm = sqrt(squares.value());
    return static_cast<float>(1 / (norm > least_norm ? norm : least_norm));
  }
};

// Completes symmetric matrices, in which each strip of rows has been computed up to the end of its diagonal
// block, and adds a number to their diagonals.
struct Mirroring {
  static constexpr int kTile = 32;

  void* matrices;
  DType dtype;
  std::int64_t count;
  std::int64_t side;
  std::int64_t strip;  // a multiple of kTile
  float diagonal;

  FP8OPT_HOST_DEVICE std::int64_t tiles() const { return ceil_div(side, kTile); }
  FP8OPT_HOST_DEVICE bool is_missing(std::int64_t row, std::int64_t col) const {
    return col / strip > row / strip;
  }

  // A code is a float's bits, or their upper half. The sum is rounded to nearest, ties to even.
  template <class Code>
  FP8OPT_HOST_DEVICE Code on_diagonal(Code code) const {
    constexpr int kDropped = 32 - 8 * sizeof(Code);
    const std::uint32_t sum = scalar::to_bits(scalar::to_float(std::uint32_t{code} << kDropped) + diagonal);
    if constexpr (kDropped == 0) {
      return sum;
    } else {
      return static_cast<Code>((sum + 0x7FFF + (sum >> kDropped & 1)) >> kDropped);
    }
  }
};

// Copies between the elements of a piece, which lie end to end, and their places in a whole.
struct Move {
  float* piece;  // has the range's first element
  float* whole;
  Placement placement;
  Range range;
};

enum class Toward : std::uint8_t { piece, whole };

class MatrixPasses {
 public:
  virtual ~MatrixPasses() = default;

  virtual void normalize(const Normalization& task) = 0;
  virtual void mirror(const Mirroring& task) = 0;
  virtual void move(const Move& task, Toward toward) = 0;
};

// The most matrices that a task has.
inline constexpr std::int64_t kMostInBatch = 1024;

}  // namespace fp8opt::detail
