// Runs steps: the Engine's passes, each segment's Updater, and the Exchange between them.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "optimizer/engine.h"
#include "runtime/step/arrivals.h"
#include "runtime/step/exchange.h"
#include "runtime/step/held_gradients.h"

namespace fp8opt::detail {

class Stepper {
 public:
  // Every rank constructs it, inside Ranks::together. No step may come before the masters have values and
  // attach() has been called, both of which Masters sees to.
  Stepper(const Ranks& ranks, const Algorithms& algorithms, const ParameterTable& table,
          const Sharding& sharding, StateStore& store, StepState& state);

  // measure(), then apply(), with one launch fewer.
  void step();
  void measure();
  StepReport measured();
  void apply(bool veto);

  void set_grad(const Entry& entry, const TensorView& grad);
  // `name` is one of the entry's.
  void take_grad(const Entry& entry, const std::string& name, const TensorView& grad);
  void zero_grad();

  // Once weight_amax holds this rank's part: settles the scales, casts what is due, and gathers the shards.
  void finish_weights();
  // Takes the new addresses of these entries' weights.
  void follow_moves(const std::vector<const Entry*>& moved);
  // Tells each Updater where the masters are.
  void attach();

  // These throw ArgumentError: between measure and apply; once a step has taken a gradient; in both cases;
  // and only if the step has begun to update.
  void require_not_measured(std::string_view call) const;
  void require_nothing_taken(std::string_view call) const;
  void require_between_steps(std::string_view call) const;
  void require_nothing_released(std::string_view call) const;
  // Throws CheckpointError while StepState::broken says why.
  void require_intact_state() const;

  const Arrivals& arrivals() const { return arrivals_; }
  // The memory of held gradients: their sums, and the buckets that they have travelled in so far.
  std::int64_t gradient_bytes() const { return held_ ? held_->bytes() : 0; }
  // What Muon and subclasses work in.
  std::int64_t scratch_bytes() const;
  // Waits, and throws the error that the backend has latched, if any.
  StepScalars read_scalars();
  void clear_fault() { engine_->clear_fault(); }
  PhaseTimes times() { return engine_->times(); }

 private:
  GradientMode mode() const { return state_.config().gradients; }
  void start_step();
  void release(const Entry& entry, const TensorRef& grad);
  void close_released_step();
  void throw_fault_if_due();

  const Ranks& ranks_;
  const ParameterTable& table_;
  StateStore& store_;
  StepState& state_;
  Exchange exchange_;
  std::unique_ptr<Engine> engine_;
  std::vector<Segment> segments_;
  Arrivals arrivals_;
  std::unique_ptr<HeldGradients> held_;  // null in the other modes
  bool measured_ = false;                // apply is due
};

}  // namespace fp8opt::detail
