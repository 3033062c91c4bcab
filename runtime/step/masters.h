// Masters that change outside a step, and the working weights that follow them.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/step/stepper.h"

namespace fp8opt::detail {

// These throw ArgumentError for values that the entry's master cannot start from. `whose` is like "the
// weight's", and `holder` like "the weight".
void require_usable_scale(const Entry& entry, float scale_inv, std::string_view whose);
void require_usable_amax(const Entry& entry, float amax, std::string_view holder);

class Masters {
 public:
  // With Start::from_weights, every rank calls it together, and it gives the masters their first values.
  Masters(const Ranks& ranks, ParameterTable& table, const Sharding& sharding, const StateStore& store,
          StepState& state, Stepper& stepper, Start start);

  // Takes each master from the initial values, where they are wanted and given, or else from the weight.
  // Refuses values that are not finite before it changes anything. `chosen` limits it to some entries, alike
  // on all ranks; empty is all.
  void take(bool use_initial, const std::vector<bool>& chosen = {});

  // Rebuilds the working weights and their scales, from a state with a `change` for each plan. It allocates
  // nothing.
  void rebuild_weights(const std::vector<ParameterState>& states);

  // FP8Optimizer::take_weights, in written_weights.cpp, and the part of it that reads no weight.
  void take_written(const std::vector<Parameter>& written);
  void follow_moves(ParameterTable::Addresses moves);

 private:
  // Casts the transposed copy, if any, from the weight as it stands.
  void transpose_weight(const Entry& entry) const;
  float amax_of(const std::vector<const Entry*>& entries);
  void require_finite(const std::vector<const Entry*>& entries);

  const Ranks& ranks_;
  Device& device_;
  ParameterTable& table_;
  const Sharding& sharding_;
  const StateStore& store_;
  StepState& state_;
  Stepper& stepper_;
  Buffer<std::uint32_t> written_amax_;  // kept, because a loop may write a weight before every step
};

}  // namespace fp8opt::detail
