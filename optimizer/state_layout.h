// Which format each piece of a parameter's state takes, and how many bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "fp8opt/config.h"
#include "fp8opt/detail/tensor/format.h"
#include "fp8opt/optimizer.h"

namespace fp8opt::detail {

enum class MasterKind : std::uint8_t {
  weight,      // the weight itself
  remainder,   // the 16-bit weight and 16 more bits
  f32,         // a separate fp32 array
  scaled_f16,  // a separate FP16 array with flat_128 scales
};

struct StateLayout {
  MasterKind master;
  std::vector<DType> slots;  // all but f32 have flat_128 scales
};

// The state that a tensor gets when `configured` is asked for. It goes by the shape of the whole tensor, so
// that all pieces get the same, and a flat slice of a matrix is not taken for a vector.
StatePrecision state_for(StatePrecision configured, const std::vector<std::int64_t>& whole_shape);

StateLayout state_layout(StatePrecision configured, DType weight,
                         const std::vector<std::int64_t>& whole_shape, const std::vector<Slot>& slots);

// Throws ArgumentError, starting with `what`, unless a weight of this format can be its own master.
void require_own_master(DType dtype, Scaling scaling, std::string_view what);

// Codes and scales for `count` elements.
std::int64_t state_bytes(const StateLayout& layout, std::int64_t count);

std::string_view name_of(StatePrecision state);
std::optional<StatePrecision> state_named(std::string_view name);

}  // namespace fp8opt::detail
