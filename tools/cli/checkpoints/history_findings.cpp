#include <algorithm>
#include <optional>
#include <span>

#include "base/text.h"
#include "tools/cli/checkpoints/findings.h"

namespace fp8opt::cli {
namespace {

using detail::label_of;
using detail::quote;

double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

bool is_clean(const StepReport& step) { return !step.skipped && !overflowed(step); }

// A field of the last `count` steps that were applied in full, oldest first.
std::vector<double> applied_values(const Manifest& manifest, double StepReport::*field, std::size_t count) {
  std::vector<double> values;
  for (const StepReport& step : manifest.history) {
    if (is_clean(step) && step.*field >= 0) values.push_back(step.*field);
  }
  if (values.size() > count) values.erase(values.begin(), values.end() - static_cast<std::ptrdiff_t>(count));
  return values;
}

// A dynamic scale starts too high on purpose, so the overflows that open a run say nothing.
std::span<const StepReport> settled_steps(const Manifest& manifest, const Config& config) {
  const std::vector<StepReport>& steps = manifest.history;
  if (steps.empty() || steps.front().step != 1 || !config.loss_scale.dynamic ||
      manifest.scaler.override_scale)
    return steps;
  return {std::ranges::find_if(steps, is_clean), steps.end()};
}

std::int64_t count_overflows(std::span<const StepReport> steps) {
  return std::ranges::count_if(steps, overflowed);
}

// Each growth of a dynamic scale is a probe, and may cost one round of hysteresis.
std::int64_t unexplained_overflows(std::span<const StepReport> steps, const Config& config) {
  std::int64_t probes = config.loss_scale.dynamic ? 1 : 0;
  for (std::size_t index = 1; index < steps.size(); ++index) {
    probes += steps[index].loss_scale > steps[index - 1].loss_scale ? 1 : 0;
  }
  return count_overflows(steps) - probes * config.loss_scale.hysteresis;
}

std::optional<Finding> collapsing_scale(const Manifest& manifest, const Config& config) {
  constexpr float kCollapse = 256;
  if (!config.loss_scale.dynamic || manifest.scaler.override_scale || manifest.history.empty())
    return std::nullopt;
  const StepReport* peak = nullptr;
  for (const StepReport& step : manifest.history) {
    // Gradients of zero survive any scale, so they do not show what a scale can carry.
    const bool carried = is_clean(step) && step.grad_norm > 0;
    if (carried && (peak == nullptr || step.loss_scale >= peak->loss_scale)) peak = &step;
  }
  const double scale = manifest.scaler.scale;
  const bool fell = peak != nullptr && peak->loss_scale >= kCollapse * scale;
  const bool stuck =
      scale <= static_cast<float>(config.loss_scale.min) && overflowed(manifest.history.back());
  if (!fell && !stuck) return std::nullopt;
  std::string evidence = fmt::format("the scale is {} at step {}", scale, manifest.step());
  if (peak != nullptr)
    evidence += fmt::format(", and step {} was clean at {}", peak->step, double{peak->loss_scale});
  if (stuck) evidence += "; it is at its floor, and the last step still overflowed";
  return Finding{
      stuck ? Severity::critical : Severity::serious, "scale_collapse", "The loss scale has collapsed",
      evidence,
      "resume from before the fall with a lower optimizer.lr and LoadOptions::keep_settings, or keep "
      "gradients in bf16; a lower loss_scale.min only hides it"};
}

std::optional<Finding> frequent_skips(const Manifest& manifest, const Config& config) {
  constexpr std::int64_t kFewest = 10;
  const std::span<const StepReport> steps = settled_steps(manifest, config);
  const std::int64_t skips = count_overflows(steps) +
                             std::ranges::count(steps, SkipReason::norm_too_large, &StepReport::skip_reason);
  if (skips < kFewest || skips * 5 < std::ssize(steps)) return std::nullopt;
  const bool released = config.gradients == GradientMode::released;
  return Finding{skips * 2 > std::ssize(steps) ? Severity::serious : Severity::warning, "frequent_skips",
                 released ? "Many steps leave tensors alone" : "Many steps are skipped",
                 fmt::format("{} of the last {} steps were lost to overflow{}", skips, steps.size(),
                             released ? ", wholly or in part" : ""),
                 config.loss_scale.dynamic ? "raise loss_scale.window, so that the scale is probed less often"
                                           : "set loss_scale.dynamic, or lower loss_scale.initial"};
}

std::optional<Finding> frequent_spikes(const Manifest& manifest, const Config& config) {
  constexpr std::int64_t kFewest = 10;
  const std::vector<StepReport>& steps = manifest.history;
  const std::int64_t spikes = std::ranges::count_if(steps, is_spike);
  if (spikes < kFewest || spikes * 20 < std::ssize(steps)) return std::nullopt;
  std::string evidence = fmt::format("{} of the last {} steps had a norm above {} times the recent ones",
                                     spikes, steps.size(), config.spike_threshold);
  const StepReport& last = *std::find_if(steps.rbegin(), steps.rend(), is_spike);
  if (const auto* largest = largest_tensor(last))
    evidence +=
        fmt::format("; in step {} the largest gradient was that of {}", last.step, quote(largest->first));
  return Finding{
      Severity::warning, "frequent_spikes", "Many steps are skipped as spikes", evidence,
      "examine their batches, lower optimizer.lr, or raise spike_threshold if such norms are usual"};
}

// The history names only the first tensor of a step, so the lifetime counts tell one tensor from all.
std::optional<Finding> overflow_source(const Manifest& manifest, const Config& config) {
  constexpr std::int64_t kFewest = 5;
  const std::span<const StepReport> steps = settled_steps(manifest, config);
  if (manifest.tensors.size() < 2 || unexplained_overflows(steps, config) < kFewest) return std::nullopt;
  std::vector<const TensorRecord*> ranked = select_tensors(manifest);
  std::ranges::stable_sort(ranked, std::greater<>(),
                           [](const TensorRecord* each) { return each->counts.overflows; });
  const TensorRecord& top = *ranked[0];
  const TensorRecord& next = *ranked[1];
  const std::int64_t opening_skips = std::ssize(manifest.history) - std::ssize(steps);
  const std::int64_t alone = top.counts.overflows - next.counts.overflows;
  if (alone * 2 <= std::max(top.counts.overflows - opening_skips, count_overflows(steps)))
    return std::nullopt;
  const std::string of_all = config.gradients == GradientMode::released
                                 ? ""
                                 : fmt::format(" of {} skipped", manifest.counts.skipped);
  return Finding{
      Severity::serious, "overflow_source", quote(label_of(top.key())) + " is behind most overflows",
      fmt::format("its gradient overflowed on {}{} steps; the next tensor, {}, on {}", top.counts.overflows,
                  of_all, quote(label_of(next.key())), next.counts.overflows),
      "give this tensor a bf16 or f32 gradient, and examine the layer that produces it"};
}

std::optional<Finding> constant_clipping(const Manifest& manifest, const Config& config) {
  constexpr std::size_t kWindow = 200;
  constexpr std::size_t kFewest = 100;
  const std::vector<double> factors = applied_values(manifest, &StepReport::clip_factor, kWindow);
  const std::size_t clipped = std::ranges::count_if(factors, [](double factor) { return factor < 1; });
  if (factors.size() < kFewest || clipped * 20 < factors.size() * 19) return std::nullopt;
  const double typical = median(factors);
  if (typical > 0.5) return std::nullopt;
  if (config.gradients == GradientMode::released) {
    if (config.tensor_clipping == 0) return std::nullopt;  // an earlier part of the run clipped
    return Finding{
        Severity::warning, "constant_clipping", "Nearly every step clips some tensor",
        fmt::format("{} of the last {} applied steps; in the median one, a norm was {:.3g} times "
                    "its tensor's mean, against a limit of {:.3g}",
                    clipped, factors.size(), config.tensor_clipping / typical, config.tensor_clipping),
        fmt::format("raise tensor_clipping to about {:.2g}, or hold the gradients and clip their global norm",
                    2 * config.tensor_clipping / typical)};
  }
  if (config.gradient_clipping == 0) return std::nullopt;
  const double norm = config.gradient_clipping / typical;
  return Finding{
      Severity::warning, "constant_clipping", "Nearly every step is clipped",
      fmt::format("{} of the last {} applied steps; the median norm is {:.3g} against a limit of {:.3g}",
                  clipped, factors.size(), norm, config.gradient_clipping),
      fmt::format(
          "raise gradient_clipping to about {:.2g}, or check that the loss is a mean and is divided by "
          "the accumulation steps",
          2 * norm)};
}

std::optional<Finding> growing_norm(const Manifest& manifest, const Config& /*config*/) {
  constexpr std::ptrdiff_t kRecent = 5;
  constexpr std::ptrdiff_t kFewest = 30;
  constexpr double kGrowth = 10;
  const std::vector<double> norms = applied_values(manifest, &StepReport::grad_norm, manifest.history.size());
  if (std::ssize(norms) < kFewest) return std::nullopt;
  const double before = median({norms.begin(), norms.end() - kRecent});
  const double now = median({norms.end() - kRecent, norms.end()});
  if (before == 0 || now < kGrowth * before) return std::nullopt;
  return Finding{
      Severity::serious, "norm_growth", "The gradient norm has run away",
      fmt::format("its median is {:.3g} over the last {} applied steps, and {:.3g} over the {} before", now,
                  kRecent, before, std::ssize(norms) - kRecent),
      "resume from before the rise with a lower optimizer.lr and LoadOptions::keep_settings"};
}

std::optional<Finding> drifted_replicas(const Manifest& manifest, const Config& /*config*/) {
  const auto first = std::ranges::find(manifest.tensors, true, &TensorRecord::drifted);
  if (first == manifest.tensors.end()) return std::nullopt;
  return Finding{Severity::serious, "replica_drift",
                 "Replicas had drifted apart, and only one of each was saved",
                 fmt::format("in {} of {} tensors, the first being {}",
                             std::ranges::count(manifest.tensors, true, &TensorRecord::drifted),
                             manifest.tensors.size(), quote(label_of(first->key()))),
                 "reduce their gradients before the step, or set Parameter::expert or Parameter::place if "
                 "they are not replicas"};
}

}  // namespace

std::vector<Finding> history_findings(const Manifest& manifest, const Config& config) {
  std::vector<Finding> findings;
  for (const auto check : {collapsing_scale, overflow_source, growing_norm, drifted_replicas, frequent_skips,
                           frequent_spikes, constant_clipping}) {
    if (const std::optional<Finding> finding = check(manifest, config)) findings.push_back(*finding);
  }
  return findings;
}

}  // namespace fp8opt::cli
