#include "tools/cli/doctor/loss_rise.h"

namespace fp8opt::cli {
namespace {

constexpr std::size_t kNoiseSteps = 50;

// The losses that were reported, with the median of the last few at each.
class LossCurve {
 public:
  explicit LossCurve(Steps steps) : steps_(steps), losses_(losses_of(steps)), window_(window_for(steps)) {
    for (std::size_t index = 0; index < steps.size(); ++index) {
      if (steps[index].loss) places_.push_back(index);
    }
    for (std::size_t point = 0; point < losses_.size(); ++point)
      levels_.push_back(median_of(point + 1 - std::min(window_, point + 1), point + 1));
  }

  std::optional<LossRise> rise() const {
    if (losses_.size() < 3) return std::nullopt;
    const std::size_t lowest = std::ranges::min_element(levels_) - levels_.begin();
    const double best = levels_[lowest];
    const double now = levels_.back();
    if (!std::isfinite(best)) return std::nullopt;
    const double noise = loss_noise(last_of(steps_.first(places_[lowest] + 1), kNoiseSteps));
    const double noise_now = loss_noise(last_of(steps_, kNoiseSteps));
    const double gain = std::isfinite(levels_.front()) ? levels_.front() - best : 0;
    // A rise has to exceed the noise, a fifth of the best loss, and a tenth of all that the run has gained.
    const double margin = std::max({3 * noise, 0.2 * std::abs(best), 0.1 * gain});

    const std::optional<std::size_t> first = first_lasting_above(lowest, best + margin);
    if (!first) return std::nullopt;
    const double worst =
        *std::max_element(losses_.begin() + static_cast<std::ptrdiff_t>(*first), losses_.end());
    const bool stays_up = now > best + margin;
    // After a far larger jump, it is enough that the loss has not come all the way back.
    const bool blew_up = worst > std::max(best + 3 * margin, now + 8 * noise_now) && now > best + margin / 2;
    if (!stays_up && !blew_up) return std::nullopt;
    const bool is_clear = blew_up || noise > 0 || now > best + 3 * noise_now;

    std::size_t onset = *first;
    const double calm = best + std::max(noise, margin / 4);
    while (onset > lowest + 1 && std::max(levels_[onset - 1], losses_[onset - 1]) > calm) --onset;
    return described({places_[onset], best, now, now >= levels_.front(), is_clear, NAN, NAN, false}, *first);
  }

 private:
  double median_of(std::size_t begin, std::size_t end) const {
    return median({losses_.data() + begin, losses_.data() + std::min(end, losses_.size())});
  }

  std::optional<std::size_t> first_lasting_above(std::size_t lowest, double limit) const {
    for (std::size_t point = lowest + 1 - std::min(lowest, window_ / 2); point < losses_.size(); ++point) {
      if (losses_[point] > limit && median_of(point, point + window_) > limit) return point;
    }
    return std::nullopt;
  }

  LossRise described(LossRise rise, std::size_t first) const {
    const Steps before = steps_.first(places_[first]);
    const double usual = usual_norm(last_of(steps_.first(rise.onset), 20));
    const Steps rising = first_of(steps_.subspan(rise.onset), places_[first] - rise.onset + 20);
    const std::vector<double> norms = applied_values(rising, &StepReport::grad_norm);
    if (!norms.empty()) rise.highest_norm = std::ranges::max(norms) / usual;
    rise.norm_now = usual_norm(last_of(steps_, window_)) / usual;

    const bool was_calm =
        before.size() >= 10 && std::ranges::all_of(last_of(before, 3), [&](const StepReport& step) {
          return step.grad_norm < 3 * usual;
        });
    const double later =
        *std::max_element(levels_.begin() + static_cast<std::ptrdiff_t>(first), levels_.end());
    rise.is_abrupt = was_calm && losses_[first] - rise.best >= 0.7 * (later - rise.best);
    return rise;
  }

  Steps steps_;
  std::vector<double> losses_;
  std::size_t window_;
  std::vector<std::size_t> places_;
  std::vector<double> levels_;
};

}  // namespace

std::optional<LossRise> find_loss_rise(Steps steps) { return LossCurve(steps).rise(); }

}  // namespace fp8opt::cli
