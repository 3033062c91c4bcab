#include "fp8opt/detail/tensor/tensor_ref.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"

namespace fp8opt::detail {
namespace {

void check_alignment(const void* pointer, std::size_t alignment, std::string_view what,
                     std::string_view part) {
  if (reinterpret_cast<std::uintptr_t>(pointer) % alignment != 0) {
    fail("{}: {} at {} is not aligned to {} bytes", what, part, pointer, alignment);
  }
}

bool scaling_suits(Scaling scaling, DType dtype) {
  const bool is_fp8 = dtype == DType::e4m3 || dtype == DType::e5m2;
  switch (scaling) {
    case Scaling::tensor_pow2:
    case Scaling::tensor:
    case Scaling::delayed: break;
    case Scaling::block_1x128:
    case Scaling::block_128x128:
    case Scaling::mxfp8: return is_fp8;
    case Scaling::nvfp4_1x16:
    case Scaling::nvfp4_16x16: return dtype == DType::e2m1;
    case Scaling::flat_128: return scaled_storage(dtype) != Storage::none;
    default: return false;
  }
  // A value that outgrows a delayed scale has to saturate, which the wide formats do not.
  return is_fp8 || dtype == DType::hif8 ||
         (is_among(plain_storage(dtype), kCommonStorages) && scaling != Scaling::delayed);
}

}  // namespace

std::int64_t element_count(const std::vector<std::int64_t>& shape, std::string_view what) {
  std::int64_t nonzero_product = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0) fail("{}: shape {} has a negative dimension", what, shape_text(shape));
    if (extent > kMaxElements / nonzero_product) {
      fail("{}: shape {} has more than 2^48 elements", what, shape_text(shape));
    }
    nonzero_product *= std::max<std::int64_t>(extent, 1);
  }
  return std::ranges::count(shape, 0) == 0 ? nonzero_product : 0;
}

void check_format(DType dtype, Scaling scaling, const std::vector<std::int64_t>& shape,
                  std::string_view what) {
  if (!scaling_suits(scaling, dtype)) {
    fail("{}: {} cannot have {} scaling", what, name_of(dtype), name_of(scaling));
  }
  if (dtype == DType::e2m1 && (shape.empty() || shape.back() % 2 != 0)) {
    fail("{}: e2m1 packs two values of a row into each byte, so the last dimension of {} must be even", what,
         shape_text(shape));
  }
}

std::vector<std::int64_t> transposed_shape(std::vector<std::int64_t> shape, Scaling scaling,
                                           std::string_view what) {
  if (shape.size() < 2)
    fail("{}: shape {} has no transpose, as it has fewer than two dimensions", what, shape_text(shape));
  std::int64_t& rows = shape[shape.size() - 2];
  std::int64_t& cols = shape.back();
  const int side = std::max(block_of(scaling).rows, 1);
  const std::int64_t size = element_count(shape, what);
  if (size > rows * cols && (rows % side != 0 || cols % side != 0)) {
    fail("{}: transposing the stack {} with {} scaling needs matrices whose sides are multiples of {}", what,
         shape_text(shape), name_of(scaling), side);
  }
  std::swap(rows, cols);
  return shape;
}

TensorRef make_transposed_ref(const TensorView& view, const TensorView& weight,
                              const std::vector<std::int64_t>& shape, std::string_view what) {
  if (view.dtype != weight.dtype || view.scaling != weight.scaling) {
    fail("{} is {} with {} scaling, but the weight is {} with {} scaling", what, name_of(view.dtype),
         name_of(view.scaling), name_of(weight.dtype), name_of(weight.scaling));
  }
  if ((view.scale_inv == nullptr) != (weight.scale_inv == nullptr)) {
    fail("{} must have a scale_inv if, and only if, the weight has one", what);
  }
  return make_ref(view, transposed_shape(shape, view.scaling, what), what);
}

TensorRef make_ref(const TensorView& view, const std::vector<std::int64_t>& shape, std::string_view what) {
  const std::int64_t size = element_count(shape, what);
  const std::int64_t cols = shape.empty() ? 1 : shape.back();
  TensorRef tensor{.rows = cols == 0 ? 0 : size / cols, .cols = cols};
  if (format_of(view.dtype).bits == 0) fail("{}: {} is not a DType", what, static_cast<int>(view.dtype));
  if (view.dtype == DType::i16)
    fail("{}: i16 holds only the optimizer's own state; use a floating-point DType", what);
  tensor.dtype = view.dtype;
  if (view.empty()) return tensor;

  check_format(view.dtype, view.scaling, shape, what);
  if (has_blocks(view.scaling) != (view.block_scales != nullptr)) {
    fail("{}: {} scaling {} block_scales", what, name_of(view.scaling),
         has_blocks(view.scaling) ? "needs" : "does not use");
  }
  check_alignment(view.data, code_bytes(view.dtype, 1), what, "the data");
  check_alignment(view.scale_inv, alignof(float), what, "scale_inv");
  check_alignment(view.block_scales, std::max(block_of(view.scaling).scale_bytes, 1), what, "block_scales");
  tensor.data = view.data;
  tensor.scale_inv = view.scale_inv;
  tensor.block_scales = view.block_scales;
  tensor.scaling = view.scaling;
  return tensor;
}

bool codes_overlap(const TensorRef& a, const TensorRef& b) {
  if (a.empty() || b.empty() || a.size() == 0 || b.size() == 0) return false;
  const auto begin = [](const TensorRef& tensor) { return reinterpret_cast<std::uintptr_t>(tensor.data); };
  const auto end = [&](const TensorRef& tensor) {
    return begin(tensor) + code_bytes(tensor.dtype, tensor.size());
  };
  return begin(a) < end(b) && begin(b) < end(a);
}

Range scale_span(const TensorRef& layout, Range range) {
  const auto bytes_before = [&](std::int64_t element) {
    if (layout.reads_as_one_row()) return block_scale_bytes(layout.scaling, 1, element);
    return block_scale_bytes(layout.scaling, element / layout.cols, layout.cols);
  };
  return {bytes_before(range.begin), bytes_before(range.end)};
}

std::int64_t granule_of(const TensorRef& tensor) {
  if (tensor.reads_as_one_row() || tensor.size() == 0) return kStateBlock;
  return std::lcm<std::int64_t>(block_of(tensor.scaling).rows * tensor.cols, kStateBlock);
}

std::int64_t panel_granule(const TensorRef& source, Arrangement arrangement) {
  if (source.size() == 0) return kStateBlock;
  const std::int64_t rows = arrangement.rows_of_each(source);
  const bool panels_line_up = rows == source.rows || rows % kPanelRows == 0;
  return panels_line_up ? kPanelRows * source.cols : std::lcm<std::int64_t>(rows * source.cols, kStateBlock);
}

}  // namespace fp8opt::detail
