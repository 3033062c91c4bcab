#include "runtime/resume/new_rows.h"

#include <algorithm>

#include "checkpoint/io/host_chunk.h"
#include "checkpoint/reshard/overlap.h"
#include "fp8opt/detail/tensor/scales.h"
#include "runtime/resume/saved_part.h"
#include "runtime/step/masters.h"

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
    require_usable_scale(entry, chunk.scale_inv.value_or(1), "the new rows'");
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
  std::uint32_t amax_bits = 0;  // as bits, among which a NaN is the largest
  for (const float value : rows.values) amax_bits = std::max(amax_bits, scalar::magnitude_bits(value));
  rows.amax = scalar::to_float(amax_bits);
  require_usable_amax(entry, rows.amax, "a new row");
  return rows;
}

}  // namespace fp8opt::detail
