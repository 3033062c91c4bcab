// Error feedback for a weight that is its own master (ECO, arXiv 2601.22101). What the rounding of the weight
// lost goes into Adam's momentum, which pays it back over the next steps.
//
//   m += (1 - 1 / beta1) / lr * (Adam's denominator) * (ideal weight - stored weight)
#pragma once

#include <array>

#include "fp8opt/detail/optimizer/rules.h"
#include "fp8opt/optimizer.h"

namespace fp8opt::detail {

// Below this rate only a share of an error is fed back, which keeps m within the range of its block.
inline constexpr double kFullFeedbackLr = 0x1p-17;

// Errors are paid back at the rates of later steps, so a higher rate overpays them. It may by this factor.
inline constexpr double kMaxPayback = 1.5;

// Below this, m is too short-lived to carry an error.
inline constexpr double kMinFeedbackBeta1 = 0.5;

// In what follows, `carried_lr` is the mean rate of the errors that m holds, or 0 if it holds none. A mean,
// unlike the last step's rate, does not take a jitter or a dip for a jump, and does notice a steep ramp.

// The share of m that a step keeps. It is below 1 where the rate would otherwise fling the weight away.
FP8OPT_HOST_DEVICE inline float momentum_kept(float carried_lr, double lr) {
  const double limit = kMaxPayback * carried_lr;
  return carried_lr == 0 || lr <= limit ? 1 : static_cast<float>(limit / lr);
}

FP8OPT_HOST_DEVICE inline float at_least(double lr, double least) {
  return static_cast<float>(lr > least ? lr : least);
}

// After a step. A smaller m is the same error at a higher rate.
FP8OPT_HOST_DEVICE inline float next_carried_lr(float carried_lr, const Hyperparameters& group, bool feeds) {
  const float fed_lr = at_least(group.lr, kFullFeedbackLr);
  const bool feeding = feeds && group.beta1 >= kMinFeedbackBeta1;
  if (carried_lr == 0) return feeding ? fed_lr : 0;
  const float kept_lr = at_least(carried_lr, group.lr / kMaxPayback);
  if (feeding) return static_cast<float>(fed_lr + group.beta1 * (kept_lr - fed_lr));
  // Errors that came with a checkpoint fade, until even a rate of 1 is safe.
  return kept_lr < group.beta1 ? static_cast<float>(kept_lr / group.beta1) : 0;
}

// What an error is multiplied by, besides the denominator of Adam's step.
FP8OPT_HOST_DEVICE inline float feedback_gain(float carried_lr, const Hyperparameters& group, bool feeds) {
  if (!feeds || group.beta1 < kMinFeedbackBeta1) return 0;
  return static_cast<float>((1 - 1 / group.beta1) / at_least(group.lr, carried_lr));
}

// It has the form of a rule, so that every backend can run it. The stored weight takes the gradient's place.
struct ErrorFeedback {
  static constexpr std::array slots{Slot{"m", SlotKind::momentum}, Slot{"v", SlotKind::variance}};

  float gain;

  template <class Real>
  FP8OPT_INLINE void operator()(const RuleStep<Real>& step, Real& ideal, const Real& stored,
                                Real* state) const {
    pay_back(step, ideal - stored, sqrt(state[1]), state[0]);
  }

  template <class Real>
  FP8OPT_INLINE void pay_back(const RuleStep<Real>& step, const Real& error, const Real& root_of_v,
                              Real& m) const {
    m = fma(error * gain, adam_denominator(step, root_of_v), m);
  }
};

}  // namespace fp8opt::detail
