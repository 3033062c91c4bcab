// How a master follows a 16-bit weight that the loop has written. It is one function for host and device.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/scalar_lanes.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {

template <DType Type>
FP8OPT_HOST_DEVICE void follow_code(const TensorRef& master, std::int64_t index, std::uint16_t code) {
  const float value =
      Type == DType::f16 ? scalar::from_half(code) : scalar::to_float(std::uint32_t{code} << 16);
  if (scalar::magnitude_bits(value) >= scalar::kInfinityBits) return;
  if (master.remainder == nullptr) {
    float& kept = static_cast<float*>(master.data)[index];
    if (scalar::encode_nearest<Type>(kept, 1) != code) kept = value;
    return;
  }
  // The old code is gone, so a remainder stays wherever the master still rounds to the weight. Beside a zero,
  // one that does not could even make a NaN.
  std::int16_t& remainder = master.remainder[index];
  const float joined = scalar::join_master<Type>(value, static_cast<std::uint16_t>(remainder));
  if (scalar::split_master<Type>(joined).code != code)
    remainder = static_cast<std::int16_t>(scalar::split_master<Type>(value).remainder);
}

// One element of Device::follow_weight.
FP8OPT_HOST_DEVICE inline void follow_element(const TensorRef& weight, const TensorRef& master,
                                              std::int64_t element) {
  const std::uint16_t code = static_cast<const std::uint16_t*>(weight.data)[element - weight.first];
  if (weight.dtype == DType::f16) {
    follow_code<DType::f16>(master, element - master.first, code);
  } else {
    follow_code<DType::bf16>(master, element - master.first, code);
  }
}

}  // namespace fp8opt::detail
