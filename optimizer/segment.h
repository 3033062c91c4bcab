// A step updates its parameters in segments, each with an optimizer of its own.
#pragma once

#include <memory>

#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {

// The second pass of one optimizer. Ranges here and in Engine are of indices in StepPlan::parameters.
class Updater {
 public:
  virtual ~Updater() = default;

  // Follows Engine::decide, for any part of its segment. It updates the parameters that are marked
  // Change::updated, and raises weight_amax for those of them whose weight has a per-tensor scale.
  virtual void update(Range parameters) = 0;

  // Follows the masters' first values, and any move of one.
  virtual void attach() {}

  virtual std::int64_t scratch_bytes() const { return 0; }
};

struct Segment {
  Range parameters;
  std::unique_ptr<Updater> updater;
};

}  // namespace fp8opt::detail
