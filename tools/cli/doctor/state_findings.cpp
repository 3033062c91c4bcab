// Faults of the saved values themselves.
#include "base/text.h"
#include "tools/cli/checkpoints/array_stats.h"
#include "tools/cli/doctor/findings.h"

namespace fp8opt::cli {
namespace {

std::optional<Finding> nonfinite_state(const ExaminedRun& run) {
  std::vector<ArrayStats> bad = collect_stats(run.reader(), select_tensors(run.manifest()));
  std::erase_if(bad, [](const ArrayStats& stats) { return stats.nonfinite == 0; });
  if (bad.empty()) return std::nullopt;
  const ArrayStats worst = std::ranges::max(bad, {}, &ArrayStats::nonfinite);
  const std::string name = detail::label_of(worst.tensor->key());
  return Finding{Severity::critical,
                 "nonfinite_state",
                 "The state holds values that are not finite",
                 fmt::format("{} of {} values of {} in {}; arrays affected: {}", worst.nonfinite, worst.count,
                             detail::quote(worst.role_name), detail::quote(name), bad.size()),
                 "lower " + run.rate_key(),
                 {name},
                 std::nullopt,
                 true};
}

std::optional<Finding> drifted_replicas(const Manifest& manifest) {
  const auto first = std::ranges::find(manifest.tensors, true, &TensorRecord::drifted);
  if (first == manifest.tensors.end()) return std::nullopt;
  return Finding{Severity::serious,
                 "replica_drift",
                 "Replicas had drifted apart, and only one of each was saved",
                 fmt::format("in {} of {} tensors, the first being {}",
                             std::ranges::count(manifest.tensors, true, &TensorRecord::drifted),
                             manifest.tensors.size(), detail::quote(detail::label_of(first->key()))),
                 "reduce their gradients before the step, or set Parameter::expert or Parameter::place if "
                 "they are not replicas",
                 {detail::label_of(first->key())}};
}

// Where v is zero and |m| exceeds eps, nothing but eps divides the update.
std::optional<Finding> dead_variance(std::vector<TensorSurvey> tensors) {
  std::erase_if(tensors, [](const TensorSurvey& each) { return each.dead_v == 0; });
  if (tensors.empty()) return std::nullopt;
  const TensorSurvey worst = std::ranges::max(tensors, {}, &TensorSurvey::dead_v);
  const std::string name = worst.name();
  return Finding{Severity::serious,
                 "dead_variance",
                 "Adam's v is zero where m is not, which blows the update up",
                 fmt::format("in {} of {} elements of {}; tensors affected: {}", worst.dead_v,
                             worst.tensor->stored_size(), detail::quote(name), tensors.size()),
                 "raise optimizer.eps; if the state was imported, export it again with v in fp32",
                 {name}};
}

// Rounding to nearest loses an update under half the spacing. Stochastic rounding keeps it on average, but at
// 1/64 of the spacing the noise that each step adds is eight times the update.
constexpr double kLeastNearestRatio = 0.5;
constexpr double kLeastStochasticRatio = 1.0 / 64;

// A tensor's next update over the spacing of its master's values.
struct Resolution {
  const TensorSurvey* survey;
  double ratio;
  double fp32_ratio;

  const detail::ArrayFormat& master() const { return survey->tensor->pieces.front().cut->arrays[0]; }
  bool is_lost() const {
    return ratio > 0 && ratio < (is_fp32(master()) ? kLeastNearestRatio : kLeastStochasticRatio);
  }
};

std::string advice_for_lost_updates(const ExaminedRun& run, const Resolution& worst) {
  constexpr double kHopeless = 1e-6;
  if (worst.fp32_ratio < kHopeless)
    return "look for layers that have died, since the gradients have vanished and no rate makes up for that";
  if (worst.fp32_ratio < kLeastNearestRatio) return "raise " + run.rate_key();
  const detail::GroupSettings group = saved_settings(run.config(), *worst.survey->group);
  const bool lean_is_wider = group.state == StatePrecision::minimal || worst.master().is_split();
  return fmt::format(
      R"(set {} to "{}")",
      group.state == run.config().state ? "fp8opt.state" : "the state of group " + detail::quote(group.name),
      lean_is_wider ? "lean" : "fp32");
}

// It is judged at the highest rate, so that the end of a decay is not taken for a fault. A few idle tensors
// are usual, so it takes a tenth of the parameters.
std::optional<Finding> lost_updates(const ExaminedRun& run) {
  const double peak = std::max(run.peak_lr(), run.manifest().groups.front().hyperparameters.lr);
  std::vector<Resolution> lost;
  std::int64_t live = 0;
  std::int64_t live_and_lost = 0;
  for (const TensorSurvey& each : run.tensors()) {
    const double update = run.rate_of(each, peak) * std::sqrt(each.direction_squares);
    const Resolution resolution{&each, update / std::sqrt(each.spacing_squares),
                                update / std::sqrt(each.fp32_spacing_squares)};
    live += each.live;
    if (!resolution.is_lost()) continue;
    live_and_lost += each.live;
    lost.push_back(resolution);
  }
  if (lost.empty() || live_and_lost * 10 < live) return std::nullopt;
  const Resolution worst = std::ranges::min(lost, {}, &Resolution::ratio);
  const std::string name = worst.survey->name();
  return Finding{
      Severity::warning,
      "lost_updates",
      "Updates are too small for the precision of the master weights",
      fmt::format("in {:.0f}% of the parameters; those of {} are {:.2g} of the spacing of its {} master",
                  100.0 * live_and_lost / live, detail::quote(name), worst.ratio,
                  format_text(*worst.survey->tensor, 0)),
      advice_for_lost_updates(run, worst),
      {name}};
}

}  // namespace

void examine_state(const ExaminedRun& run, Diagnosis& diagnosis) {
  // Whatever else is wrong has changed the size of the updates.
  if (diagnosis.causes.empty() && diagnosis.symptoms.empty()) add_to(diagnosis.symptoms, lost_updates(run));
  add_to(diagnosis.symptoms, nonfinite_state(run));
  add_to(diagnosis.causes, drifted_replicas(run.manifest()));
  add_to(diagnosis.causes, dead_variance(run.tensors()));
}

}  // namespace fp8opt::cli
