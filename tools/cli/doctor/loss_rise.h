// Whether the loss has risen and stayed up, and what the rise looked like.
#pragma once

#include <optional>

#include "tools/cli/doctor/steps.h"

namespace fp8opt::cli {

struct LossRise {
  std::size_t onset;  // in the steps given
  double best;        // this and `now` are medians of a few steps
  double now;
  bool lost_all;  // it is no better than in the first steps given
  bool is_clear;  // the best of very few steps may be luck, and then it has to stand out from today's noise

  // Over the usual norm before the rise. They are NaN if no step was applied.
  double highest_norm;  // while the loss rose
  double norm_now;

  // At its height from its first step, after a calm one. No update can have done that, but other data can.
  bool is_abrupt;
};

std::optional<LossRise> find_loss_rise(Steps steps);

}  // namespace fp8opt::cli
