// Drives an Optimizer subclass, which works in fp32. The fused update then stores its masters, and writes the
// weights from them.
#pragma once

#include <memory>

#include "optimizer/engine.h"
#include "runtime/state/step_state.h"

namespace fp8opt::detail {

// It waits in each update.
std::unique_ptr<Updater> make_subclass_updater(const Algorithm& algorithm, Range segment,
                                               const EngineSetup& setup, const ParameterTable& table,
                                               StepState& state, Engine& engine);

}  // namespace fp8opt::detail
