// Facts about number formats and scalings.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "fp8opt/detail/macros.h"
#include "fp8opt/tensor.h"

namespace fp8opt::detail {

// A block is the elements that share a scale; CUDA's is always called a block of threads. These are its size
// in compressed state, and its side in a blockwise recipe. With a scale for each block, one pass stores the
// state, an outlier harms only its neighbours, and shards need no requantizing.
inline constexpr int kStateBlock = 128;
inline constexpr int kBlockwise = 128;

// Elements that the Hadamard transform mixes.
inline constexpr int kHadamardRun = 16;

// The limits of DelayedScaling.
inline constexpr int kMaxDelayedMargin = 64;
inline constexpr int kMaxDelayedHistory = 65536;

FP8OPT_HOST_DEVICE constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

FP8OPT_HOST_DEVICE constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

struct Format {
  int bits;
  int mantissa_bits;
  int min_exponent;  // of a normal number
  float max;
  bool is_signed;
};

FP8OPT_HOST_DEVICE constexpr Format format_of(DType dtype) {
  switch (dtype) {
    case DType::f32: return {32, 23, -126, 0x1.fffffep127F, true};
    case DType::f16: return {16, 10, -14, 65504, true};
    case DType::bf16: return {16, 7, -126, 0x1.fep127F, true};
    case DType::e4m3: return {8, 3, -6, 448, true};
    case DType::e5m2: return {8, 2, -14, 57344, true};
    case DType::e2m1: return {4, 1, 0, 6, true};
    case DType::hif8: return {8, 3, -15, 32768, true};  // tapered: the mantissa is its widest
    case DType::ue5m3: return {8, 3, -14, 61440, false};
    case DType::i16: return {16, 15, 15, 32767, true};  // every value is subnormal
  }
  return {};
}

inline constexpr int kDTypeCount = 9;
static_assert(format_of(static_cast<DType>(kDTypeCount)).bits == 0, "count the new DType");

FP8OPT_HOST_DEVICE constexpr std::int64_t code_bytes(DType dtype, std::int64_t count) {
  return ceil_div(count * format_of(dtype).bits, 8);
}

// The block that shares a scale, and that scale's size; all zero for a per-tensor scaling.
struct BlockShape {
  int rows;
  int cols;
  int scale_bytes;
};

FP8OPT_HOST_DEVICE constexpr BlockShape block_of(Scaling scaling) {
  switch (scaling) {
    case Scaling::block_1x128: return {1, kBlockwise, 4};
    case Scaling::block_128x128: return {kBlockwise, kBlockwise, 4};
    case Scaling::mxfp8: return {1, 32, 1};
    case Scaling::nvfp4_1x16: return {1, 16, 1};
    case Scaling::nvfp4_16x16: return {16, 16, 1};
    case Scaling::flat_128: return {1, kStateBlock, 1};
    default: return {0, 0, 0};
  }
}

FP8OPT_HOST_DEVICE constexpr bool has_blocks(Scaling scaling) { return block_of(scaling).rows != 0; }

// Blocks that follow the rows and columns of the matrix.
FP8OPT_HOST_DEVICE constexpr bool has_matrix_blocks(Scaling scaling) {
  return has_blocks(scaling) && scaling != Scaling::flat_128;
}

FP8OPT_HOST_DEVICE constexpr bool is_nvfp4(Scaling scaling) {
  return scaling == Scaling::nvfp4_1x16 || scaling == Scaling::nvfp4_16x16;
}

// Whether the library fits a scale_inv to a tensor of this kind. Wide formats and most blocks need none.
FP8OPT_HOST_DEVICE constexpr bool takes_tensor_scale(DType dtype, Scaling scaling) {
  return has_blocks(scaling) ? is_nvfp4(scaling) : dtype != DType::f32 && dtype != DType::bf16;
}

FP8OPT_HOST_DEVICE constexpr std::int64_t block_scale_bytes(Scaling scaling, std::int64_t rows,
                                                            std::int64_t cols) {
  const BlockShape block = block_of(scaling);
  if (block.rows == 0) return 0;
  if (scaling == Scaling::flat_128) return ceil_div(rows * cols, kStateBlock);
  return ceil_div(rows, block.rows) * ceil_div(cols, block.cols) * block.scale_bytes;
}

// The enumerator's own spelling, or "invalid".
std::string_view name_of(DType dtype);
std::string_view name_of(Scaling scaling);
std::optional<DType> dtype_named(std::string_view name);
std::optional<Scaling> scaling_named(std::string_view name);

}  // namespace fp8opt::detail
