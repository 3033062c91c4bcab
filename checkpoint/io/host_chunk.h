// State passes between a device, floats and a file in bounded chunks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/format/cut.h"
#include "tensor/device.h"

namespace fp8opt::detail {

// Small enough to stay in a core's cache from one stage to the next.
inline constexpr std::int64_t kChunkElements = std::int64_t{1} << 17;

// Consecutive ranges that cover `range`, cut at multiples of `alignment` from its start.
std::vector<Range> chunks_of(Range range, std::int64_t alignment = kStateBlock);

// The codes and scales of one aligned range, in host memory.
class HostChunk {
 public:
  // Takes the format and the columns of `layout`. The contents are unspecified.
  void reset(const TensorRef& layout, Range range);

  void download(Device& device, const TensorRef& tensor, Range range);
  // Leaves the tensor's scale_inv alone.
  void upload(Device& device, const TensorRef& tensor) const;

  // The values hold until the next call.
  const std::vector<float>& decode();
  // The same without any scale, as the codes' own values.
  const std::vector<float>& decode_codes();
  // Rounds to nearest, after multiplying by `scale` where the format has a per-tensor scale.
  void encode(const float* values, std::optional<float> scale = std::nullopt);
  // Turns a 16-bit weight and its remainder into fp32 codes. Other formats stay as they are.
  void join_remainder();

  Range range() const { return range_; }

  std::vector<std::uint8_t> codes;
  std::vector<std::uint8_t> scales;
  std::optional<float> scale_inv;

 private:
  TensorRef standalone();
  const std::vector<float>& decode(const TensorRef& source);
  Device& cpu();

  TensorRef layout_;
  Range range_;
  std::vector<std::uint8_t> remainder_;
  std::vector<float> values_;
  std::shared_ptr<Device> cpu_;
};

}  // namespace fp8opt::detail
