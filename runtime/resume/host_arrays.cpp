#include "runtime/resume/host_arrays.h"

#include <cstring>

#include "base/text.h"
#include "checkpoint/io/host_chunk.h"
#include "fp8opt/detail/tensor/scalar_lanes.h"

namespace fp8opt::detail {
namespace {

void require_elements(const LooseArray& array, std::int64_t count) {
  const StorageTraits traits = traits_of(array.storage);
  if (std::ssize(array.codes) != code_bytes(traits.code, count) ||
      std::ssize(array.remainders) != traits.remainder_bytes * count ||
      std::ssize(array.scales) != (traits.block != 0 ? count : 0) ||
      std::ssize(array.root_scales) != (traits.packed ? count : 0)) {
    fail("the parts of an array in {} storage do not all have {} elements", name_of(array.storage), count);
  }
}

void unpack_chunk(const LooseArray& array, Range range, float* values) {
  const auto part = [&](std::span<const std::uint8_t> scales) {
    return std::vector(scales.begin() + range.begin, scales.begin() + range.end);
  };
  PackedMoments packed{std::vector<std::uint16_t>(range.size()), part(array.scales), part(array.root_scales),
                       array.root_offset, 1};
  std::memcpy(packed.words.data(), &array.codes[2 * range.begin], 2 * range.size());
  (array.storage == Storage::direction_5 ? unpack_m : unpack_v)(packed, values);
}

void decode_chunk(const LooseArray& array, Range range, HostChunk& chunk, float* values) {
  TensorRef layout{.rows = 1, .cols = range.end};
  layout.keep_as(array.storage);
  chunk.reset(layout, range);
  const auto fill = [&](std::vector<std::uint8_t>& part, std::span<const std::uint8_t> whole) {
    const std::size_t width = part.size() / range.size();
    std::ranges::copy(whole.subspan(range.begin * width, part.size()), part.begin());
  };
  fill(chunk.codes, array.codes);
  fill(chunk.remainders, array.remainders);
  std::ranges::copy(array.scales.empty() ? chunk.decode() : chunk.decode_codes(), values);
  if (array.scales.empty()) return;
  for (std::int64_t i = 0; i < range.size(); ++i)
    values[i] *= scalar::e8m0_value(array.scales[range.begin + i]);
}

}  // namespace

void decode_array(const LooseArray& array, std::span<float> values) {
  require_elements(array, std::ssize(values));
  HostChunk chunk;
  for (const Range range : chunks_of({0, std::ssize(values)})) {
    if (is_among(array.storage, kPackedStorages)) {
      unpack_chunk(array, range, &values[range.begin]);
    } else {
      decode_chunk(array, range, chunk, &values[range.begin]);
    }
  }
}

void write_array(Device& device, const ParameterPlan& plan, const TensorRef& array, const float* values) {
  HostChunk chunk;
  for (const Range range : chunks_of(plan.owned)) {
    chunk.reset(array, range);
    chunk.encode(values + (range.begin - plan.owned.begin));
    chunk.upload(device, array);
  }
}

void write_packed_moments(Device& device, const ParameterPlan& plan, const float* m, const float* v,
                          float root_offset) {
  HostChunk chunk;
  for (const Range range : chunks_of(plan.owned)) {
    const std::int64_t first = range.begin - plan.owned.begin;
    for (const TensorRef& moment : {plan.slots[0], plan.slots[1]}) {
      chunk.reset(moment, range);
      chunk.encode_packed(m + first, v + first, root_offset);
      chunk.upload(device, moment);
    }
  }
}

}  // namespace fp8opt::detail
