// One matrix on the CPU, planned as an optimizer plans it, for tests that drive the update pass themselves.
#pragma once

#include <string>
#include <vector>

#include "optimizer/algorithm.h"
#include "optimizer/cpu/update.h"
#include "optimizer/state_arena.h"
#include "tests/support/model.h"

namespace fp8opt::test {

struct Mix {
  StatePrecision state;
  DType weight;
  OptimizerConfig optimizer{};
  Scaling scaling = Scaling::tensor_pow2;

  std::string name() const;
};

inline const OptimizerConfig kPlainSgd{{}, OptimizerType::sgd};
inline const OptimizerConfig kMomentumSgd{{}, OptimizerType::sgd, true, 0.9};
inline const OptimizerConfig kLion{{}, OptimizerType::lion};

class PlannedMatrix {
 public:
  // Its state is that of a large matrix, however few the masters are. An FP8 weight is cast with `scale`.
  explicit PlannedMatrix(const Mix& mix, const std::vector<float>& masters = gaussian(16384, 1, 0.02),
                         float scale = 1, InstructionSet instruction_set = InstructionSet::best);

  detail::ParameterPlan& plan() { return plans_[0]; }
  detail::UpdateRoute route() const { return update_.router().route(plans_[0], scalars); }

  // The codes are the nearest to the values, and scale_inv comes on top.
  void set_grad(DType dtype, const std::vector<float>& values, float scale_inv = 1);

  // Afterwards the weight has scalars.weight_scale, and the next step has other noise.
  detail::RangeUpdate::Result step();

  // The codes, scales and remainders of each array. Every fp32 NaN is given the same bits.
  std::vector<Bytes> stored() const;

  detail::UpdateScalars scalars;

 private:
  std::shared_ptr<detail::Device> device_;
  detail::Algorithm algorithm_;
  detail::RangeUpdate update_;
  std::vector<float> weights_;
  std::vector<float> grads_;
  std::vector<float> block_scales_;
  float weight_scale_inv_;
  float grad_scale_inv_ = 1;
  std::vector<detail::ParameterPlan> plans_{1};
  detail::StateArena arena_;
};

}  // namespace fp8opt::test
