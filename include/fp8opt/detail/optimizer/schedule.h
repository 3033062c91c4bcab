// Learning-rate schedules, alike on the host and on a GPU: only + - * / and roots of doubles, in a fixed
// order.
#pragma once

#include <cmath>
#include <cstdint>

#include "fp8opt/config.h"

namespace fp8opt::detail {

// ln(n) for n >= 1. With n = 2^e m and z = (m - 1) / (m + 1), ln m = 2 (z + z^3 / 3 + z^5 / 5 + ...).
FP8OPT_HOST_DEVICE inline double natural_log(std::int64_t n) {
  constexpr double kLn2 = 0.6931471805599453;
  auto m = static_cast<double>(n);
  int exponent = 0;
  for (; m > 1.4142135623730951; ++exponent) m /= 2;
  const double z = (m - 1) / (m + 1);
  double series = 0;
  for (int odd = 23; odd >= 1; odd -= 2) series = series * (z * z) + 1.0 / odd;
  return exponent * kLn2 + 2 * z * series;
}

// (1 + cos(pi x)) / 2 for x in [0, 1], taken as sin^2(pi (1 - x) / 2) so that it ends at exactly 0.
FP8OPT_HOST_DEVICE inline double half_cosine(double x) {
  constexpr double kHalfPi = 1.5707963267948966;
  const double angle = kHalfPi * (1 - x);
  double series = 1;
  for (int even = 22; even >= 2; even -= 2) series = 1 - series * (angle * angle) / (even * (even + 1));
  const double sine = angle * series;
  return sine * sine;
}

FP8OPT_HOST_DEVICE inline double ratio_of(std::int64_t numerator, std::int64_t denominator) {
  return static_cast<double>(numerator) / static_cast<double>(denominator < 1 ? 1 : denominator);
}

FP8OPT_HOST_DEVICE inline double between(double from, double to, double fraction) {
  return from + (to - from) * fraction;
}

// The three warmup types. `k` is DeepSpeed's counter, which is -1 for the first update.
FP8OPT_HOST_DEVICE inline double warmup_rate(const ScheduleConfig& schedule, double peak, std::int64_t k) {
  const bool cosine = schedule.type == ScheduleType::warmup_cosine;
  if (k < 0) return cosine ? 0 : schedule.min_lr;

  const std::int64_t warmup = schedule.warmup_steps < 2 ? 2 : schedule.warmup_steps;
  const std::int64_t decay_steps = schedule.total_steps - warmup;
  if (k < warmup) {
    const double ramp =
        schedule.linear_warmup ? ratio_of(k, warmup) : natural_log(k + 1) / natural_log(warmup);
    return cosine ? peak * between(schedule.warmup_min_ratio, 1, ramp) : between(schedule.min_lr, peak, ramp);
  }
  if (cosine) {
    const double progress = ratio_of(k - warmup + 1, decay_steps);
    return peak * between(schedule.cosine_min_ratio, 1, half_cosine(progress < 1 ? progress : 1));
  }
  if (schedule.type == ScheduleType::warmup) return peak;
  if (k >= schedule.total_steps) return schedule.min_lr;
  return between(schedule.min_lr, peak, ratio_of(schedule.total_steps - k, decay_steps));
}

// As get_wsd_schedule in transformers.
FP8OPT_HOST_DEVICE inline double stable_decay_height(const ScheduleConfig& schedule, std::int64_t steps) {
  const std::int64_t decay_start = schedule.total_steps - schedule.decay_steps;
  if (steps < schedule.warmup_steps) return ratio_of(steps, schedule.warmup_steps);
  if (schedule.total_steps == 0 || steps < decay_start) return 1;
  if (steps >= schedule.total_steps) return 0;
  const double x = ratio_of(steps - decay_start, schedule.decay_steps);
  if (schedule.decay_shape == DecayShape::cosine) return half_cosine(x);
  return 1 - (schedule.decay_shape == DecayShape::root ? sqrt(x) : x);
}

// How far up the cycle is, from 0 to 1.
FP8OPT_HOST_DEVICE inline double cycle_height(const ScheduleConfig& schedule, std::int64_t steps) {
  if (steps >= schedule.total_steps) return 0;
  const bool rising = steps <= schedule.warmup_steps;
  const std::int64_t from_bottom = rising ? steps : schedule.total_steps - steps;
  const std::int64_t length = rising ? schedule.warmup_steps : schedule.total_steps - schedule.warmup_steps;
  const int stairs = rising ? schedule.rising_stairs : schedule.falling_stairs;
  if (stairs == 0) return ratio_of(from_bottom, length);
  const double stair = static_cast<double>(from_bottom) * stairs / static_cast<double>(length);
  return ratio_of(static_cast<std::int64_t>(stair), stairs);
}

// Periods of step_size steps since the cycle ended.
FP8OPT_HOST_DEVICE inline double periods_after_cycle(const ScheduleConfig& schedule, std::int64_t steps) {
  if (steps <= schedule.total_steps || schedule.step_size == 0) return 0;
  return ratio_of(steps - schedule.total_steps, schedule.step_size);
}

FP8OPT_HOST_DEVICE inline double cycle_rate(const ScheduleConfig& schedule, double peak, std::int64_t steps) {
  const double decay = 1 + schedule.step_rate * periods_after_cycle(schedule, steps);
  return between(schedule.min_lr, peak, cycle_height(schedule, steps)) / decay;
}

inline constexpr double kGrownMomentum = 0.999;

// DeepSpeed's first update takes the smallest momentum. Its growth after the cycle has no bound, but a beta1
// of 1 divides by zero, so ours stops short.
FP8OPT_HOST_DEVICE inline double cycle_momentum(const ScheduleConfig& schedule, std::int64_t steps) {
  if (steps == 0) return schedule.min_momentum;
  const double cycled = between(schedule.max_momentum, schedule.min_momentum, cycle_height(schedule, steps));
  const double grown = cycled * (1 + schedule.momentum_step_rate * periods_after_cycle(schedule, steps));
  const double ceiling = cycled > kGrownMomentum ? cycled : kGrownMomentum;
  return grown < ceiling ? grown : ceiling;
}

FP8OPT_HOST_DEVICE inline double range_test_rate(const ScheduleConfig& schedule, std::int64_t steps) {
  const std::int64_t counted = schedule.staircase ? steps - steps % schedule.step_size : steps;
  return schedule.min_lr * (1 + schedule.step_rate * ratio_of(counted, schedule.step_size));
}

// A group's settings for the update that follows `applied_steps` applied ones. The group keeps the ratio of
// its rate to `reference_lr`, the optimizer's configured rate.
FP8OPT_HOST_DEVICE inline Hyperparameters scheduled(const ScheduleConfig& schedule, double reference_lr,
                                                    const Hyperparameters& group,
                                                    std::int64_t applied_steps) {
  if (schedule.type == ScheduleType::constant) return group;
  // A reference of 0 gives no ratio. A group then follows the schedule's peak, or else its own rate.
  const double reference = reference_lr != 0 ? reference_lr : group.lr;
  const double peak = schedule.max_lr != 0 ? schedule.max_lr : reference;
  const std::int64_t in_stage =
      applied_steps > schedule.stage_start ? applied_steps - schedule.stage_start : 0;
  const std::int64_t steps = schedule.steps_before + in_stage;

  Hyperparameters result = group;
  if (schedule.type == ScheduleType::one_cycle) {
    result.lr = cycle_rate(schedule, peak, steps);
    if (schedule.cycle_momentum) result.beta1 = cycle_momentum(schedule, steps);
  } else if (schedule.type == ScheduleType::range_test) {
    result.lr = range_test_rate(schedule, steps);
  } else if (schedule.type == ScheduleType::warmup_stable_decay) {
    result.lr = between(schedule.min_lr, peak, stable_decay_height(schedule, steps));
  } else {
    result.lr = warmup_rate(schedule, peak, steps - 1);
  }
  if (group.lr != reference) result.lr *= group.lr / reference;
  return result;
}

}  // namespace fp8opt::detail
