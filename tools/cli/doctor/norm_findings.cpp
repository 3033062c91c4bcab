// What the gradient norm shows by itself, which is all that there is where no loss was reported.
#include "base/text.h"
#include "tools/cli/doctor/findings.h"

namespace fp8opt::cli {
namespace {

// The median norm of the last 5 applied steps is 10 times that of the 25 or more before them. Hard examples
// may come in a row, so such norms must also have been rare until then.
std::optional<Finding> growing_norm(const ExaminedRun& run) {
  constexpr std::size_t kRecent = 5;
  constexpr std::size_t kFewest = 30;
  constexpr double kGrowth = 10;
  std::vector<StepReport> clean;
  std::ranges::copy_if(last_of(run.steps(), run.manifest().history.size()), std::back_inserter(clean),
                       is_clean);
  if (clean.size() < kFewest) return std::nullopt;
  const Steps steps = clean;
  const double before = usual_norm(steps.first(steps.size() - kRecent));
  const double now = usual_norm(steps.last(kRecent));
  if (before == 0 || now < kGrowth * before) return std::nullopt;
  std::size_t onset = steps.size() - kRecent;
  while (onset > 0 && steps[onset - 1].grad_norm > 2 * before) --onset;
  const auto is_as_large = [&](const StepReport& step) { return step.grad_norm > now / 2; };
  if (std::ranges::count_if(last_of(steps.first(onset), 200), is_as_large) >= 3) return std::nullopt;
  return Finding{
      Severity::serious,
      "norm_growth",
      "The gradient norm has run away",
      fmt::format("its median is {:.3g} over the last {} applied steps, and {:.3g} over the {} before", now,
                  kRecent, before, steps.size() - kRecent),
      fmt::format("lower {}, and check that the loop clears the gradients after each step", run.rate_key()),
      run.suspects(steps[onset].step),
      steps[onset].step,
      true};
}

bool loss_has_fallen(Steps steps) {
  const std::size_t window = window_for(steps);
  return usual_loss(last_of(steps, window)) < usual_loss(first_of(steps, window)) - loss_noise(steps);
}

// Many healthy runs clip every step, and more of their gradients would do a sick one no good. So only a limit
// that is odd in itself is a finding.
// It takes 19 in 20 of the last 100 to 200 steps to be clipped, the median one by half or more, and a loss
// that is not known to fall.
void examine_clipping(const ExaminedRun& run, Diagnosis& diagnosis) {
  constexpr std::size_t kFewest = 100;
  constexpr double kLeastUsualLimit = 0.1;
  const Config& config = run.config();
  const bool released = config.gradients == GradientMode::released;
  const double limit = released ? config.tensor_clipping : config.gradient_clipping;
  const std::vector<double> factors =
      applied_values(last_of(run.steps(), 2 * kFewest), &StepReport::clip_factor);
  const std::size_t clipped = std::ranges::count_if(factors, [](double factor) { return factor < 1; });
  if (limit == 0 || factors.size() < kFewest || clipped * 20 < factors.size() * 19) return;
  const double typical = median(factors);
  if (typical > 0.5) return;
  const std::string evidence = fmt::format(
      "{} of the last {} applied steps; {}, against a limit of {:.3g}", clipped, factors.size(),
      released ? fmt::format("in the median step, a tensor's gradient norm was {:.3g} times its running mean",
                             limit / typical)
               : fmt::format("the median norm is {:.3g}", limit / typical),
      limit);
  if (limit >= (released ? 2 : kLeastUsualLimit) || loss_has_fallen(run.steps()))
    return diagnosis.notices.push_back("clipping acted on " + evidence);
  const bool follows_size =
      std::ranges::any_of(run.tensors(), [](const TensorSurvey& each) { return !each.usual_direction; });
  std::string advice = released ? "raise tensor_clipping to 2" : "raise gradient_clipping to 1";
  if (follows_size)
    advice +=
        ", but only with a rate that is lower by as much, since this optimizer's steps grow with the "
        "gradients";
  diagnosis.symptoms.push_back(
      {Severity::warning, "constant_clipping",
       released ? "Nearly every step clips some tensor" : "Nearly every step is clipped", evidence, advice});
}

}  // namespace

void examine_norms(const ExaminedRun& run, Diagnosis& diagnosis) {
  add_to(diagnosis.symptoms, growing_norm(run));
  if (diagnosis.causes.empty() && diagnosis.symptoms.empty()) examine_clipping(run, diagnosis);
}

}  // namespace fp8opt::cli
