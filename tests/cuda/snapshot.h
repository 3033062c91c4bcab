// What a few steps leave behind, to compare between backends and settings.
#pragma once

#include <utility>
#include <vector>

#include "tests/runtime/taken_gradients.h"

namespace fp8opt::test {

using Snapshot = std::pair<double, std::vector<Bytes>>;

inline Snapshot snapshot_of(const Model& model, const FP8Optimizer& optimizer) {
  return {optimizer.last_step().grad_norm, model.snapshot(optimizer, {"m", "v"})};
}

// The third step's gradients are large enough to be clipped against their history.
inline Snapshot after_steps(const Config& config, int micro_batches, const Context& context) {
  Model model = mixed_model(context);
  FP8Optimizer optimizer = model.optimizer(config);
  for (int step = 1; step <= 3; ++step) {
    for (int micro_batch = 0; micro_batch < micro_batches; ++micro_batch) {
      write_gradients(model, 10 * step + micro_batch, step == 3 ? 5 : 1);
      if (config.gradients != GradientMode::borrowed) take_all(optimizer, model, step);
    }
    optimizer.step();
  }
  return snapshot_of(model, optimizer);
}

}  // namespace fp8opt::test
