#include "checkpoint/io/host_chunk.h"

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
  codes.resize(code_bytes(layout.dtype, range.size()));
  scales.resize(scale_span(layout, range).size());
  remainder_.resize(stored_bytes(layout.storage(), range.size()).remainders);
  scale_inv.reset();
}

void HostChunk::download(Device& device, const TensorRef& tensor, Range range) {
  reset(tensor, range);
  device.download(codes.data(), tensor.codes_at(range.begin), codes.size());
  if (!scales.empty()) device.download(scales.data(), scales_at(tensor, range), scales.size());
  if (!remainder_.empty())
    device.download(remainder_.data(), tensor.remainder_at(range.begin), remainder_.size());
  if (tensor.scale_inv != nullptr) device.download(&scale_inv.emplace(), tensor.scale_inv, sizeof(float));
}

void HostChunk::upload(Device& device, const TensorRef& tensor) const {
  device.upload(tensor.codes_at(range_.begin), codes.data(), codes.size());
  if (!scales.empty()) device.upload(scales_at(tensor, range_), scales.data(), scales.size());
  if (!remainder_.empty())
    device.upload(tensor.remainder_at(range_.begin), remainder_.data(), remainder_.size());
}

const std::vector<float>& HostChunk::decode() { return decode(standalone()); }

const std::vector<float>& HostChunk::decode_codes() {
  return decode({.data = codes.data(), .rows = 1, .cols = range_.size(), .dtype = layout_.dtype});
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

void HostChunk::join_remainder() {
  if (remainder_.empty()) return;
  decode();
  reset(float_ref(nullptr, layout_, range_), range_);
  std::memcpy(codes.data(), values_.data(), codes.size());
}

// The chunk as a tensor of its own.
TensorRef HostChunk::standalone() {
  const std::int64_t cols = layout_.reads_as_one_row() ? range_.size() : layout_.cols;
  return {.data = codes.data(),
          .scale_inv = scale_inv ? &*scale_inv : nullptr,
          .block_scales = scales.empty() ? nullptr : scales.data(),
          .remainder = remainder_.data(),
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
