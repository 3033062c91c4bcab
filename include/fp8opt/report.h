// What the optimizer says about its steps.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace fp8opt {

enum class SkipReason : std::uint8_t {
  none,
  overflow,        // a gradient is not finite
  norm_too_large,  // the unscaled, clipped norm exceeds 2^60, which would overflow the moments
  vetoed,          // the loop called skip()
  spike,           // the norm is far above its recent ones; see Config::spike_threshold
};

// A step of released gradients counts as skipped only if no tensor moved. It may be applied and still name an
// overflow_parameter, which was left alone, and its clip_factor is the least of any tensor.
struct StepReport {
  std::int64_t step = 0;  // counts from 1, skipped steps included
  bool skipped = false;
  SkipReason skip_reason = SkipReason::none;

  double grad_norm = 0;  // unscaled, before clipping; infinite after an overflow
  double dense_norm = 0;
  double expert_norm = 0;
  double clip_factor = 1;

  float loss_scale = 1;  // the one that these gradients were made with
  double lr = 0;         // of parameters outside any group

  std::string overflow_parameter;  // the first whose gradient is not finite
  int overflow_rank = -1;

  std::optional<double> loss{};  // the mean over the ranks that called report_loss
  // The name of each tensor that had a gradient, and its norm: whole, unscaled and before clipping. See
  // Config::tensor_norm_history.
  std::vector<std::pair<std::string, double>> tensor_norms{};
};

struct StepCounts {
  std::int64_t applied = 0;
  std::int64_t skipped = 0;
};

struct ParameterCounts {
  std::int64_t updates = 0;    // Adam's t
  std::int64_t overflows = 0;  // steps on which this gradient was not finite
};

// Seconds spent in each phase since construction.
struct PhaseTimes {
  double reduce = 0;
  double measure = 0;
  double update = 0;
  double gather = 0;
};

}  // namespace fp8opt
