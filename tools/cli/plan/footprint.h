// The bytes that a model takes under a recipe, counted as FP8Optimizer allocates them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/plan/model_description.h"
#include "tools/cli/plan/run_setup.h"

namespace fp8opt::cli {

struct Footprint {
  // Of one rank.
  std::int64_t weights = 0;
  std::int64_t gradients = 0;  // those that last until the step: the loop's, or the held sums
  std::int64_t state = 0;      // on the GPU
  std::int64_t host_state = 0;
  std::int64_t muon_scratch = 0;
  std::int64_t passing_gradient = 0;  // the largest of those that do not last

  // Of one whole copy of the model.
  std::int64_t unsharded = 0;
  std::int64_t checkpoint = 0;  // its tensors, without the manifest and the files' headers

  std::int64_t lasting() const { return weights + gradients + state; }
  std::int64_t needed() const { return lasting() + muon_scratch + passing_gradient; }
};

// What a group gets of the model.
struct GroupShare {
  std::string name;
  std::string optimizer;
  std::optional<StatePrecision> own_state;
  std::int64_t tensors = 0;
  std::int64_t parameters = 0;
};

// A model's weights with their formats and groups. It serves every setup that has this recipe and these
// groups.
class PlannedModel {
 public:
  PlannedModel(const ModelDescription& model, const LayerPolicy& policy, Config config);

  // The unnamed one comes first.
  const std::vector<GroupShare>& group_shares() const { return shares_; }
  std::int64_t largest_gradient_bytes() const;

  // Nothing if FP8Optimizer would refuse the setup's state for these weights.
  std::optional<Footprint> footprint(RunSetup setup) const;

  // 16-bit weights and borrowed gradients, with an fp32 master and two fp32 moments, on the same ranks.
  Footprint mixed_precision_adamw(const RunSetup& setup) const;

 private:
  // The weights that cost the same.
  struct Kind {
    WeightDescription weight;  // with the copies of all
    TensorFormat format;
    int group;
  };

  std::int64_t muon_scratch_bytes(const RunSetup& setup) const;

  DType gradient_dtype_;
  std::int64_t parameters_;
  std::vector<Kind> kinds_;
  std::vector<GroupShare> shares_;
};

}  // namespace fp8opt::cli
