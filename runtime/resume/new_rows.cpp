#include "runtime/resume/new_rows.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "checkpoint/io/host_chunk.h"
#include "checkpoint/reshard/overlap.h"
#include "fp8opt/detail/tensor/scales.h"
#include "runtime/resume/saved_part.h"

namespace fp8opt::detail {
namespace {

std::vector<float> download_range(Device& device, const Entry& entry, const TensorRef& source, Range wanted) {
  std::vector<float> values;
  values.reserve(wanted.size());
  const std::int64_t granule = granule_of(source);
  const Range blocks{wanted.begin / granule * granule,
                     std::min(round_up(wanted.end, granule), source.size())};
  HostChunk chunk;
  for (const Range range : chunks_of(blocks, granule)) {
    chunk.download_codes(device, source, range);
    if (!chunk.remainders.empty()) chunk.download_remainders(device, source, range);
    if (const float scale_inv = chunk.scale_inv.value_or(1); !(scale_inv > 0 && is_finite(scale_inv))) {
      fail("{}: the new rows have a scale_inv of {}; set it, or give their values as `initial`", entry.label,
           scale_inv);
    }
    const Range part = overlap(range, wanted);
    const float* first = chunk.decode().data() + (part.begin - range.begin);
    values.insert(values.end(), first, first + part.size());
  }
  return values;
}

}  // namespace

bool has_gained_rows(const std::vector<std::int64_t>& saved, const std::vector<std::int64_t>& now) {
  return !saved.empty() && saved.size() == now.size() && saved[0] < now[0] &&
         std::equal(saved.begin() + 1, saved.end(), now.begin() + 1);
}

Range saved_elements(const Entry& entry, const TensorRecord& record, Range elements) {
  return {elements.begin, Region{entry.placement, elements}.first_from(record.size())};
}

NewRows read_new_rows(const StateStore& store, const Entry& entry, const TensorRecord& record, Start start) {
  const Range kept = cut_of(store, entry).range;
  const Range added{saved_elements(entry, record, kept).end, kept.end};
  if (added.empty()) return {};
  const TensorRef& first_values = entry.initial.empty() ? entry.weight : entry.initial;
  const TensorRef& source = start == Start::empty ? first_values : store.array(entry, 0);
  NewRows rows{download_range(store.device(), entry, source, added)};
  for (const float value : rows.values) {
    if (!is_finite(value)) fail("{}: the new rows hold {}", entry.label, value);
    rows.amax = std::max(rows.amax, std::abs(value));
  }
  if (entry.weight.dtype == DType::f16 && scalar::to_half(rows.amax) == 0x7C00)
    fail("{}: the value {} in the new rows is too large for an f16 weight", entry.label, rows.amax);
  return rows;
}

}  // namespace fp8opt::detail
