// Which format each piece of a parameter's state takes, and how many bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "fp8opt/config.h"
#include "fp8opt/optimizer.h"
#include "tensor/format.h"

namespace fp8opt::detail {

// Smaller tensors (norms, biases) are sensitive and cost little, so they keep fp32 state.
inline constexpr std::int64_t kMinCompressedElements = 4096;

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

// `whole_size` counts the whole tensor, so that every shard of it gets the same layout.
StateLayout state_layout(StatePrecision state, DType weight, std::int64_t whole_size,
                         const std::vector<Slot>& slots);

// Throws ArgumentError, starting with `what`, unless a weight of this format can be its own master.
void require_own_master(DType dtype, Scaling scaling, std::string_view what);

// Codes and scales for `count` elements.
std::int64_t state_bytes(const StateLayout& layout, std::int64_t count);

std::string_view name_of(StatePrecision state);
std::optional<StatePrecision> state_named(std::string_view name);

}  // namespace fp8opt::detail
