// The one description of a tensor that every kernel takes, on the CPU and on a GPU.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "fp8opt/detail/tensor/storage.h"
#include "fp8opt/tensor.h"

namespace fp8opt::detail {

struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  FP8OPT_HOST_DEVICE std::int64_t size() const { return end - begin; }
  FP8OPT_HOST_DEVICE bool empty() const { return end <= begin; }
};

inline Range overlap(Range a, Range b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }

// A TensorView with its shape. Elements go by their row-major index in the rows x cols matrix.
struct TensorRef {
  void* data = nullptr;
  float* scale_inv = nullptr;
  void* block_scales = nullptr;
  void* remainder = nullptr;  // of a split storage

  // The element at `data`, `remainder` and the first flat_128 scale, for memory that holds only a shard.
  // It is a multiple of kStateBlock. Other block scales always cover the whole matrix.
  std::int64_t first = 0;
  std::int64_t rows = 0;
  std::int64_t cols = 0;

  DType dtype = DType::f32;
  Scaling scaling = Scaling::tensor_pow2;
  Storage kept = Storage::none;  // of state, where it says more than the two above

  FP8OPT_HOST_DEVICE Storage storage() const {
    if (kept != Storage::none) return kept;
    return scaling == Scaling::flat_128 ? scaled_storage(dtype) : plain_storage(dtype);
  }
  void keep_as(Storage storage) {
    kept = storage;
    dtype = traits_of(storage).code;
    if (traits_of(storage).block != 0) scaling = Scaling::flat_128;
  }

  FP8OPT_HOST_DEVICE bool empty() const { return data == nullptr; }
  FP8OPT_HOST_DEVICE std::int64_t size() const { return rows * cols; }
  FP8OPT_HOST_DEVICE Range all() const { return {0, size()}; }

  FP8OPT_HOST_DEVICE std::uint8_t* codes_at(std::int64_t element) const {
    return static_cast<std::uint8_t*>(data) + (element - first) * format_of(dtype).bits / 8;
  }
  FP8OPT_HOST_DEVICE std::uint8_t* flat_scale_at(std::int64_t element) const {
    FP8OPT_CHECK(scaling == Scaling::flat_128 && element % kStateBlock == 0 && first % kStateBlock == 0);
    return static_cast<std::uint8_t*>(block_scales) + (element - first) / kStateBlock;
  }
  FP8OPT_HOST_DEVICE std::uint8_t* remainder_at(std::int64_t element) const {
    const int bytes =
        visit<kSplitStorages>(set_of(kept), [](auto form) { return decltype(form)::kRemainderBytes; });
    return static_cast<std::uint8_t*>(remainder) + (element - first) * bytes;
  }
  // Whether the blocks are the same when all rows are laid end to end.
  FP8OPT_HOST_DEVICE bool reads_as_one_row() const {
    const BlockShape block = block_of(scaling);
    return !has_matrix_blocks(scaling) || (block.rows == 1 && cols % block.cols == 0);
  }
  FP8OPT_HOST_DEVICE std::uint8_t* block_scale_at(std::int64_t row, std::int64_t col) const {
    FP8OPT_CHECK(has_matrix_blocks(scaling));
    const BlockShape block = block_of(scaling);
    const std::int64_t index = row / block.rows * ceil_div(cols, block.cols) + col / block.cols;
    return static_cast<std::uint8_t*>(block_scales) + index * block.scale_bytes;
  }
};

// What a cast does to the values before it measures and rounds them.
struct Arrangement {
  bool transpose = false;  // the destination has the source's columns for rows
  bool hadamard = false;   // then each whole run of kHadamardRun along the destination's rows is transformed

  // A transposed source is a stack of matrices with this many rows, the destination's columns, and each is
  // transposed by itself. 0 for a single matrix.
  std::int64_t matrix_rows = 0;

  FP8OPT_HOST_DEVICE bool any() const { return transpose || hadamard; }
  FP8OPT_HOST_DEVICE std::int64_t rows_of_each(const TensorRef& source) const {
    return matrix_rows != 0 ? matrix_rows : source.rows;
  }
};

FP8OPT_HOST_DEVICE inline Arrangement transposing_into(const TensorRef& destination) {
  return {.transpose = true, .matrix_rows = destination.cols};
}

// A panel is a square of this side, in which a cast transposes or follows a matrix's blocks. It holds whole
// blocks and runs, whatever the scaling.
inline constexpr int kPanelRows = 128;

inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;

// Throws ArgumentError, starting with `what`, for a negative dimension or more than kMaxElements.
std::int64_t element_count(const std::vector<std::int64_t>& shape, std::string_view what);

// Throws ArgumentError, starting with `what`, if the view's format, scaling, scales and alignment do not fit
// together. An empty view gives an empty reference.
TensorRef make_ref(const TensorView& view, const std::vector<std::int64_t>& shape, std::string_view what);

// Throws ArgumentError, starting with `what`, if no tensor of this shape has this format and scaling.
void check_format(DType dtype, Scaling scaling, const std::vector<std::int64_t>& shape,
                  std::string_view what);

// Swaps the last two dimensions. Throws ArgumentError, starting with `what`, if there are fewer, or if a
// stack of matrices would have blocks that reach from one matrix into the next.
std::vector<std::int64_t> transposed_shape(std::vector<std::int64_t> shape, Scaling scaling,
                                           std::string_view what);

// A weight's transposed copy. Throws ArgumentError, starting with `what`, unless it has the weight's format.
TensorRef make_transposed_ref(const TensorView& view, const TensorView& weight,
                              const std::vector<std::int64_t>& shape, std::string_view what);

// Plain floats that hold `range` of a tensor shaped as `like`.
inline TensorRef float_ref(const float* values, const TensorRef& like, Range range) {
  return {.data = const_cast<float*>(values), .first = range.begin, .rows = like.rows, .cols = like.cols};
}

// Whether the codes of two whole tensors share memory. One that is empty or has no elements shares none.
bool codes_overlap(const TensorRef& a, const TensorRef& b);

// The bytes of the whole tensor's block scales that belong to a range, which is cut on granules.
Range scale_span(const TensorRef& layout, Range range);

// A tensor's granule is the number of elements at whose multiples work may be cut, without splitting a block
// of the state or a row of a matrix's blocks.
std::int64_t granule_of(const TensorRef& tensor);

// The same for the source of a cast with an Arrangement.
std::int64_t panel_granule(const TensorRef& source, Arrangement arrangement);

}  // namespace fp8opt::detail
