// The passes of a step on one backend. They are ordered like the Device's work; only times() waits.
//
//   measure -> (sum the tally over ranks) -> decide -> update -> (max weight_amax over ranks) ->
//   finish_weights
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "fp8opt/context.h"
#include "fp8opt/detail/optimizer/plan.h"
#include "fp8opt/optimizer.h"
#include "fp8opt/report.h"
#include "tensor/device.h"

namespace fp8opt::detail {

class Engine {
 public:
  virtual ~Engine() = default;

  // Enters Phase::measure, and fills the tally and each parameter's `nonfinite`, from scratch.
  virtual void measure() = 0;

  // Enters Phase::update, runs `decide`, then `begin_update` for each parameter (decide.h), and clears
  // weight_amax.
  virtual void decide(bool veto) = 0;

  // The fused pass over the parameters marked Change::updated: unscale, rule, stored state, working weight.
  // It raises weight_amax for weights with a per-tensor scale.
  virtual void update() = 0;

  // Runs `settle_weight` for each parameter (weight_scale.h), then casts those that it marks `recast`.
  virtual void finish_weights() = 0;

  // For an Optimizer subclass, in place of update: writes each marked parameter's unscaled, clipped
  // gradient to its array. `destinations` is in the backend's memory.
  virtual void unscale_gradients(float* const* destinations) = 0;

  virtual void zero_gradients() = 0;

  // Whether StepScalars::fault is known to be set, without waiting for queued work.
  virtual bool fault_seen() = 0;
  virtual void clear_fault() = 0;

  // Ends the phase that is being timed and starts another.
  virtual void enter(Phase phase) = 0;
  virtual PhaseTimes times() = 0;
};

struct EngineSetup {
  Context context;
  std::shared_ptr<Device> device;
  StepPlan plan;
  const std::vector<ParameterPlan>& parameters;  // the host's copy, valid during construction
  const Rule* rule;                              // null under an Optimizer subclass
  const OptimizerConfig* built_in;               // null unless the rule is built_in_rule of this
};

// Each is defined by its backend, or by the twin that reports it absent.
std::unique_ptr<Engine> make_cpu_engine(const EngineSetup& setup);
std::unique_ptr<Engine> make_cuda_engine(const EngineSetup& setup);

}  // namespace fp8opt::detail
