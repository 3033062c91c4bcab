#include "tools/cli/checkpoints/array_stats.h"

#include <algorithm>
#include <limits>

#include "base/text.h"
#include "checkpoint/io/parallel.h"

namespace fp8opt::cli {
namespace {

void add_values(const std::vector<float>& values, ArrayStats& stats) {
  double squares = 0;
  float largest = 0;
  std::int64_t zeros = 0;
  std::int64_t nonfinite = 0;
  for (const float value : values) {
    const float magnitude = std::abs(value);
    if (magnitude <= std::numeric_limits<float>::max()) {
      squares += static_cast<double>(magnitude) * magnitude;
      largest = std::max(largest, magnitude);
      zeros += magnitude == 0 ? 1 : 0;
    } else {
      ++nonfinite;
    }
  }
  stats.count += std::ssize(values);
  stats.sum_of_squares += squares;
  stats.amax = std::max<double>(stats.amax, largest);
  stats.zeros += zeros;
  stats.nonfinite += nonfinite;
}

}  // namespace

std::vector<ArrayStats> collect_stats(const CheckpointReader& reader,
                                      const std::vector<const TensorRecord*>& tensors) {
  std::vector<ArrayStats> all;
  for (const TensorRecord* tensor : tensors) {
    const std::vector<std::string> roles = reader.manifest().roles(*tensor);
    for (std::size_t role = 0; role < roles.size(); ++role) all.push_back({tensor, role, roles[role]});
  }
  const Advance advance = show_progress("values", total_elements(reader.manifest(), tensors));
  detail::run_tasks(all.size(), 0, [&](std::size_t index) {
    ArrayStats& stats = all[index];
    reader.scan(*stats.tensor, stats.role, [&](const detail::Piece& /*piece*/, detail::HostChunk& chunk) {
      add_values(chunk.decode(), stats);
      stats.saturated += chunk.count_saturated();
      advance(chunk.range().size());
    });
  });
  return all;
}

std::string format_text(DType dtype, Scaling scaling) {
  if (!detail::has_blocks(scaling)) return std::string(detail::name_of(dtype));
  return fmt::format("{}/{}", detail::name_of(dtype), detail::name_of(scaling));
}

std::string format_text(const TensorRecord& tensor, std::size_t role) {
  if (tensor.pieces.empty()) return "-";
  const detail::ArrayFormat& array = tensor.pieces.front().cut->arrays.at(role);
  if (array.is_split()) {
    // Two bytes make an fp32 master, which is what programs have always read here.
    return detail::traits_of(array.kept).remainder_bytes == 2
               ? "f32"
               : fmt::format("{}+8", detail::name_of(array.dtype));
  }
  if (array.is_packed()) return fmt::format("{}/{}", name_of(array.kept), detail::name_of(array.scaling));
  return format_text(array.dtype, array.scaling);
}

}  // namespace fp8opt::cli
