// Steps that are lost: to overflow, to the spike guard, or to the loop's vetoes.
#include "base/text.h"
#include "tools/cli/doctor/findings.h"

namespace fp8opt::cli {
namespace {

using detail::quote;

std::int64_t count_overflows(Steps steps) { return std::ranges::count_if(steps, overflowed); }

// Each growth of a dynamic scale is a probe, and may cost one round of hysteresis.
std::int64_t unexplained_overflows(Steps steps, const Config& config) {
  std::int64_t probes = config.loss_scale.dynamic ? 1 : 0;
  for (std::size_t index = 1; index < steps.size(); ++index) {
    probes += steps[index].loss_scale > steps[index - 1].loss_scale ? 1 : 0;
  }
  return count_overflows(steps) - probes * config.loss_scale.hysteresis;
}

// The last steps, as far back as they all are of one kind.
Steps last_that(Steps steps, const std::function<bool(const StepReport&)>& holds) {
  return {std::find_if_not(steps.rbegin(), steps.rend(), holds).base(), steps.end()};
}

constexpr const char* kForwardAdvice =
    "look for Inf or NaN in the data, and for a forward pass that overflows FP16, since the loss itself is "
    "not "
    "finite and no loss scale can mend that";

bool loss_is_broken(Steps steps) {
  std::vector<StepReport> lost;
  std::ranges::copy_if(last_of(steps, 50), std::back_inserter(lost), overflowed);
  return std::isinf(usual_loss(lost));
}

std::string overflow_advice(const ExaminedRun& run, Steps steps) {
  if (loss_is_broken(steps)) return kForwardAdvice;
  if (steps.back().loss_scale <= 1)
    return "examine the batches of those steps and the layer that overflows, since the loss scale is not the "
           "cause";
  if (run.manifest().scaler.override_scale) return "end the override of the loss scale, or lower it";
  if (!run.config().loss_scale.dynamic)
    return "set loss_scale.dynamic to true, so that it finds a scale that fits";
  return "raise loss_scale.window, so that a higher scale is tried less often";
}

std::vector<std::string> last_to_overflow(Steps steps) {
  const auto last = std::find_if(steps.rbegin(), steps.rend(),
                                 [](const StepReport& step) { return !step.overflow_parameter.empty(); });
  return last == steps.rend() ? std::vector<std::string>{} : std::vector{last->overflow_parameter};
}

// The scale is 1/256 or less of one that carried a step in the history, or it overflows at its floor.
std::optional<Finding> collapsing_scale(const ExaminedRun& run) {
  constexpr float kCollapse = 256;
  const Manifest& manifest = run.manifest();
  const LossScaleConfig& scaler = run.config().loss_scale;
  if (!scaler.dynamic || manifest.scaler.override_scale || manifest.history.empty()) return std::nullopt;
  const StepReport* peak = nullptr;
  for (const StepReport& step : manifest.history) {
    // Gradients of zero survive any scale, so they do not show what a scale can carry.
    const bool carried = is_clean(step) && step.grad_norm > 0;
    if (carried && (peak == nullptr || step.loss_scale >= peak->loss_scale)) peak = &step;
  }
  const double scale = manifest.scaler.scale;
  const bool fell = peak != nullptr && peak->loss_scale >= kCollapse * scale;
  const bool stuck = scale <= static_cast<float>(scaler.min) && overflowed(manifest.history.back());
  if (!fell && !stuck) return std::nullopt;
  std::string evidence = fmt::format("the scale is {} at step {}", scale, manifest.step());
  if (peak != nullptr)
    evidence += fmt::format(", and step {} was clean at {}", peak->step, double{peak->loss_scale});
  if (stuck) evidence += "; it is at its floor, and the last step still overflowed";
  std::string advice = "keep the gradients in bf16, or examine the layer that overflows";
  if (peak != nullptr) advice = fmt::format("lower {}, or keep the gradients in bf16", run.rate_key());
  return Finding{
      stuck ? Severity::critical : Severity::serious,
      "scale_collapse",
      "The loss scale has collapsed",
      evidence,
      loss_is_broken(manifest.history) ? kForwardAdvice : advice + "; a lower loss_scale.min only hides it",
      last_to_overflow(manifest.history),
      peak == nullptr ? manifest.history.front().step : peak->step + 1,
      peak != nullptr};
}

// At least 10 steps, and a fifth of all, were lost to overflow.
std::optional<Finding> frequent_skips(const ExaminedRun& run) {
  constexpr std::int64_t kFewest = 10;
  const Steps steps = run.settled(run.manifest().history);
  const auto is_lost = [](const StepReport& step) {
    return overflowed(step) || step.skip_reason == SkipReason::norm_too_large;
  };
  const std::int64_t skips = std::ranges::count_if(steps, is_lost);
  if (skips < kFewest || skips * 5 < std::ssize(steps)) return std::nullopt;
  const bool released = run.config().gradients == GradientMode::released;
  return Finding{
      skips * 2 > std::ssize(steps) ? Severity::serious : Severity::warning,
      "frequent_skips",
      released ? "Many steps skip some tensors" : "Many steps are skipped",
      fmt::format("{} of the last {} steps were lost to overflow{}, at a loss scale that is now {}", skips,
                  steps.size(), released ? ", wholly or in part" : "", double{steps.back().loss_scale}),
      overflow_advice(run, steps),
      last_to_overflow(steps),
      std::ranges::find_if(steps, is_lost)->step};
}

// At least 10 steps, and a twentieth of all, were skipped by spike_threshold.
std::optional<Finding> frequent_spikes(const ExaminedRun& run) {
  constexpr std::int64_t kFewest = 10;
  const Steps steps = run.manifest().history;
  const std::int64_t spikes = std::ranges::count_if(steps, is_spike);
  if (spikes < kFewest || spikes * 20 < std::ssize(steps)) return std::nullopt;
  std::string evidence = fmt::format("{} of the last {} steps had a norm above {} times the recent ones",
                                     spikes, steps.size(), run.config().spike_threshold);
  const StepReport& last = *std::find_if(steps.rbegin(), steps.rend(), is_spike);
  if (const auto* largest = largest_tensor(last))
    evidence +=
        fmt::format("; in step {} the largest gradient was that of {}", last.step, quote(largest->first));
  return Finding{Severity::warning,
                 "frequent_spikes",
                 "Many steps are skipped as spikes",
                 evidence,
                 fmt::format("examine their batches, and lower {} if those are ordinary", run.rate_key()),
                 run.suspects(last.step),
                 std::ranges::find_if(steps, is_spike)->step};
}

// The history names only the first tensor of a step, so the lifetime counts tell one tensor from all.
// It takes 5 overflows more than the scale's growth explains, and over half of all to be one tensor's alone.
std::optional<Finding> overflow_source(const ExaminedRun& run) {
  constexpr std::int64_t kFewest = 5;
  const Manifest& manifest = run.manifest();
  const Steps steps = run.settled(manifest.history);
  if (manifest.tensors.size() < 2 || unexplained_overflows(steps, run.config()) < kFewest)
    return std::nullopt;
  std::vector<const TensorRecord*> ranked = select_tensors(manifest);
  std::ranges::stable_sort(ranked, std::greater<>(),
                           [](const TensorRecord* each) { return each->counts.overflows; });
  const TensorRecord& top = *ranked[0];
  const TensorRecord& next = *ranked[1];
  const std::int64_t opening_skips = std::ssize(manifest.history) - std::ssize(steps);
  const std::int64_t alone = top.counts.overflows - next.counts.overflows;
  if (alone * 2 <= std::max(top.counts.overflows - opening_skips, count_overflows(steps)))
    return std::nullopt;
  const std::string of_all = run.config().gradients == GradientMode::released
                                 ? ""
                                 : fmt::format(" of {} skipped", manifest.counts.skipped);
  return Finding{
      Severity::serious,
      "overflow_source",
      quote(detail::label_of(top.key())) + " is behind most overflows",
      fmt::format("its gradient overflowed on {}{} steps; the next tensor, {}, on {}", top.counts.overflows,
                  of_all, quote(detail::label_of(next.key())), next.counts.overflows),
      "give this tensor a bf16 or f32 gradient, and examine the layer that produces it",
      {detail::label_of(top.key())}};
}

// The last 20 steps or more were all skipped, or had only gradients of zero.
std::optional<Finding> stalled(const ExaminedRun& run) {
  constexpr std::size_t kFewest = 20;
  const Steps steps = run.settled(run.steps());
  Steps idle = last_that(steps, &StepReport::skipped);
  std::string evidence = fmt::format("the last {} steps were all lost to overflow", idle.size());
  std::string advice;
  if (idle.size() < kFewest) {
    idle = last_that(steps, [](const StepReport& step) { return step.grad_norm == 0; });
    // A hinge loss can be met exactly.
    if (usual_loss(idle) == 0 && usual_loss(first_of(steps, 3)) > 0) return std::nullopt;
    evidence = fmt::format("every gradient of the last {} steps was zero", idle.size());
    advice =
        "check that the backward pass runs, that it reaches the gradients that the optimizer reads, and that "
        "they are not cleared before the step";
  } else if (const auto vetoes = std::ranges::count(idle, SkipReason::vetoed, &StepReport::skip_reason);
             vetoes * 2 > std::ssize(idle)) {
    evidence = fmt::format("the last {} steps were all skipped, {} of them because the loop called skip()",
                           idle.size(), vetoes);
    advice =
        "examine the condition under which the loop calls skip(), which may go on holding as long as nothing "
        "is updated";
  } else {
    advice = overflow_advice(run, idle);
  }
  if (idle.size() < kFewest) return std::nullopt;
  return Finding{Severity::critical,     "stalled",        "The run has stalled", evidence, advice,
                 last_to_overflow(idle), idle.front().step};
}

}  // namespace

void examine_skips(const ExaminedRun& run, Diagnosis& diagnosis) {
  const std::size_t before = diagnosis.symptoms.size();
  add_to(diagnosis.symptoms, collapsing_scale(run));
  // Under too high a static scale, the tensor with the largest gradients is only the first to overflow.
  const bool scale_is_to_blame = !run.config().loss_scale.dynamic && run.manifest().scaler.scale > 1;
  const std::optional<Finding> skips = frequent_skips(run);
  if (!skips || !scale_is_to_blame) add_to(diagnosis.symptoms, overflow_source(run));
  add_to(diagnosis.symptoms, skips);
  const bool overflows_are_told =
      diagnosis.symptoms.size() > before && overflowed(run.manifest().history.back());
  const bool underflows = std::ranges::count(diagnosis.causes, "gradient_underflow", &Finding::id) != 0;
  if (!overflows_are_told && !underflows) add_to(diagnosis.symptoms, stalled(run));
  add_to(diagnosis.symptoms, frequent_spikes(run));
}

}  // namespace fp8opt::cli
