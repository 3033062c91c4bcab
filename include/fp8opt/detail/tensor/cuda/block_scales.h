// Finds the scales of a tensor's blocks, for every block scaling.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/cuda/words.h"
#include "fp8opt/detail/tensor/scalar_lanes.h"

namespace fp8opt::detail::gpu {

// TensorRef::block_scale_at without its divisions, since the sides of blocks are powers of two. flat_128 is
// the case of 1 x 128 blocks in rows of 128.
class BlockScales {
 public:
  // For the tensor seen as rows of `cols`.
  FP8OPT_DEVICE BlockScales(const TensorRef& tensor, std::int64_t cols)
      : scales_(static_cast<std::uint8_t*>(tensor.block_scales)), scaling_(tensor.scaling) {
    const BlockShape block = block_of(scaling_);
    row_shift_ = __ffs(block.rows / 2);  // the logarithm, and 0 without blocks
    col_shift_ = __ffs(block.cols / 2);
    are_floats_ = block.scale_bytes == sizeof(float);
    per_row_ = ((cols - 1) >> col_shift_) + 1;
  }

  FP8OPT_DEVICE int row_shift() const { return row_shift_; }
  FP8OPT_DEVICE int col_shift() const { return col_shift_; }

  FP8OPT_DEVICE float read(std::int64_t row, std::int64_t col) const {
    if (are_floats_) return __ldca(reinterpret_cast<const float*>(scales_) + index(row, col));
    const std::uint8_t stored = __ldca(scales_ + index(row, col));
    return is_nvfp4(scaling_) ? scalar::decode<DType::e4m3>(scalar::Half{stored})
                              : scalar::e8m0_value(stored);
  }

  FP8OPT_DEVICE void write(std::int64_t row, std::int64_t col, std::uint32_t stored) const {
    if (are_floats_) {
      __stwb(reinterpret_cast<std::uint32_t*>(scales_) + index(row, col), stored);
    } else {
      __stwb(scales_ + index(row, col), static_cast<std::uint8_t>(stored));
    }
  }

 private:
  FP8OPT_DEVICE std::int64_t index(std::int64_t row, std::int64_t col) const {
    return (row >> row_shift_) * per_row_ + (col >> col_shift_);
  }

  std::uint8_t* scales_;
  Scaling scaling_;
  bool are_floats_;
  int row_shift_;
  int col_shift_;
  std::int64_t per_row_;
};

// Multiplies each value by its block's scale. A run nearly always lies in one block.
template <int N, int Piece>
FP8OPT_DEVICE void apply_block_scales(const TensorRef& tensor, RunOf<N, Piece> run, float (&values)[N]) {
  const bool is_flat = tensor.scaling == Scaling::flat_128;
  const std::int64_t cols = is_flat ? kStateBlock : tensor.cols;
  const BlockScales scales(tensor, cols);
  std::int64_t row = is_flat ? (run.begin - tensor.first) / kStateBlock : run.begin / cols;
  std::int64_t col = is_flat ? run.begin % kStateBlock : run.begin - row * cols;
#pragma unroll 1
  for (int done = 0; done < run.count;) {
    const std::int64_t block_end = ((col >> scales.col_shift()) + 1) << scales.col_shift();
    const auto length = static_cast<int>((block_end < cols ? block_end : cols) - col);
    const float scale = scales.read(row, col);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (run.offset(i) >= done && run.offset(i) < done + length) values[i] = scalar::mul(values[i], scale);
    }
    done += length;
    col += length;
    if (col == cols) {
      col = 0;
      ++row;
    }
  }
}

}  // namespace fp8opt::detail::gpu
