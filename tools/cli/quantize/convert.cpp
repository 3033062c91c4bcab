#include "tools/cli/quantize/convert.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "checkpoint/io/atomic_file.h"
#include "fp8opt/detail/tensor/scales.h"
#include "tools/cli/progress.h"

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
  std::optional<std::size_t> scale_inv{};
  std::size_t end = 0;
};

Slots add_entries(const Conversion& conversion, std::vector<detail::SafetensorsEntry>& all) {
  const ModelTensor& tensor = *conversion.tensor;
  const auto add = [&](const detail::SafetensorsEntry& entry) {
    all.push_back(entry);
    return all.size() - 1;
  };
  Slots slots;
  if (conversion.format) {
    const WeightEntries entries = entries_for(tensor.name, tensor.shape, *conversion.format);
    slots.codes = add(entries.codes);
    if (entries.block_scales) slots.block_scales = add(*entries.block_scales);
    if (entries.scale_inv) slots.scale_inv = add(*entries.scale_inv);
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

  void copy(const RawEntry& raw, const Slots& slots) {
    std::vector<std::uint8_t> bytes(std::min(raw.entry.bytes, kCopyBytes));
    for (std::int64_t offset = 0; offset < raw.entry.bytes; offset += kCopyBytes) {
      const std::size_t count = std::min(kCopyBytes, raw.entry.bytes - offset);
      raw.read(offset, bytes.data(), count);
      writer_.append(slots.codes, bytes.data(), count);
      advance_(static_cast<std::int64_t>(count));
    }
  }

  Distortion cast(const ModelTensor& tensor, TensorFormat format, const Slots& slots) {
    const std::vector<Band> bands = bands_of(tensor.shape, format.scaling);
    const float scale = slots.scale_inv ? fit_scale(tensor, format, bands) : 1;
    float scale_inv = 1 / scale;
    if (slots.scale_inv) writer_.append(*slots.scale_inv, &scale_inv, sizeof scale_inv);

    Distortion distortion;
    for (const Band& band : bands) {
      const detail::TensorRef source = read(tensor, band);
      if (slots.block_scales) finite_amax(tensor, source);
      BandCodes stored(band, format);
      stored.tensor.scale_inv = &scale_inv;
      cpu_.cast(source, stored.tensor, source.all(), {.scale = &scale});
      writer_.append(slots.codes, stored.codes.data(), stored.codes.size());
      if (slots.block_scales) append_block_scales(stored, *slots.block_scales);
      advance_(std::ssize(stored.codes));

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

  void append_block_scales(const BandCodes& stored, std::size_t entry) {
    const detail::TensorRef& tensor = stored.tensor;
    if (tensor.scaling != Scaling::nvfp4_16x16) {
      writer_.append(entry, stored.block_scales.data(), stored.block_scales.size());
      return;
    }
    const std::int64_t width = detail::block_scale_bytes(tensor.scaling, 1, tensor.cols);
    std::vector<std::uint8_t> repeated(tensor.rows * width);
    for (std::int64_t row = 0; row < tensor.rows; ++row) {
      std::copy_n(tensor.block_scale_at(row, 0), width, &repeated[row * width]);
    }
    writer_.append(entry, repeated.data(), repeated.size());
  }

  detail::SafetensorsWriter& writer_;
  detail::Device& cpu_;
  const Advance& advance_;
  std::vector<float> values_;
  std::vector<float> decoded_;
};

std::string format_text(const Conversion& conversion) {
  const ModelTensor& tensor = *conversion.tensor;
  if (!conversion.format && !tensor.dtype) return tensor.raw ? tensor.raw->entry.dtype : "";
  const TensorFormat format = conversion.format.value_or(TensorFormat{tensor.dtype.value_or(DType::f32)});
  const std::string dtype(detail::name_of(format.dtype));
  const bool is_scaled = conversion.format && detail::format_of(format.dtype).bits < 16;
  return is_scaled ? fmt::format("{} {}", dtype, detail::name_of(format.scaling)) : dtype;
}

Cell error_cell(double error) { return {error, fmt::format("{:.3g}", error)}; }

}  // namespace

std::vector<Option> ConvertArguments::options() {
  return {{"IN", &input, "A safetensors file, a folder of a model's shards, a checkpoint or a run", true},
          {"OUT", &output, "The safetensors file to write", true},
          {"--force", &force, "Replace OUT if it exists"}};
}

void convert(const ConvertArguments& arguments, const Model& model,
             const std::vector<Conversion>& conversions, detail::Device& cpu, Report& report) {
  std::vector<detail::SafetensorsEntry> entries;
  std::vector<Slots> slots;
  slots.reserve(conversions.size());
  for (const Conversion& conversion : conversions) slots.push_back(add_entries(conversion, entries));
  detail::AtomicFile output(detail::make_posix_file_system(), arguments.output, arguments.force);
  detail::SafetensorsWriter writer(output.file(), entries, model.metadata);
  const Advance advance = show_progress("converting", writer.file_bytes());
  TensorWriter tensors(writer, cpu, advance);

  Table table{{"name", "shape", "format", "bytes", "relative_error", "max_error", "note"}};
  std::int64_t input_bytes = 0;
  double worst_error = 0;
  for (std::size_t index = 0; index < conversions.size(); ++index) {
    const auto& [tensor, format, note] = conversions[index];
    Distortion distortion;
    if (format) {
      distortion = tensors.cast(*tensor, *format, slots[index]);
    } else if (tensor->raw) {
      tensors.copy(*tensor->raw, slots[index]);
    }
    std::int64_t bytes = 0;
    for (std::size_t entry = slots[index].codes; entry < slots[index].end; ++entry)
      bytes += writer.entries()[entry].bytes;
    table.rows.push_back({tensor->name, shape_cell(tensor->shape), format_text(conversions[index]),
                          bytes_cell(bytes), error_cell(distortion.relative()),
                          error_cell(distortion.largest_error), note});
    input_bytes += tensor->bytes;
    worst_error = std::max(worst_error, distortion.relative());
  }
  writer.finish();
  output.commit();

  report.table("tensors", std::move(table));
  report.line();
  report.field("output", arguments.output);
  report.field("input_bytes", bytes_cell(input_bytes));
  report.field("output_bytes", bytes_cell(writer.file_bytes()));
  report.field("worst_relative_error", error_cell(worst_error));
}

}  // namespace fp8opt::cli
