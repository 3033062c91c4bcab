// Settings that keep a run from learning at any rate: the decay, eps, a low loss scale and the schedule.
#include <set>

#include "base/text.h"
#include "runtime/resume/settings.h"
#include "tools/cli/doctor/findings.h"

namespace fp8opt::cli {
namespace {

using Rate = double Hyperparameters::*;

std::string key_of(const ExaminedRun& run, const TensorSurvey& tensor, std::string_view name, Rate rate) {
  if (tensor.rates().*rate == run.manifest().groups.front().hyperparameters.*rate)
    return fmt::format("optimizer.{}", name);
  return fmt::format("the {} of group {}", name, detail::quote(tensor.group->name));
}

bool decays_through_v(const TensorSurvey& tensor) {
  return tensor.optimizer == OptimizerType::adam || tensor.optimizer == OptimizerType::adagrad;
}

double usual_decay(const TensorSurvey& tensor) {
  if (decays_through_v(tensor) || tensor.optimizer == OptimizerType::sgd) return 1e-4;
  return tensor.optimizer == OptimizerType::lion ? 1 : 0.1;
}

// A high rate shrinks the weights fast too, so the decay is blamed only if it is far above the usual one.
// It has to be 10 times that, and to take 0.8% or more off most matrices in each step.
std::optional<Finding> strong_decay(const ExaminedRun& run) {
  constexpr double kFastest = 0.008;
  const MatrixMeasure shrinking = run.measure([&](const TensorSurvey& matrix) {
    const double decay = matrix.rates().weight_decay;
    if (!matrix.optimizer || decay < 10 * usual_decay(matrix)) return 0.0;
    const double share = run.rate_of(matrix, run.peak_lr()) * decay;
    if (matrix.optimizer == OptimizerType::sgd) return share / (1 - matrix.momentum);
    if (!decays_through_v(matrix)) return share;
    return matrix.gradient_squares > 0 ? share / (matrix.gradient_rms() + matrix.rates().eps) : 0;
  });
  if (shrinking.example == nullptr || shrinking.usual < kFastest) return std::nullopt;
  const TensorSurvey& example = *shrinking.example;
  return Finding{
      Severity::serious,
      "strong_decay",
      "Weight decay wipes out what is learnt",
      fmt::format("a decay of {:g} halves most matrices within {:.0f} steps at the peak rate; {} has an RMS "
                  "of {:.2g}",
                  example.rates().weight_decay, std::max(2.0, std::ceil(std::log(2) / shrinking.usual)),
                  detail::quote(example.name()), example.weight_rms()),
      fmt::format("set {} to {:g}{}", key_of(run, example, "weight_decay", &Hyperparameters::weight_decay),
                  usual_decay(example),
                  example.optimizer == OptimizerType::adam
                      ? ", or use AdamW, for which this decay was perhaps meant"
                      : ""),
      shrinking.highest,
      1,
      true};
}

// Gradients also fall below eps when a model has learnt its data by heart, and then nothing is wrong.
// Otherwise an eps above 1e-7 is blamed if it makes the updates of most matrices 5 times smaller.
std::optional<Finding> large_eps(const ExaminedRun& run) {
  constexpr double kShrinking = 5;
  constexpr double kUsualEps = 1e-8;
  const MatrixMeasure shrinking = run.measure([](const TensorSurvey& matrix) {
    return matrix.is_adam() && matrix.rates().eps > 10 * kUsualEps ? 1 / matrix.eps_factor() : 1;
  });
  const Steps steps = run.settled(run.steps());
  const bool has_converged = usual_norm(first_of(steps, 20)) > 30 * usual_norm(last_of(steps, 20));
  if (shrinking.example == nullptr || shrinking.usual < kShrinking || has_converged) return std::nullopt;
  const TensorSurvey& example = *shrinking.example;
  std::string advice =
      fmt::format("set {} to {:g}", key_of(run, example, "eps", &Hyperparameters::eps), kUsualEps);
  if (const double stride = run.stride(false).usual; stride > kLargeStride / 2) {
    advice += fmt::format(" and {} to {:.1g}, since this rate is too high without that eps", run.rate_key(),
                          run.peak_lr() * kAdvisedStride / stride);
  }
  return Finding{
      Severity::serious,
      "large_eps",
      "eps is larger than the gradients",
      fmt::format("an eps of {:g} makes the updates of most matrices {:.0f} times smaller, or more",
                  example.rates().eps, shrinking.usual),
      advice,
      shrinking.highest};
}

// FP16 loses precision below 2^-14, and has only zero below 2^-24.
// The scaled gradients need an RMS below 2^-17. A dynamic scale that has overflowed is as high as it can be.
std::optional<Finding> gradient_underflow(const ExaminedRun& run) {
  constexpr double kSmallest = 0x1p-17;
  std::set<DType> types;
  double elements = 0;
  for (const TensorSurvey& each : run.tensors()) {
    types.insert(each.tensor->weight_dtype);
    elements += each.tensor->counts.updates > 0 ? static_cast<double>(each.count) : 0;
  }
  const bool is_dynamic = run.config().loss_scale.dynamic && !run.manifest().scaler.override_scale;
  if (detail::training_type(run.config().recipe, types) != DType::f16) return std::nullopt;
  if (is_dynamic && std::ranges::any_of(run.steps(), overflowed)) return std::nullopt;
  const Steps recent = last_of(run.steps(), 20);
  const double scale = recent.empty() ? 1 : recent.back().loss_scale;
  const double scaled = usual_norm(recent) * scale / std::sqrt(elements);
  if (!(scaled < kSmallest)) return std::nullopt;
  return Finding{Severity::serious, "gradient_underflow", "The loss scale is too low for FP16",
                 fmt::format("at a scale of {:g} the gradients have an RMS of {:.2g}, and FP16 loses "
                             "precision below 6.1e-05 and "
                             "everything below 6e-08",
                             scale, scaled),
                 fmt::format("set loss_scale.dynamic to true and loss_scale.initial to {}, and check that "
                             "the loss is multiplied by the scale",
                             std::max(65536.0, 16 * scale))};
}

// For 20 applied steps the rate has stood still at 1/5000 of its peak or less.
std::optional<Finding> frozen_schedule(const ExaminedRun& run) {
  constexpr double kFrozenShare = 2e-4;  // DeepSpeed's cosine ends at half of that
  const Steps steps = run.steps();
  if (steps.empty()) return std::nullopt;
  const ScheduleConfig& schedule = run.config().schedule;
  const double peak = std::max({std::ranges::max(steps, {}, &StepReport::lr).lr, schedule.max_lr,
                                run.manifest().groups.front().hyperparameters.lr});
  const double lr = steps.back().lr;
  const auto moves = [&](const TensorSurvey& tensor) {
    return run.rate_of(tensor, lr) > kFrozenShare * run.rate_of(tensor, peak);
  };
  const auto other =
      std::find_if(steps.rbegin(), steps.rend(), [&](const StepReport& step) { return step.lr != lr; });
  const Steps frozen{other.base(), steps.end()};
  const std::int64_t applied = std::ranges::count(frozen, false, &StepReport::skipped);
  if (applied < kFewestUpdates || lr > kFrozenShare * peak || std::ranges::any_of(run.tensors(), moves))
    return std::nullopt;
  std::string advice =
      "check that the loop advances its scheduler on every step, and gives it the run's length";
  if (schedule.total_steps > 0) {
    advice = fmt::format(
        "raise schedule.total_steps to {} or more, since the schedule ended after {} applied steps",
        schedule.steps_before + run.manifest().counts.applied - schedule.stage_start, schedule.total_steps);
  }
  return Finding{Severity::serious,
                 "frozen_schedule",
                 "The learning rate is stuck at or near zero",
                 fmt::format("it has been {:.2g} for the last {} applied steps", lr, applied),
                 advice,
                 {},
                 frozen.front().step};
}

}  // namespace

void examine_settings(const ExaminedRun& run, Diagnosis& diagnosis) {
  if (run.manifest().counts.applied < kFewestUpdates) return;
  for (const auto check : {frozen_schedule, gradient_underflow, strong_decay, large_eps})
    add_to(diagnosis.causes, check(run));
}

}  // namespace fp8opt::cli
