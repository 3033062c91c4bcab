// GradientMode::held: each gradient goes into its sum, directly or by way of the other ranks.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "comm/reduce/streaming_reducer.h"
#include "runtime/state/step_state.h"
#include "runtime/step/arrivals.h"

namespace fp8opt::detail {

class HeldGradients {
 public:
  // It does not communicate.
  HeldGradients(const Ranks& ranks, const ParameterTable& table, const Sharding& sharding,
                const StateStore& store, const StepState& state);

  std::int64_t bytes() const { return sums_.bytes() + (reducer_ ? reducer_->bytes() : 0); }

  // Once it has been counted.
  void take(const Entry& entry, std::size_t name, const TensorRef& gradient, const Arrivals& arrivals);

  // An empty piece of a split tensor has to count the updates that the other pieces do.
  void take_without_elements(const Entry& entry) { sums_.mark_present(entry.plan); }

  // A step, in this order, with the measuring after the second. The first two throw ArgumentError for what is
  // missing or too much, and keep all that has been taken.
  void require_complete(const Arrivals& arrivals) const;
  void publish(const Arrivals& arrivals);
  void blame_origin();
  void end_step();

  // In the middle of a step, the ranks that reduce call it together.
  void discard(const Arrivals& arrivals);

 private:
  // Where a parameter's gradients are in a step of which only the last micro-batch travels.
  struct Local {
    bool has_values = false;
    std::size_t finished_names = 0;
    bool has_left = false;
  };

  HeldSumsSetup sums_setup(const StateStore& store) const;
  std::int64_t rounds(const Arrivals& arrivals) const;
  void add_locally(int parameter, const TensorRef& gradient);
  void send_local_sum(const Entry& entry);
  void finish_rounds(const Arrivals& arrivals, bool is_whole_step);
  void route(const Entry& entry, std::size_t name, const TensorRef& gradient, const Arrivals& arrivals);
  void require_complete_on_some_rank(const Arrivals& arrivals, const std::vector<const Entry*>& forgotten);

  // After a word for each tensor. The first of the two is among those that the ranks combine.
  std::uint32_t* has_forgotten_none() const { return status_.data() + status_.size() - 2; }
  std::uint32_t* first_nonfinite() const { return status_.data() + status_.size() - 1; }

  const Ranks& ranks_;
  const ParameterTable& table_;
  const Sharding& sharding_;
  StepPlan step_;
  DType dtype_;
  std::optional<std::int64_t> micro_batches_;
  bool sends_last_only_;
  Buffer<std::uint32_t> status_;
  HeldSums sums_;
  std::optional<StreamingReducer> reducer_;
  std::vector<Local> locals_;    // by plan, if only the last travels
  bool is_retry_ = false;        // the sums have travelled, and the step has then been refused
  const Entry* lost_ = nullptr;  // its gradient was counted, but could not be taken
};

}  // namespace fp8opt::detail
