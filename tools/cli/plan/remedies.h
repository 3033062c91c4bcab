// The changes that would make a run fit its GPUs.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tools/cli/plan/footprint.h"

namespace fp8opt::cli {

struct Remedy {
  std::string options;  // as `fp8opt plan` takes them
  std::string price;    // of its most drastic change
  Footprint footprint;
};

// Each needs at most `budget` bytes on a GPU, and has no change that it could do without. The least drastic
// comes first. `options` have to resolve.
std::vector<Remedy> find_remedies(const PlannedModel& model, const RunOptions& options, std::int64_t budget);

}  // namespace fp8opt::cli
