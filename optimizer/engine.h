// The passes of a step on one backend. They are ordered like the Device's work; only times() waits.
// The caller holds an IeeeMode.
//
//   clear_tally -> measure -> (sum the tally over ranks) -> decide
//     -> each Updater -> (max weight_amax over ranks) -> finish_weights
//
// Released gradients take another way to the same end:
//
//   for each tensor: decide_tensor -> its Updater
//   (sum the tally over ranks) -> close_released_step -> finish_weights
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "fp8opt/context.h"
#include "fp8opt/detail/optimizer/plan.h"
#include "fp8opt/report.h"
#include "optimizer/algorithm.h"
#include "optimizer/matrix_passes.h"
#include "optimizer/parts.h"
#include "optimizer/segment.h"
#include "tensor/device.h"

namespace fp8opt::detail {

class Engine {
 public:
  virtual ~Engine() = default;

  // Enters Phase::measure, and clears the tally and each parameter's `nonfinite`.
  virtual void clear_tally() = 0;
  // Adds the gradients of these parameters to both. The result depends on no order or division.
  virtual void measure(Range parameters) = 0;

  // Enters Phase::update, runs `decide`, each `record_tensor_norm` and each `begin_update` (decide.h), and
  // clears weight_amax.
  virtual void decide(bool veto) = 0;

  // Measures one parameter's gradient by itself, and runs `decide_tensor` (release.h) and `begin_update`.
  virtual void decide_tensor(int parameter) = 0;
  // Enters Phase::update, runs `record_released_step`, each `record_tensor_norm` and each `forget_released`,
  // and clears the tally.
  virtual void close_released_step() = 0;

  // The fused pass of an element-wise algorithm: unscale, rule, stored state, working weight. It needs this
  // engine. Throws ArgumentError if the rule has no code for the backend.
  virtual std::unique_ptr<Updater> make_updater(const Algorithm& algorithm) = 0;

  // For the Updater of any other algorithm. The first needs this engine.
  virtual std::unique_ptr<PartUpdater> make_part_updater(std::vector<Part> parts) = 0;
  virtual std::unique_ptr<MatrixPasses> make_matrix_passes() = 0;

  // Runs `settle_weight` for each parameter (weight_scale.h), casts those that it marks `recast`, and enters
  // Phase::idle.
  virtual void finish_weights() = 0;

  // Writes each marked parameter's unscaled, clipped gradient to its array.
  // `destinations` is in the backend's memory, and goes by the parameter's index.
  virtual void unscale_gradients(Range parameters, float* const* destinations) = 0;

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
  const std::vector<ParameterPlan>& parameters;  // the host's copy
};

// Each is defined by its backend, or by the twin that reports it absent.
std::unique_ptr<Engine> make_cpu_engine(const EngineSetup& setup);
std::unique_ptr<Engine> make_cuda_engine(const EngineSetup& setup);

}  // namespace fp8opt::detail
