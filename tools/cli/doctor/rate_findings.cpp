// What throws a run off its course, or keeps it from moving: the rate, its warmup, or one batch.
#include "base/text.h"
#include "tools/cli/doctor/findings.h"
#include "tools/cli/doctor/loss_rise.h"

namespace fp8opt::cli {
namespace {

std::string stride_text(const MatrixMeasure& stride, double lr) {
  return fmt::format("at a rate of {:.2g}, a step moves most matrices by {:.0f}% of their usual size or more",
                     lr, 100 * stride.usual);
}

// A rate that has held for a long time is only a little too high.
std::string lower_rate(const ExaminedRun& run, Steps before, double stride) {
  double peak = 0;
  for (const StepReport& step : run.steps()) peak = std::max(peak, step.lr);
  const auto near_peak = [&](const StepReport& step) { return !step.skipped && step.lr >= peak / 2; };
  double lr = peak / (std::ranges::count_if(before, near_peak) >= 100 ? 3 : 10);
  if (stride >= kLargeStride) lr = std::min(lr, run.peak_lr() * kAdvisedStride / stride);
  return fmt::format("lower {} to {:.1g}", run.rate_key(), lr);
}

// Whether Adam's v holds far more of that step's gradient than of all others, which holds the updates back.
bool fills_v(const ExaminedRun& run, Steps steps, const StepReport& spike) {
  const auto adam = std::ranges::find_if(run.tensors(), &TensorSurvey::is_adam);
  if (adam == run.tensors().end()) return false;
  const double beta2 = adam->rates().beta2;
  double own = 0;
  double others = 0;
  for (const StepReport& step : steps) {
    if (!is_clean(step)) continue;
    own *= beta2;
    others *= beta2;
    (step.step == spike.step ? own : others) += std::pow(step.grad_norm * step.clip_factor, 2);
  }
  return own > 8 * others;
}

// A run in which large norms are common learns from those steps, so it must not be told to skip them.
std::string bad_batch_advice(const ExaminedRun& run, Steps steps) {
  const Config& config = run.config();
  if (config.gradients == GradientMode::released && config.tensor_clipping == 0)
    return "examine that batch, and set tensor_clipping to 2 so that such gradients are cut down";
  std::int64_t spikes = 0;
  for (std::size_t index = 1; index < steps.size(); ++index)
    spikes += steps[index].grad_norm > 5 * usual_norm(last_of(steps.first(index), 20)) ? 1 : 0;
  const bool may_skip = config.gradients != GradientMode::released && config.spike_threshold == 0 &&
                        spikes <= 5 + std::ssize(steps) / 50;
  return may_skip ? "examine that batch, and set spike_threshold to 5 so that such steps are skipped"
                  : "examine that batch, and leave it out";
}

// A loss is taken before its step's update, so one that is far above both of its neighbours is its batch's.
// The step needs 10 times the usual norm, in a run that was well before. It is a finding only if it did harm:
// the loss has not recovered, or its gradient still fills Adam's v.
std::optional<Finding> bad_batch_at(const ExaminedRun& run, Steps steps, std::size_t index) {
  constexpr double kSpike = 10;
  const StepReport& step = steps[index];
  const Steps before = last_of(steps.first(index), 20);
  const Steps after = steps.subspan(index + 1);
  const double usual = usual_norm(before);
  if (!is_clean(step) || !(usual > 0) || step.grad_norm < kSpike * usual) return std::nullopt;
  if (step.grad_norm < kSpike / 2 * rms_norm(last_of(steps.first(index), 200))) return std::nullopt;
  if (before.back().grad_norm > step.grad_norm / 3) return std::nullopt;
  const StepReport& next = after.front();
  const bool stands_alone =
      step.loss && next.loss ? !(*next.loss >= *step.loss) : next.grad_norm < step.grad_norm / 3;
  if (!stands_alone || find_loss_rise(last_of(steps.first(index), 200))) return std::nullopt;

  const double loss = usual_loss(last_of(before, 10));
  // A loss near zero may double, and still have lost next to nothing of what the run has gained.
  const double gain = usual_loss(first_of(steps, 3)) - loss;
  const double limit = loss + std::max({2 * loss_noise(before), 0.05 * std::abs(loss), 0.02 * gain});
  const double now = usual_loss(last_of(after, window_for(steps)));
  std::string harm;
  if (after.size() >= 5 && usual_loss(first_of(after, 10)) > limit && now > limit) {
    harm = fmt::format("the loss was {:.3g} before it, and is still {:.3g}", loss, now);
  } else if (fills_v(run, steps, step)) {
    harm = "it still fills Adam's v, which shrinks every update";
  } else {
    return std::nullopt;
  }
  // Under SGD the step after a bad batch can be larger still.
  while (index > 1 && steps[index - 1].grad_norm >= kSpike * usual) --index;
  const StepReport& first = steps[index];
  return Finding{Severity::serious,
                 "bad_batch",
                 "One batch has set the run back",
                 fmt::format("step {} had {:.0f} times the usual gradient norm{}; {}", first.step,
                             first.grad_norm / usual,
                             first.loss ? fmt::format(" and a loss of {:.3g}", *first.loss) : "", harm),
                 bad_batch_advice(run, steps),
                 run.suspects(first.step),
                 first.step,
                 true};
}

std::optional<Finding> bad_batch(const ExaminedRun& run, Steps steps) {
  constexpr std::size_t kFewestBefore = 10;
  for (std::size_t index = kFewestBefore; index + 1 < steps.size(); ++index) {
    if (std::optional<Finding> finding = bad_batch_at(run, steps, index)) return finding;
  }
  return std::nullopt;
}

// A higher loss alone may come from other data. It takes a second sign to blame the rate.
// That is a large stride, a norm that has tripled, or a loss that is no better than at first.
bool has_diverged(const LossRise& rise, double stride) {
  if (stride >= kLargeStride) return true;
  if (!rise.is_clear) return false;
  if (rise.norm_now >= 3) return true;
  return !rise.is_abrupt && (rise.highest_norm >= 3 || rise.lost_all);
}

Finding diverged(const ExaminedRun& run, Steps steps, const LossRise& rise, const MatrixMeasure& stride) {
  const Steps after = steps.subspan(rise.onset);
  std::string evidence =
      fmt::format("the loss rose from {:.3g}, and is now {}", rise.best,
                  std::isfinite(rise.now) ? fmt::format("{:.3g}", rise.now) : "not finite");
  if (rise.highest_norm >= 2)
    evidence += fmt::format("; the gradient norm rose {:.0f} times", rise.highest_norm);
  if (stride.usual >= kLargeStride) evidence += "; " + stride_text(stride, run.peak_lr());
  return {Severity::critical,
          "diverged",
          "The run has diverged, because the learning rate is too high",
          evidence,
          lower_rate(run, steps.first(rise.onset), stride.usual),
          run.suspects(after.front().step),
          after.front().step,
          true};
}

// A run that blew up before it had learned anything has no low loss to rise from. Its loss was twice the
// first one for three steps, is still no better than the first 50 steps later, and its gradients have died
// down.
std::optional<Finding> collapsed(const ExaminedRun& run, Steps steps) {
  constexpr std::size_t kHigh = 3;
  constexpr std::size_t kFewestSince = 50;
  if (!run.remembers_start() || steps.empty() || !steps.front().loss) return std::nullopt;
  const StepReport& first = steps.front();
  const double start = first.loss.value_or(NAN);
  const double now = usual_loss(last_of(steps, 20));
  if (!(now > start - 0.05 * std::abs(start)) || !(usual_norm(last_of(steps, 20)) < first.grad_norm / 2))
    return std::nullopt;
  const double high = start + std::max(std::abs(start), 8 * loss_noise(steps));
  const auto is_high = [&](const StepReport& step) {
    return step.loss > high && step.grad_norm > 3 * first.grad_norm;
  };
  for (std::size_t index = 0; index + kFewestSince < steps.size(); ++index) {
    if (!std::ranges::all_of(steps.subspan(index, kHigh), is_high)) continue;
    return Finding{Severity::critical,
                   "diverged",
                   "The run has collapsed, because the learning rate is too high",
                   fmt::format("the loss blew up to {:.3g}, and is now {:.3g}, where it began at {:.3g}",
                               usual_loss(steps.subspan(index, kHigh)), now, start),
                   lower_rate(run, steps.first(index), NAN),
                   run.suspects(steps[index].step),
                   steps[index].step,
                   true};
  }
  return std::nullopt;
}

// Most matrices have a large stride, whether or not the loss shows it yet.
std::optional<Finding> large_updates(const ExaminedRun& run, Steps steps, const MatrixMeasure& stride) {
  if (!(stride.usual >= kLargeStride)) return std::nullopt;
  const bool has_ended =
      !run.manifest().finite || (!steps.empty() && std::ranges::all_of(last_of(steps, 5), overflowed));
  if (run.manifest().counts.applied < kFewestUpdates && !has_ended) return std::nullopt;
  const auto first = std::ranges::find_if(run.steps(), [&](const StepReport& step) {
    return step.lr * stride.usual >= kLargeStride * run.peak_lr();
  });
  return Finding{Severity::serious,
                 "large_updates",
                 "The learning rate is too high for these weights",
                 stride_text(stride, run.peak_lr()),
                 lower_rate(run, {}, stride.usual),
                 stride.highest,
                 first == run.steps().end() ? std::nullopt : std::optional(first->step),
                 true};
}

// Until Adam's moments have settled, it moves every weight by the whole rate.
// So this is a run that began at half its peak rate or more, whose norm doubled within 10 steps, and in which
// either the loss jumped too or the first updates were large.
std::optional<Finding> missing_warmup(const ExaminedRun& run, Steps steps) {
  if (!run.remembers_start() || std::ssize(steps) < kFewestUpdates) return std::nullopt;
  const double peak = std::ranges::max(steps, {}, &StepReport::lr).lr;
  if (std::ranges::max(first_of(steps, 3), {}, &StepReport::lr).lr < peak / 2) return std::nullopt;
  const MatrixMeasure stride = run.measure([&](const TensorSurvey& matrix) {
    return matrix.is_adam() ? run.rate_of(matrix, peak) * matrix.eps_factor() / weight_size(matrix) : 0;
  });
  const StepReport& first = steps.front();
  const Steps early = steps.subspan(1, 9);
  const double norm =
      std::ranges::max(early, {}, [](const StepReport& step) { return step.grad_norm; }).grad_norm;
  const std::vector<double> losses = losses_of(early);
  const double loss = losses.empty() || !first.loss ? NAN : std::ranges::max(losses);
  const double start = first.loss.value_or(NAN);
  const bool loss_jumped = loss > start + std::max(0.5 * std::abs(start), 8 * loss_noise(steps));
  if (!(norm >= 2 * first.grad_norm) || !(loss_jumped || stride.usual >= kLargeStride)) return std::nullopt;
  const std::int64_t length = std::max(run.config().schedule.total_steps, run.manifest().counts.applied);
  return Finding{Severity::warning,
                 "missing_warmup",
                 "The run started at its full rate, and stumbled",
                 fmt::format("within 10 steps at a rate of {:.2g}, {}", peak,
                             loss_jumped ? fmt::format("the loss rose from {:.3g} to {:.3g}", start, loss)
                                         : fmt::format("the gradient norm rose from {:.3g} to {:.3g}",
                                                       first.grad_norm, norm)),
                 fmt::format("use a schedule that warms up, and set schedule.warmup_steps to {}; if that is "
                             "not enough, lower the rate too",
                             std::clamp<std::int64_t>(length / 4, 10, 1000)),
                 run.suspects(early.front().step),
                 first.step,
                 true};
}

// At a suitable rate, a run soon uses up the direction that all batches agree on, and m falls to their noise.
// Here, after 100 steps and the warmup, m is still twice as large as noise would make it, and the rate is
// below 1/2000 of the weights' size.
std::optional<Finding> small_updates(const ExaminedRun& run, Steps steps) {
  constexpr std::int64_t kFewest = 100;
  constexpr double kSmallStride = 5e-4;
  const std::vector<double> rates = applied_values(steps, &StepReport::lr);
  if (std::ssize(rates) < kFewest || rates.back() > rates[rates.size() - 2]) return std::nullopt;
  const double peak = std::ranges::max(rates);
  const MatrixMeasure agreement = run.measure([&](const TensorSurvey& matrix) {
    if (!matrix.is_adam() || run.rate_of(matrix, peak) > kSmallStride * weight_size(matrix)) return 0.0;
    return matrix.direction_rms() / matrix.usual_direction.value();
  });
  if (agreement.example == nullptr || agreement.usual < 2 || peak == 0) return std::nullopt;
  return Finding{
      Severity::warning,
      "small_updates",
      "The learning rate is too low to get anywhere",
      fmt::format("after {} steps the gradients still point the same way from step to step, while a step "
                  "at a rate of {:.2g} moves the weights by less than {:g}% of their size",
                  run.manifest().counts.applied, peak, 100 * kSmallStride),
      fmt::format("raise {} to {:.1g}, and check that the loop advances its scheduler", run.rate_key(),
                  10 * peak),
      agreement.highest};
}

}  // namespace

void examine_rate(const ExaminedRun& run, Diagnosis& diagnosis) {
  const Steps steps = run.settled(run.steps());
  // Weights that have been decayed to nothing make any rate look high.
  const MatrixMeasure stride = diagnosis.has_harm() ? MatrixMeasure{} : run.stride();
  const bool has_other_cause = !diagnosis.causes.empty();
  const bool rate_is_high = stride.usual >= kLargeStride;
  // A batch can blow SGD's momentum up, and with it the stride, so only a rate that is high in itself comes
  // first.
  const bool is_self_evident = rate_is_high && stride.example->usual_direction;
  if (!is_self_evident && add_to(diagnosis.causes, bad_batch(run, steps))) return;

  if (const std::optional<LossRise> rise = find_loss_rise(steps); rise && !diagnosis.has_harm()) {
    if (has_diverged(*rise, stride.usual))
      return diagnosis.causes.push_back(diverged(run, steps, *rise, stride));
    if (rise->is_clear && std::isfinite(rise->now)) {
      diagnosis.notices.push_back(
          fmt::format("the loss rose from {:.3g} at step {}, and is now {:.3g}; the gradients are calm, so "
                      "the data may have changed",
                      rise->best, steps[rise->onset].step, rise->now));
    }
  }
  if (add_to(diagnosis.causes, large_updates(run, steps, stride)) || has_other_cause) return;
  if (add_to(diagnosis.causes, collapsed(run, steps))) return;
  if (!add_to(diagnosis.causes, missing_warmup(run, steps)))
    add_to(diagnosis.causes, small_updates(run, steps));
}

}  // namespace fp8opt::cli
