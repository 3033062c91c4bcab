#include "tools/cli/quantize/layout.h"

#include <algorithm>

namespace fp8opt::cli {
namespace {

constexpr std::int64_t kBandElements = std::int64_t{1} << 20;

Shape in_blocks(Shape shape, int block_rows, int block_cols) {
  shape.back() = detail::ceil_div(shape.back(), block_cols);
  shape[shape.size() - 2] = detail::ceil_div(shape[shape.size() - 2], block_rows);
  return shape;
}

}  // namespace

detail::BlockShape WeightLayout::stored_block() const {
  detail::BlockShape block = detail::block_of(format.scaling);
  if (detail::is_nvfp4(format.scaling)) block.rows = 1;
  if (format.scaling == Scaling::block_128x128) block.rows = block.cols = block_side;
  return block;
}

WeightEntries entries_for(const std::string& name, const Shape& shape, const WeightLayout& layout) {
  const TensorFormat format = layout.format;
  WeightEntries entries{{name, detail::safetensors_dtype(format.dtype), shape}};
  const auto grid = [&] { return in_blocks(shape, layout.stored_block().rows, layout.stored_block().cols); };
  const std::string scale_name = name + (layout.for_transformers ? "_scale_inv" : "_scale");
  if (detail::is_nvfp4(format.scaling)) {
    entries.codes = {name, "U8", in_blocks(shape, 1, 2)};
    entries.block_scales = {name + "_scale", "F8_E4M3", grid()};
    entries.tensor_scale = {name + "_scale_2", "F32", {}};
    if (layout.for_transformers) {
      entries.codes.name += "_packed";
      entries.tensor_scale = {name + "_global_scale", "F32", {1}};
      entries.tensor_scale_divides = true;
    }
  } else if (format.scaling == Scaling::mxfp8) {
    entries.block_scales = {scale_name, "F8_E8M0", grid()};
  } else if (detail::has_blocks(format.scaling)) {
    entries.block_scales = {name + "_scale_inv", "F32", grid()};
  } else if (detail::format_of(format.dtype).bits < 16) {
    entries.tensor_scale = {scale_name, "F32", {}};
  }
  return entries;
}

std::vector<Band> bands_of(const Shape& shape, Scaling scaling) {
  const std::int64_t size = detail::element_count(shape, "a tensor");
  if (size == 0) return {};
  // Without blocks, rows mean nothing, and the tensor goes as one column.
  const bool is_stack = shape.size() >= 2 && detail::has_blocks(scaling);
  const std::int64_t cols = is_stack ? shape.back() : 1;
  const std::int64_t matrix_rows = is_stack ? shape[shape.size() - 2] : size;
  const std::int64_t band_rows = detail::round_up(detail::ceil_div(kBandElements, cols), detail::kPanelRows);
  std::vector<Band> bands;
  for (std::int64_t row = 0; row < size / cols; row += bands.back().rows) {
    const std::int64_t rows = std::min(band_rows, matrix_rows - row % matrix_rows);
    bands.push_back({{row * cols, (row + rows) * cols}, rows, cols});
  }
  return bands;
}

BandCodes::BandCodes(const Band& band, TensorFormat format)
    : codes(detail::code_bytes(format.dtype, band.elements.size())),
      block_scales(detail::block_scale_bytes(format.scaling, band.rows, band.cols)),
      tensor{.data = codes.data(),
             .block_scales = block_scales.data(),
             .rows = band.rows,
             .cols = band.cols,
             .dtype = format.dtype,
             .scaling = format.scaling} {}

}  // namespace fp8opt::cli
