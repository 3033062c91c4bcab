// State passes between a device, floats and a file in bounded chunks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/format/cut.h"
#include "tensor/device.h"
#include "tensor/packed_moments.h"

namespace fp8opt::detail {

// Small enough to stay in a core's cache from one stage to the next.
inline constexpr std::int64_t kChunkElements = std::int64_t{1} << 17;

// Consecutive ranges that cover `range`, cut at multiples of `alignment` from its start.
std::vector<Range> chunks_of(Range range, std::int64_t alignment = kStateBlock);

// The bytes of one aligned range of an array, in host memory.
class HostChunk {
 public:
  // Takes the format and the columns of `layout`. The contents are unspecified.
  void reset(const TensorRef& layout, Range range);

  // The first leaves the remainders to the second, because a file has them after all of the codes.
  void download_codes(Device& device, const TensorRef& tensor, Range range);
  void download_remainders(Device& device, const TensorRef& tensor, Range range);
  // Leaves the tensor's scale_inv alone.
  void upload(Device& device, const TensorRef& tensor) const;

  // The values hold until the next call.
  const std::vector<float>& decode();
  // The same without any scale or remainder, as the codes' own values. Not for packed moments.
  const std::vector<float>& decode_codes();
  // How many elements hold the largest code of their format.
  std::int64_t count_saturated();

  // Rounds to nearest, after multiplying by `scale` where the format has a per-tensor scale.
  void encode(const float* values, std::optional<float> scale = std::nullopt);
  // For either of Adam's packed moments, of which it keeps its own bytes.
  void encode_packed(const float* m, const float* v, float root_offset);

  Range range() const { return range_; }

  std::vector<std::uint8_t> codes;
  std::vector<std::uint8_t> remainders;
  std::vector<std::uint8_t> scales;
  std::optional<float> scale_inv;
  PackedMoments packed;  // both moments, from which either is decoded

 private:
  TensorRef standalone();
  const std::vector<float>& decode(const TensorRef& source);
  Device& cpu();

  TensorRef layout_;
  Range range_;
  std::vector<float> values_;
  std::shared_ptr<Device> cpu_;
};

}  // namespace fp8opt::detail
