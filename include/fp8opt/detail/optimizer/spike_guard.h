// Tells a step whose norm is far above the recent ones. Like decide.h, it runs where the state is.
#pragma once

#include "fp8opt/detail/optimizer/plan.h"

namespace fp8opt::detail {

// The mean is a plain one at first, and then forgets at this rate.
inline constexpr double kNewestStepWeight = 0.02;
inline constexpr int kNormsBeforeGuarding = 10;
// After so many skips in a row, the norms are taken to have a new level.
inline constexpr int kMostSpikesInARow = 4;

FP8OPT_HOST_DEVICE inline bool is_far_above(const RecentNorms& recent, double threshold, double norm) {
  return threshold != 0 && recent.count >= kNormsBeforeGuarding && norm > threshold * recent.mean;
}

FP8OPT_HOST_DEVICE inline bool is_spike(const RecentNorms& recent, double threshold, double norm) {
  return is_far_above(recent, threshold, norm) && recent.skipped_in_a_row < kMostSpikesInARow;
}

// For a step that was applied, or skipped as a spike. A spike counts as if it had just reached the limit: one
// then lifts the mean little, while large steps that keep coming back become usual.
FP8OPT_HOST_DEVICE inline void remember_norm(RecentNorms& recent, double threshold, double norm) {
  if (threshold == 0 || norm == 0) return;
  if (is_spike(recent, threshold, norm)) {
    ++recent.skipped_in_a_row;
    norm = threshold * recent.mean;
  } else {
    if (is_far_above(recent, threshold, norm)) recent.count = 0;
    recent.skipped_in_a_row = 0;
  }
  const double plain_weight = 1 / static_cast<double>(++recent.count);
  recent.mean += (plain_weight > kNewestStepWeight ? plain_weight : kNewestStepWeight) * (norm - recent.mean);
}

}  // namespace fp8opt::detail
