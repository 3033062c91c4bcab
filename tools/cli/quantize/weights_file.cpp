#include "tools/cli/quantize/weights_file.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "fp8opt/detail/tensor/scales.h"

namespace fp8opt::cli {
namespace {

constexpr std::int64_t kCopyBytes = std::int64_t{4} << 20;

struct Distortion {
  double squared_error = 0;
  double squared_values = 0;
  double largest_error = 0;

  void add(const std::vector<float>& values, const std::vector<float>& decoded) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (!std::isfinite(values[i])) continue;  // a mask, say, which stays as it is
      const double error = double{decoded[i]} - values[i];
      squared_error += error * error;
      squared_values += double{values[i]} * values[i];
      largest_error = std::max(largest_error, std::abs(error));
    }
  }
  double relative() const { return squared_values == 0 ? 0 : std::sqrt(squared_error / squared_values); }
};

// A tensor's entries among those of the output.
struct Slots {
  std::size_t codes = 0;
  std::optional<std::size_t> block_scales{};
  std::optional<std::size_t> tensor_scale{};
  bool tensor_scale_divides = false;
  std::size_t end = 0;
};

Slots add_entries(const Conversion& conversion, std::vector<detail::SafetensorsEntry>& all) {
  const ModelTensor& tensor = *conversion.tensor;
  const auto add = [&](const detail::SafetensorsEntry& entry) {
    all.push_back(entry);
    return all.size() - 1;
  };
  Slots slots;
  if (conversion.layout) {
    const WeightEntries entries = entries_for(tensor.name, tensor.shape, *conversion.layout);
    slots.codes = add(entries.codes);
    if (entries.block_scales) slots.block_scales = add(*entries.block_scales);
    if (entries.tensor_scale) slots.tensor_scale = add(*entries.tensor_scale);
    slots.tensor_scale_divides = entries.tensor_scale_divides;
  } else if (tensor.raw) {
    slots.codes = add(tensor.raw->entry);
  }
  slots.end = all.size();
  return slots;
}

class TensorWriter {
 public:
  TensorWriter(detail::SafetensorsWriter& writer, detail::Device& cpu, const Advance& advance)
      : writer_(writer), cpu_(cpu), advance_(advance) {}

  void copy(const FileEntry& raw, const Slots& slots) {
    std::vector<std::uint8_t> bytes(std::min(raw.entry.bytes, kCopyBytes));
    for (std::int64_t offset = 0; offset < raw.entry.bytes; offset += kCopyBytes) {
      const std::size_t count = std::min(kCopyBytes, raw.entry.bytes - offset);
      raw.read(offset, bytes.data(), count);
      writer_.append(slots.codes, bytes.data(), count);
    }
    advance_(detail::element_count(raw.entry.shape, "a tensor"));
  }

  Distortion cast(const ModelTensor& tensor, const WeightLayout& layout, const Slots& slots) {
    const TensorFormat format = layout.format;
    const std::vector<Band> bands = bands_of(tensor.shape, format.scaling);
    const float scale = slots.tensor_scale ? fit_scale(tensor, format, bands) : 1;
    float scale_inv = 1 / scale;
    if (slots.tensor_scale)
      writer_.append(*slots.tensor_scale, slots.tensor_scale_divides ? &scale : &scale_inv, sizeof(float));

    Distortion distortion;
    for (const Band& band : bands) {
      const detail::TensorRef source = read(tensor, band);
      if (slots.block_scales) finite_amax(tensor, source);
      BandCodes stored(band, format);
      stored.tensor.scale_inv = &scale_inv;
      cpu_.cast(source, stored.tensor, source.all(), {.scale = &scale});
      writer_.append(slots.codes, stored.codes.data(), stored.codes.size());
      if (slots.block_scales) append_block_scales(stored.tensor, layout.stored_block(), *slots.block_scales);
      advance_(band.elements.size());

      decoded_.resize(values_.size());
      cpu_.cast(stored.tensor, detail::float_ref(decoded_.data(), source, source.all()), source.all(), {});
      distortion.add(values_, decoded_);
    }
    return distortion;
  }

 private:
  detail::TensorRef read(const ModelTensor& tensor, const Band& band) {
    values_.resize(band.elements.size());
    tensor.read_floats(band.elements, values_.data());
    return {.data = values_.data(), .rows = band.rows, .cols = band.cols};
  }

  float finite_amax(const ModelTensor& tensor, const detail::TensorRef& values) {
    std::uint32_t bits = 0;
    cpu_.amax(values, values.all(), &bits);
    const float amax = detail::scalar::to_float(bits);
    if (detail::is_finite(amax)) return amax;
    detail::fail<CheckpointError>("{} holds {} and cannot be quantized; --exclude leaves a module as it is",
                                  detail::quote(tensor.name), std::isnan(amax) ? "a NaN" : "an infinity");
  }

  float fit_scale(const ModelTensor& tensor, TensorFormat format, const std::vector<Band>& bands) {
    float amax = 0;
    for (const Band& band : bands) amax = std::max(amax, finite_amax(tensor, read(tensor, band)));
    return detail::current_scale(format.scaling, amax, detail::default_amax_target(format.dtype));
  }

  void append_block_scales(const detail::TensorRef& tensor, detail::BlockShape block, std::size_t entry) {
    std::vector<std::uint8_t> scales;
    for (std::int64_t row = 0; row < tensor.rows; row += block.rows) {
      for (std::int64_t col = 0; col < tensor.cols; col += block.cols)
        std::copy_n(tensor.block_scale_at(row, col), block.scale_bytes, std::back_inserter(scales));
    }
    writer_.append(entry, scales.data(), scales.size());
  }

  detail::SafetensorsWriter& writer_;
  detail::Device& cpu_;
  const Advance& advance_;
  std::vector<float> values_;
  std::vector<float> decoded_;
};

}  // namespace

WrittenFile write_weights(detail::OutputFile& file, const std::vector<const Conversion*>& conversions,
                          const detail::SafetensorsMetadata& metadata, detail::Device& cpu,
                          const Advance& advance) {
  std::vector<detail::SafetensorsEntry> entries;
  std::vector<Slots> slots;
  slots.reserve(conversions.size());
  for (const Conversion* conversion : conversions) slots.push_back(add_entries(*conversion, entries));
  detail::SafetensorsWriter writer(file, entries, metadata);
  TensorWriter tensors(writer, cpu, advance);

  WrittenFile written{.entries = writer.entries(), .bytes = writer.file_bytes()};
  for (std::size_t index = 0; index < conversions.size(); ++index) {
    const Conversion& conversion = *conversions[index];
    Distortion distortion;
    if (conversion.layout) {
      distortion = tensors.cast(*conversion.tensor, *conversion.layout, slots[index]);
    } else if (conversion.tensor->raw) {
      tensors.copy(*conversion.tensor->raw, slots[index]);
    }
    std::int64_t bytes = 0;
    for (std::size_t entry = slots[index].codes; entry < slots[index].end; ++entry)
      bytes += written.entries[entry].bytes;
    written.tensors.push_back({&conversion, bytes, distortion.relative(), distortion.largest_error});
  }
  writer.finish();
  return written;
}

}  // namespace fp8opt::cli
