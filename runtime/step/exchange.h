// What passes between the ranks in a step. With one process it all comes to nothing.
// The norm, the overflows and the ranks' agreement share one integer all-reduce, the tally. A weight with one
// scale that is split or sharded adds one more, for the amax.
#pragma once

#include <optional>

#include "comm/reduce/gradient_reducer.h"
#include "comm/reduce/weight_gather.h"
#include "runtime/state/step_state.h"

namespace fp8opt::detail {

class Exchange {
 public:
  // It does not communicate.
  Exchange(const Ranks& ranks, const Sharding& sharding, const StateStore& store, const StepState& state);

  // Null unless the step reads borrowed gradients through a reduction.
  GradientReducer* reducer() { return reducer_ ? &*reducer_ : nullptr; }
  bool gathers() const { return weight_gather_.has_value(); }

  // A step, in this order. On a GPU none of these waits.
  void reduce_gradients() { reducer_.value().reduce(staging_); }
  void combine_tally();
  void combine_weight_amax() { ranks_.max(step_.weight_amax, sharding_.shared_amax_count()); }
  void gather_weights() { weight_gather_.value().gather(staging_); }

  // After some of the weights have moved.
  void follow_weights(const StateStore& store);

  // Whether a step should throw the fault that it has seen. It may wait.
  bool fault_is_due() const;
  [[noreturn]] void throw_replica_fault(std::string_view outcome) {
    replica_check_.value().throw_finding(sharding_.layout(), outcome);
  }

 private:
  const Ranks& ranks_;
  const Sharding& sharding_;
  StepPlan step_;
  std::size_t tally_size_;
  BucketMemory staging_;
  std::optional<GradientReducer> reducer_;
  std::optional<WeightGather> weight_gather_;
  std::optional<ReplicaCheck> replica_check_;
};

}  // namespace fp8opt::detail
