// Runs steps: the Engine's passes, each segment's Updater, and the Exchange between them.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "optimizer/engine.h"
#include "runtime/step/exchange.h"

namespace fp8opt::detail {

// Which optimizer a range of the plans gets.
struct Assignment {
  Range parameters;
  const Algorithm& algorithm;
};

class Stepper {
 public:
  // Each plan is in one assignment, and has its algorithm's state. It does not communicate. No step may come
  // before the masters have values and attach() has been called, both of which Masters sees to.
  Stepper(const Ranks& ranks, const ParameterTable& table, const Sharding& sharding, StateStore& store,
          StepState& state, const std::vector<Assignment>& assignments);

  // measure(), then apply(), with one launch fewer.
  void step();
  void measure();
  StepReport measured();
  void apply(bool veto);

  void set_grad(const Entry& entry, const TensorView& grad);
  void zero_grad();

  // Once weight_amax holds this rank's part: settles the scales, casts what is due, and gathers the shards.
  void finish_weights();
  // Takes the new addresses of these entries' weights.
  void follow_moves(const std::vector<const Entry*>& moved);
  // Tells each Updater where the masters are.
  void attach();

  // Throws ArgumentError between measure and apply.
  void require_between_steps(std::string_view call) const;
  // Waits, and throws the error that the backend has latched, if any.
  StepScalars read_scalars();
  void clear_fault() { engine_->clear_fault(); }
  PhaseTimes times() { return engine_->times(); }

 private:
  void start_step();
  void throw_fault_if_due();

  const Ranks& ranks_;
  const ParameterTable& table_;
  StateStore& store_;
  StepState& state_;
  Exchange exchange_;
  std::unique_ptr<Engine> engine_;
  std::vector<Segment> segments_;
  bool measured_ = false;  // apply is due
};

}  // namespace fp8opt::detail
