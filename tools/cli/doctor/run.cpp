#include "tools/cli/doctor/run.h"

#include <map>

#include "tools/cli/checkpoints/earlier.h"

namespace fp8opt::cli {
namespace {

using Scores = std::vector<std::pair<double, std::string>>;

std::vector<std::string> highest_of(Scores scores) {
  constexpr std::size_t kMostNamed = 3;
  std::ranges::stable_sort(scores, std::greater<>(), &Scores::value_type::first);
  std::vector<std::string> names;
  for (const auto& [score, name] : scores) {
    if (names.size() < kMostNamed && score > 0) names.push_back(name);
  }
  return names;
}

// How much each tensor's highest finite norm in `during` is above its usual one `before`.
Scores growth_of_norms(Steps before, Steps during) {
  std::map<std::string_view, std::vector<double>> usual;
  for (const StepReport& step : before) {
    for (const auto& [name, norm] : step.tensor_norms) {
      if (std::isfinite(norm)) usual[name].push_back(norm);
    }
  }
  std::map<std::string_view, double> highest;
  for (const StepReport& step : during) {
    for (const auto& [name, norm] : step.tensor_norms) {
      if (std::isfinite(norm)) highest[name] = std::max(highest[name], norm);
    }
  }
  Scores scores;
  for (const auto& [name, norm] : highest)
    scores.emplace_back(norm - (usual.contains(name) ? median(usual[name]) : 0), name);
  return scores;
}

}  // namespace

ExaminedRun::ExaminedRun(const CheckpointReader& reader)
    : reader_(reader), config_(saved_config(manifest())) {
  constexpr std::int64_t kMostSteps = 100'000;
  verify_all(reader, show_progress);
  tensors_ = survey_state(reader, config_);
  for (const StepReport& step : manifest().history) peak_lr_ = std::max(peak_lr_, step.lr);

  // Another stage may have other data, and so a loss that cannot be compared.
  steps_ = history_of_run(reader, kMostSteps);
  std::int64_t applied = manifest().counts.applied - config_.schedule.stage_start;
  auto first = steps_.end();
  for (; first != steps_.begin() && (applied > 0 || (first - 1)->skipped); --first)
    applied -= (first - 1)->skipped ? 0 : 1;
  steps_.erase(steps_.begin(), first);
  remembers_start_ = applied == 0;
}

Steps ExaminedRun::settled(Steps steps) const {
  if (steps.empty() || steps.front().step != 1 || !config_.loss_scale.dynamic ||
      manifest().scaler.override_scale)
    return steps;
  return {std::ranges::find_if(steps, [](const StepReport& step) { return !overflowed(step); }), steps.end()};
}

// A loop that sets the rates itself leaves them all at 0 at the end of a decay, and their ratios with them.
double ExaminedRun::rate_of(const TensorSurvey& tensor, double lr) const {
  const double base = manifest().groups.front().hyperparameters.lr;
  if (base > 0) return tensor.rates().lr * lr / base;
  if (tensor.rates().lr > 0) return tensor.rates().lr;
  const auto first =
      std::ranges::find_if(tensors_, [](const TensorSurvey& each) { return each.tensor->group == 0; });
  return tensor.tensor->group == (first == tensors_.end() ? 1 : 0) ? lr : 0;
}

std::string ExaminedRun::rate_key() const {
  const ScheduleConfig& schedule = config_.schedule;
  return schedule.type != ScheduleType::constant && schedule.max_lr != 0 ? "schedule.max_lr" : "optimizer.lr";
}

MatrixMeasure ExaminedRun::measure(
    const std::function<std::optional<double>(const TensorSurvey&)>& of) const {
  std::vector<std::pair<double, const TensorSurvey*>> values;
  Scores scores;
  for (const TensorSurvey& tensor : tensors_) {
    if (!tensor.matrix() || tensor.tensor->counts.updates == 0) continue;
    const std::optional<double> value = of(tensor);
    if (!value || std::isnan(*value)) continue;
    values.emplace_back(*value, &tensor);
    scores.emplace_back(*value, tensor.name());
  }
  if (values.empty()) return {};
  std::ranges::sort(values);
  const auto [usual, example] = values[values.size() * 2 / 5];
  return {usual, example, highest_of(std::move(scores))};
}

MatrixMeasure ExaminedRun::stride(bool with_eps) const {
  return measure([&](const TensorSurvey& matrix) -> std::optional<double> {
    const double rate = rate_of(matrix, peak_lr_);
    if (rate == 0 || matrix.weight_squares == 0 || !matrix.optimizer) return std::nullopt;
    const double direction = matrix.usual_direction.value_or(matrix.direction_rms());
    return rate * direction * (with_eps ? matrix.eps_factor() : 1) / weight_size(matrix);
  });
}

std::vector<std::string> ExaminedRun::suspects(std::int64_t step) const {
  const auto at = std::ranges::lower_bound(steps_, step, {}, &StepReport::step);
  const Steps after{at, steps_.end()};
  std::vector<std::string> names =
      highest_of(growth_of_norms(last_of({steps_.begin(), at}, 20), first_of(after, 5)));
  if (!names.empty()) return names;
  const Steps soon = first_of(after, 20);
  const auto overflow =
      std::ranges::find_if(soon, [](const StepReport& each) { return !each.overflow_parameter.empty(); });
  if (overflow != soon.end()) return {overflow->overflow_parameter};
  Scores scores;
  for (const TensorSurvey& tensor : tensors_) scores.emplace_back(tensor.gradient_squares, tensor.name());
  return highest_of(std::move(scores));
}

double weight_size(const TensorSurvey& matrix) {
  constexpr std::int64_t kThinnest = 32;  // LoRA's factors start as small as the matrix that they adapt
  const std::int64_t side = std::max<std::int64_t>(matrix.matrix().value().shorter(), kThinnest);
  return std::min(matrix.weight_rms(), 1.5 / std::sqrt(side));
}

}  // namespace fp8opt::cli
