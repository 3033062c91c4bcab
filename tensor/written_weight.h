// How a master follows a 16-bit weight that the loop has written. It is one function for host and device.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/scalar_lanes.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {

// F is the master's form if that is split, and otherwise the weight's.
template <class F>
FP8OPT_HOST_DEVICE void follow_code(const TensorRef& master, std::int64_t index, std::uint16_t code) {
  const float value =
      F::kCode == DType::f16 ? scalar::from_half(code) : scalar::to_float(std::uint32_t{code} << 16);
  if (scalar::magnitude_bits(value) >= scalar::kInfinityBits) return;
  if constexpr (F::kSplit) {
    // The old code is gone, so a remainder stays wherever the master still rounds to the weight. Beside a
    // zero, one that does not could even make a NaN.
    static_assert(F::kRemainderBytes == 2);
    std::uint16_t& remainder = static_cast<std::uint16_t*>(master.remainder)[index];
    if (scalar::split_master<F>(scalar::join_master<F>(value, remainder)).code != code)
      remainder = static_cast<std::uint16_t>(scalar::split_master<F>(value).remainder);
  } else {
    float& kept = static_cast<float*>(master.data)[index];
    if (scalar::encode_nearest<F::kCode>(kept, 1) != code) kept = value;
  }
}

// One element of Device::follow_weight.
FP8OPT_HOST_DEVICE inline void follow_element(const TensorRef& weight, const TensorRef& master,
                                              std::int64_t element) {
  FP8OPT_CHECK(master.storage() == kFloatStorage || is_among(master.kept, kSplitStorages));
  const std::uint16_t code = static_cast<const std::uint16_t*>(weight.data)[element - weight.first];
  visit<kSplitStorages | set_of(DType::f16, DType::bf16)>(
      is_among(master.kept, kSplitStorages) ? set_of(master.kept) : set_of(weight.dtype),
      [&](auto form) { follow_code<decltype(form)>(master, element - master.first, code); });
}

}  // namespace fp8opt::detail
