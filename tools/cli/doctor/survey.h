// One pass over the state, which tells how large each tensor's weights, gradients and updates are.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "optimizer/matrices.h"
#include "tools/cli/checkpoints/input.h"

namespace fp8opt::cli {

// Of a trained tensor. A direction is an update at a rate of 1.
struct TensorSurvey {
  const TensorRecord* tensor;
  const detail::GroupRecord* group;
  std::optional<OptimizerType> optimizer{};  // none for a user's
  double momentum = 0;                       // of SGD

  std::int64_t count = 0;  // of the finite weights
  double weight_squares = 0;
  double gradient_squares = 0;  // of the recent ones after clipping: from v, or else from m

  // The rest is summed over the elements with a live m, if the slots tell what the next update will be.
  std::int64_t live = 0;
  double direction_squares = 0;
  double direction_squares_without_eps = 0;
  double spacing_squares = 0;  // of the master's format
  double fp32_spacing_squares = 0;
  std::int64_t dead_v = 0;  // v is zero, so that only eps divides an m that exceeds it

  // The RMS of the direction while gradients are mostly noise, where the optimizer makes their size
  // irrelevant.
  std::optional<double> usual_direction{};

  std::string name() const { return detail::label_of(tensor->key()); }
  const Hyperparameters& rates() const { return group->hyperparameters; }
  std::optional<detail::MatrixShape> matrix() const { return detail::matrices_in(tensor->shape); }
  bool is_adam() const { return optimizer == OptimizerType::adam || optimizer == OptimizerType::adamw; }
  double weight_rms() const { return std::sqrt(weight_squares / count); }
  double gradient_rms() const { return std::sqrt(gradient_squares / count); }
  double direction_rms() const { return live == 0 ? 0 : std::sqrt(direction_squares / live); }
  // The share of its size that eps leaves to an update.
  double eps_factor() const {
    return direction_squares_without_eps > 0 ? std::sqrt(direction_squares / direction_squares_without_eps)
                                             : 1;
  }
};

std::vector<TensorSurvey> survey_state(const CheckpointReader& reader, const Config& config);

// Two bytes beside a 16-bit weight make an fp32 master too.
inline bool is_fp32(const detail::ArrayFormat& master) {
  return master.dtype == DType::f32 || (master.is_split() && traits_of(master.kept).remainder_bytes == 2);
}

}  // namespace fp8opt::cli
