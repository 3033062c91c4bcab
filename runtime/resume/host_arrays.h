// State that a framework has saved itself, and hands back in another format or cut at other places.
#pragma once

#include <cstdint>
#include <span>

#include "fp8opt/detail/optimizer/plan.h"
#include "tensor/device.h"

namespace fp8opt::detail {

// Elements of an array in host memory. Each has a scale code of its own, so they may start anywhere in a
// block.
struct LooseArray {
  Storage storage;
  std::span<const std::uint8_t> codes;
  std::span<const std::uint8_t> remainders{};
  std::span<const std::uint8_t> scales{};  // of a packed moment, the directions'

  // Only for a packed moment.
  std::span<const std::uint8_t> root_scales{};
  float root_offset = 0;
};

// Throws ArgumentError unless the array has as many elements as `values`.
void decode_array(const LooseArray& array, std::span<float> values);

// These round floats in host memory, one for each element that the plan owns, to nearest.
void write_array(Device& device, const ParameterPlan& plan, const TensorRef& array, const float* values);
void write_packed_moments(Device& device, const ParameterPlan& plan, const float* m, const float* v,
                          float root_offset);

}  // namespace fp8opt::detail
