#include "tools/cli/quantize/conversion_report.h"

#include <algorithm>

#include "base/text.h"

namespace fp8opt::cli {
namespace {

constexpr std::size_t kWorstShown = 5;

using WrittenTensors = std::vector<WrittenTensor>;

std::string format_text(const Conversion& conversion) {
  const ModelTensor& tensor = *conversion.tensor;
  if (!conversion.layout && !tensor.dtype) return tensor.raw ? tensor.raw->entry.dtype : "";
  const TensorFormat format =
      conversion.layout ? conversion.layout->format : TensorFormat{tensor.dtype.value_or(DType::f32)};
  const std::string dtype(detail::name_of(format.dtype));
  return conversion.quantizes() ? fmt::format("{} {}", dtype, detail::name_of(format.scaling)) : dtype;
}

Cell error_cell(double error) { return {error, fmt::format("{:.3g}", error)}; }

Table table_of(const WrittenTensors& tensors) {
  Table table{.columns = {"name", "shape", "format", "bytes", "relative_error", "max_error", "note"},
              .json_only = {"note"}};
  for (const auto& [conversion, bytes, relative_error, largest_error] : tensors) {
    table.rows.push_back({conversion->tensor->name, shape_cell(conversion->tensor->shape),
                          format_text(*conversion), bytes_cell(bytes), error_cell(relative_error),
                          error_cell(largest_error), conversion->note});
  }
  return table;
}

Table reasons_of(const WrittenTensors& tensors) {
  struct Group {
    std::string reason;
    std::string example;
    std::int64_t tensors = 0;
    std::int64_t bytes = 0;
  };
  std::vector<Group> groups;
  for (const WrittenTensor& written : tensors) {
    const Conversion& conversion = *written.conversion;
    if (conversion.note.empty()) continue;
    auto group = std::ranges::find(groups, conversion.note, &Group::reason);
    if (group == groups.end()) group = groups.insert(group, {conversion.note, conversion.tensor->name});
    ++group->tensors;
    group->bytes += written.bytes;
  }
  std::ranges::stable_sort(groups, std::greater<>(), &Group::bytes);
  Table table{{"tensors", "bytes", "reason", "example"}};
  for (const Group& group : groups)
    table.rows.push_back({group.tensors, bytes_cell(group.bytes), group.reason, group.example});
  return table;
}

void add_titled(const std::string& title, std::string key, Table table, Report& report) {
  report.line();
  if (!table.empty()) report.line(title);
  report.table(std::move(key), std::move(table));
}

}  // namespace

void report_conversions(const std::vector<WrittenFile>& files, Report& report) {
  WrittenTensors tensors;
  std::int64_t output_bytes = 0;
  for (const WrittenFile& file : files) {
    tensors.insert(tensors.end(), file.tensors.begin(), file.tensors.end());
    output_bytes += file.bytes;
  }
  std::ranges::sort(tensors, {}, &WrittenTensor::conversion);  // back in the model's order
  std::int64_t input_bytes = 0;
  for (const WrittenTensor& tensor : tensors) input_bytes += tensor.conversion->tensor->bytes;

  WrittenTensors worst = tensors;
  std::erase_if(worst, [](const WrittenTensor& tensor) { return tensor.relative_error == 0; });
  std::ranges::stable_sort(worst, std::greater<>(), &WrittenTensor::relative_error);
  worst.resize(std::min(worst.size(), kWorstShown));

  report.field("input_bytes", bytes_cell(input_bytes));
  report.field("output_bytes", bytes_cell(output_bytes));
  report.field("worst_relative_error", error_cell(worst.empty() ? 0 : worst[0].relative_error));
  add_titled("The largest errors:", "worst_tensors", table_of(worst), report);
  add_titled("Left alone:", "left_alone", reasons_of(tensors), report);
  report.json_only("tensors", table_of(tensors));
}

}  // namespace fp8opt::cli
