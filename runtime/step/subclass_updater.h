// Drives an Optimizer subclass in place of the fused update.
#pragma once

#include <vector>

#include "optimizer/engine.h"
#include "runtime/state/step_state.h"

namespace fp8opt::detail {

class SubclassUpdater final : public Updater {
 public:
  SubclassUpdater(const Algorithm& algorithm, Range segment, const EngineSetup& setup,
                  const ParameterTable& table, StepState& state, Engine& engine);

  // It waits, and leaves the weights to Engine::finish_weights.
  void update(Range parameters) override;
  void attach() override;

 private:
  const Algorithm& algorithm_;
  Range segment_;
  EngineSetup setup_;
  StepState& state_;
  Engine& engine_;
  Buffer<float> grads_;
  Buffer<float*> grad_of_plan_;
  std::vector<OptimizerTensor> tensors_;  // one for each plan of the segment
};

}  // namespace fp8opt::detail
