// Which storage each piece of a parameter's state takes, and how many bytes.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/enum_names.h"
#include "fp8opt/config.h"
#include "fp8opt/detail/tensor/storage.h"
#include "fp8opt/optimizer.h"

namespace fp8opt::detail {

struct StateLayout {
  Storage master;
  bool weight_is_master;  // the master's codes are the weight's, with a remainder or alone
  std::vector<Storage> slots;
  bool is_adam = false;      // its momentum can carry a weight's rounding error
  bool has_average = false;  // in fp32

  // For `count` elements: what the library allocates, and what a checkpoint holds.
  std::int64_t state_bytes(std::int64_t count) const;
  std::int64_t saved_bytes(std::int64_t count) const;
};

// The state that a tensor gets when `configured` is asked for. It goes by the shape of the whole tensor, so
// that all pieces get the same, and a flat slice of a matrix is not taken for a vector.
StatePrecision state_for(StatePrecision configured, const std::vector<std::int64_t>& whole_shape);

// `is_adam` says that the slots are those of the built-in Adam or AdamW.
StateLayout state_layout(StatePrecision configured, DType weight,
                         const std::vector<std::int64_t>& whole_shape, const std::vector<Slot>& slots,
                         bool is_adam);

// Keeps the fp32 master of a 16-bit weight as that weight and two bytes, so that it follows every write.
StateLayout with_master_in_weight(StateLayout layout, DType weight);

// Throws ArgumentError, starting with `what`, unless a weight of this format can be its own master.
void require_own_master(DType dtype, Scaling scaling, std::string_view what);

inline constexpr EnumNames<StatePrecision, 5> kStateNames{{"fp32", "fp8", "lean", "minimal", "compact"}};

inline std::string_view name_of(StatePrecision state) { return kStateNames.name(state); }

}  // namespace fp8opt::detail
