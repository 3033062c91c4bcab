#include "checkpoint/io/host_chunk.h"

#include <cmath>
#include <cstring>

namespace fp8opt::detail {
namespace {

void* scales_at(const TensorRef& tensor, Range range) {
  if (tensor.scaling == Scaling::flat_128) return tensor.flat_scale_at(range.begin);
  return static_cast<std::uint8_t*>(tensor.block_scales) + scale_span(tensor, range).begin;
}

}  // namespace

std::vector<Range> chunks_of(Range range, std::int64_t alignment) {
  std::vector<Range> chunks;
  if (range.empty()) return chunks;
  const std::int64_t length = round_up(kChunkElements, alignment);
  for (std::int64_t begin = range.begin; begin < range.end; begin += length) {
    chunks.push_back({begin, std::min(begin + length, range.end)});
  }
  return chunks;
}

void HostChunk::reset(const TensorRef& layout, Range range) {
  layout_ = layout;
  range_ = range;
  const StoredBytes bytes = stored_bytes(layout.storage(), range.size());
  codes.resize(bytes.codes);
  remainders.resize(bytes.remainders);
  scales.resize(scale_span(layout, range).size());
  scale_inv.reset();
}

void HostChunk::download_codes(Device& device, const TensorRef& tensor, Range range) {
  reset(tensor, range);
  if (!codes.empty()) device.download(codes.data(), tensor.codes_at(range.begin), codes.size());
  if (!scales.empty()) device.download(scales.data(), scales_at(tensor, range), scales.size());
  if (tensor.scale_inv != nullptr) device.download(&scale_inv.emplace(), tensor.scale_inv, sizeof(float));
}

void HostChunk::download_remainders(Device& device, const TensorRef& tensor, Range range) {
  reset(tensor, range);
  device.download(remainders.data(), tensor.remainder_at(range.begin), remainders.size());
}

void HostChunk::upload(Device& device, const TensorRef& tensor) const {
  if (!codes.empty()) device.upload(tensor.codes_at(range_.begin), codes.data(), codes.size());
  if (!scales.empty()) device.upload(scales_at(tensor, range_), scales.data(), scales.size());
  if (!remainders.empty())
    device.upload(tensor.remainder_at(range_.begin), remainders.data(), remainders.size());
}

const std::vector<float>& HostChunk::decode() {
  if (!is_among(layout_.kept, kPackedStorages)) return decode(standalone());
  values_.resize(range_.size());
  (layout_.kept == Storage::direction_5 ? unpack_m : unpack_v)(packed, values_.data());
  return values_;
}

const std::vector<float>& HostChunk::decode_codes() {
  return decode({.data = codes.data(), .rows = 1, .cols = range_.size(), .dtype = layout_.dtype});
}

std::int64_t HostChunk::count_saturated() {
  if (is_among(layout_.kept, kPackedStorages)) return count_largest_codes(packed, layout_.kept);
  const float largest = format_of(layout_.dtype).max;
  return std::ranges::count_if(decode_codes(), [&](float code) { return std::abs(code) == largest; });
}

const std::vector<float>& HostChunk::decode(const TensorRef& source) {
  values_.resize(range_.size());
  cpu().cast(source, float_ref(values_.data(), source, source.all()), source.all(), {});
  return values_;
}

void HostChunk::encode(const float* values, std::optional<float> scale) {
  if (scale) scale_inv = 1 / *scale;
  const TensorRef target = standalone();
  cpu().cast(float_ref(values, target, target.all()), target, target.all(),
             {.scale = scale ? &*scale : nullptr});
}

void HostChunk::encode_packed(const float* m, const float* v, float root_offset) {
  packed = pack_moments(m, v, range_.size(), root_offset);
  scales = layout_.kept == Storage::root_11 ? packed.root_scales : packed.direction_scales;
  if (!codes.empty()) std::memcpy(codes.data(), packed.words.data(), codes.size());
}

// The chunk as a tensor of its own.
TensorRef HostChunk::standalone() {
  const std::int64_t cols = layout_.reads_as_one_row() ? range_.size() : layout_.cols;
  return {.data = codes.data(),
          .scale_inv = scale_inv ? &*scale_inv : nullptr,
          .block_scales = scales.empty() ? nullptr : scales.data(),
          .remainder = remainders.data(),
          .rows = range_.size() / cols,
          .cols = cols,
          .dtype = layout_.dtype,
          .scaling = layout_.scaling,
          .kept = layout_.kept};
}

Device& HostChunk::cpu() {
  if (cpu_ == nullptr) cpu_ = make_cpu_device({.threads = 1});
  return *cpu_;
}

}  // namespace fp8opt::detail
