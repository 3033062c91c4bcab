// The bytes that a model takes under a recipe, counted as FP8Optimizer allocates them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fp8opt/config.h"
#include "tools/cli/config/model_description.h"

namespace fp8opt::cli {

// Of one whole copy of the model.
struct Footprint {
  std::int64_t weights = 0;
  std::int64_t gradients = 0;  // those that last until the step: the loop's, or the held sums
  std::int64_t state = 0;
  std::int64_t checkpoint = 0;  // its tensors, without the manifest and the files' headers
};

// What a group gets of the model.
struct GroupShare {
  std::string name;
  std::string optimizer;
  std::optional<StatePrecision> own_state;
  std::int64_t tensors = 0;
  std::int64_t parameters = 0;
};

// The unnamed one comes first.
std::vector<GroupShare> group_shares(const ModelDescription& model, Config config);

// Nothing if FP8Optimizer would refuse this state for these weights.
std::optional<Footprint> footprint_of(const ModelDescription& model, const LayerPolicy& policy,
                                      Config config);

// What the loop needs at the least to make the gradients that it does not keep.
std::int64_t largest_gradient_bytes(const ModelDescription& model, const Recipe& recipe);

// 16-bit weights and gradients, with an fp32 master and two fp32 moments.
Footprint mixed_precision_adamw(std::int64_t parameters);

}  // namespace fp8opt::cli
