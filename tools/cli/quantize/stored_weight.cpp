#include "tools/cli/quantize/stored_weight.h"

#include <algorithm>
#include <cmath>

#include "base/float_mode.h"
#include "base/text.h"

namespace fp8opt::cli {
namespace {

using detail::Range;

void read_unscaled(const FileEntry& raw, DType dtype, Range range, detail::Device& cpu, float* values) {
  const std::int64_t per_byte = dtype == DType::e2m1 ? 2 : 1;
  const Range whole_bytes{range.begin / per_byte * per_byte, detail::round_up(range.end, per_byte)};
  BandCodes stored({whole_bytes, 1, whole_bytes.size()}, {dtype, Scaling::tensor});
  raw.read(detail::code_bytes(dtype, whole_bytes.begin), stored.codes.data(), stored.codes.size());
  const Range wanted{range.begin - whole_bytes.begin, range.end - whole_bytes.begin};
  cpu.cast(stored.tensor, detail::float_ref(values, stored.tensor, wanted), wanted, {});
}

template <class Stored, class Decode>
void read_through(const FileEntry& raw, Range range, const Decode& decode, float* values) {
  std::vector<Stored> stored(range.size());
  raw.read(range.begin * std::int64_t{sizeof(Stored)}, stored.data(), stored.size() * sizeof(Stored));
  std::ranges::transform(stored, values, decode);
}

std::vector<float> read_scales(const FileEntry& raw, Range range, detail::Device& cpu) {
  std::vector<float> scales(range.size());
  if (holds_exponents(raw.entry)) {
    const auto power = [](std::uint8_t byte) { return byte == 255 ? NAN : std::ldexp(1.0F, byte - 127); };
    read_through<std::uint8_t>(raw, range, power, scales.data());
  } else if (const std::optional<DType> dtype = detail::dtype_from_safetensors(raw.entry.dtype)) {
    read_unscaled(raw, *dtype, range, cpu, scales.data());
  } else {
    const auto narrow = [](double scale) { return static_cast<float>(scale); };
    read_through<double>(raw, range, narrow, scales.data());
  }
  for (const float scale : scales) {
    if (!std::isfinite(scale))
      detail::fail<CheckpointError>("{} holds the scale {}, but a scale must be finite",
                                    detail::quote(raw.entry.name), scale);
  }
  return scales;
}

void apply_block_scales(const StoredWeight& weight, const FileEntry& raw, Range range, detail::Device& cpu,
                        float* values) {
  const ScaleBlock block = weight.block;
  const std::int64_t cols = weight.shape.back();
  const std::int64_t rows = weight.shape[weight.shape.size() - 2];
  const auto first_scale_of = [&](std::int64_t row) {
    const std::int64_t grid_row = row / rows * detail::ceil_div(rows, block.rows) + row % rows / block.rows;
    return grid_row * detail::ceil_div(cols, block.cols);
  };
  const Range needed{first_scale_of(range.begin / cols),
                     first_scale_of((range.end - 1) / cols) + detail::ceil_div(cols, block.cols)};
  const std::vector<float> scales = read_scales(raw, needed, cpu);
  for (std::int64_t row = range.begin / cols; row * cols < range.end; ++row) {
    std::int64_t index = first_scale_of(row) - needed.begin;
    for (std::int64_t col = 0; col < cols; col += block.cols) {
      const Range run = overlap(range, {row * cols + col, row * cols + std::min(col + block.cols, cols)});
      const float scale = scales[index++];
      for (std::int64_t i = run.begin; i < run.end; ++i) values[i - range.begin] *= scale;
    }
  }
}

}  // namespace

void StoredWeight::read_values(Range range, detail::Device& cpu, float* values) const {
  if (range.empty()) return;
  const detail::IeeeMode ieee;
  read_unscaled(codes, dtype, range, cpu, values);
  if (block_scales) apply_block_scales(*this, *block_scales, range, cpu, values);
  if (!tensor_scale) return;
  const float stored = read_scales(*tensor_scale, {0, 1}, cpu)[0];
  const float scale = tensor_scale_divides ? 1 / stored : stored;
  if (!std::isfinite(scale))
    detail::fail<CheckpointError>("{} holds the divisor {}, but dividing by it must give a finite scale",
                                  detail::quote(tensor_scale->entry.name), stored);
  for (std::int64_t i = 0; i < range.size(); ++i) values[i] *= scale;
}

bool holds_scales(const detail::SafetensorsEntry& scales) {
  return holds_exponents(scales) || scales.dtype == "F64" || detail::dtype_from_safetensors(scales.dtype);
}

}  // namespace fp8opt::cli
