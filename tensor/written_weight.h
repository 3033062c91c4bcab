// How a master follows a 16-bit weight that the loop has written. It is one function for host and device.
#pragma once

#include <cstdint>
#include <type_traits>

#include "fp8opt/detail/tensor/scalar_lanes.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {

// One element of Device::follow_weight.
FP8OPT_HOST_DEVICE inline void follow_element(const TensorRef& weight, const TensorRef& master,
                                              std::int64_t element) {
  const std::uint16_t code = static_cast<const std::uint16_t*>(weight.data)[element - weight.first];
  const bool is_f16 = weight.dtype == DType::f16;
  const float value = is_f16 ? scalar::from_half(code) : scalar::decode<DType::bf16>(std::uint32_t{code});
  if (scalar::magnitude_bits(value) >= scalar::kInfinityBits) return;
  if (master.dtype == DType::f32) {
    float& kept = static_cast<float*>(master.data)[element - master.first];
    const std::uint32_t nearest =
        is_f16 ? scalar::encode_nearest<DType::f16>(kept, 1) : scalar::encode_nearest<DType::bf16>(kept, 1);
    if (nearest != code) kept = value;
    return;
  }
  // The old code is gone, so a remainder stays wherever the master still rounds to the weight.
  visit<kSplitStorages>(set_of(master.kept), [&](auto form) {
    using F = decltype(form);
    using Remainder = std::conditional_t<F::kRemainderBytes == 2, std::uint16_t, std::uint8_t>;
    Remainder& remainder = static_cast<Remainder*>(master.remainder)[element - master.first];
    if (scalar::split_master<F>(scalar::join_master<F>(value, remainder)).code != code)
      remainder = static_cast<Remainder>(scalar::split_master<F>(value).remainder);
  });
}

}  // namespace fp8opt::detail
