#include "runtime/state/step_state.h"

#include <algorithm>

#include "base/log.h"
#include "base/require.h"
#include "base/text.h"
#include "checkpoint/format/manifest.h"
#include "fp8opt/detail/optimizer/decide.h"
#include "fp8opt/detail/tensor/scales.h"

namespace fp8opt::detail {
namespace {

constexpr std::string_view kBookkeeping = "the step's bookkeeping";

void check_scale(float scale, std::string_view call) {
  if (!(scale >= 0x1p-126F) || !is_finite(scale)) {
    fail("{}: the scale is {}; it must be positive, normal and finite", call, scale);
  }
}

void check_lr(double lr) {
  if (!(lr >= 0) || !is_finite(static_cast<float>(lr))) {
    fail("set_lr: the rate is {}; it must be finite and not negative", lr);
  }
}

double largest_beta1(const ScheduleConfig& schedule, double configured) {
  if (schedule.type != ScheduleType::one_cycle || !schedule.cycle_momentum) return configured;
  return std::max(schedule.max_momentum, schedule.momentum_step_rate > 0 ? kGrownMomentum : 0);
}

}  // namespace

std::vector<GroupState> configured_groups(const Config& config) {
  std::vector<GroupState> all;
  for (int group = 0; group < group_count(config); ++group) {
    const OptimizerConfig own = optimizer_of_group(config, group);
    all.push_back({hyperparameters_of(own), hyperparameters_of(own), own.bias_correction});
  }
  return all;
}

void check_hyperparameters(const Hyperparameters& values, std::size_t group) {
  const auto named = [&](std::string_view setting) { return fmt::format("{} of group {}", setting, group); };
  require_not_negative(named("lr"), values.lr);
  require_not_negative(named("weight_decay"), values.weight_decay);
  require_below_one(named("beta1 or momentum"), values.beta1);
  require_below_one(named("beta2"), values.beta2);
  require_positive(named("eps"), values.eps);
}

StepState::StepState(const Ranks& ranks, const Sharding& sharding, const StateStore& store, Config config)
    : device_(ranks.device()),
      config_(std::move(config)),
      watches_betas_(group_count(config_)),
      parameters_(device_, std::vector<ParameterState>(store.plans().size()), kBookkeeping),
      groups_(device_, configured_groups(config_), kBookkeeping),
      scalars_(device_, 1, kBookkeeping),
      history_(device_, config_.history_length, "the history of steps"),
      tensor_tally_(
          device_, config_.gradients == GradientMode::released ? kTallyHeaderWords + ranks.world().size() : 0,
          kBookkeeping),
      weight_amax_(device_, sharding.amax_count(), kBookkeeping),
      loss_(device_, std::vector<ReportedLoss>(1), kBookkeeping),
      tensor_norms_(device_, config_, std::ssize(sharding.layout().tensors)),
      plan_{.parameters = store.device_plans(),
            .states = parameters_.data(),
            .groups = groups_.data(),
            .scalars = scalars_.data(),
            .history = history_.data(),
            .tensor_tally = tensor_tally_.data(),
            .weight_amax = weight_amax_.data(),
            .history_length = config_.history_length,
            .parameter_count = static_cast<std::int32_t>(parameters_.size()),
            .group_count = static_cast<std::int32_t>(groups_.size()),
            .amax_count = static_cast<std::int32_t>(weight_amax_.size()),
            .rank = ranks.world().rank(),
            .rank_count = ranks.world().size()} {
  tensor_norms_.describe(plan_);
  tally_ = {device_,
            static_cast<std::size_t>(plan_.tally_words() + (ranks.alone() ? 0 : ReplicaCheck::kWords)),
            kBookkeeping};
  plan_.tally = tally_.data();
  if (plan_.tensor_sum_count != 0)
    plan_.tensor_sums = reinterpret_cast<TensorSum*>(plan_.tally + plan_.tensor_sum_words());
  for (const TensorLayout& tensor : sharding.layout().tensors) {
    tensor_names_.push_back(label_of({tensor.name, tensor.expert}));
  }
  write_scalars({.scaler = {.scale = static_cast<float>(config_.loss_scale.initial),
                            .overflows_left = config_.loss_scale.hysteresis}});
  for (const ParameterPlan& plan : store.plans()) {
    if (plan.has_packed_moments() && ranks.world().rank() == 0) watches_betas_[plan.group] = true;
  }
  watch_configured_betas();
}

void StepState::watch_configured_betas() {
  const std::vector<GroupState> groups = configured_groups(config_);
  for (std::size_t group = 0; group < groups.size(); ++group) {
    const Hyperparameters& base = groups[group].base;
    watch_betas(group, largest_beta1(config_.schedule, base.beta1), base.beta2);
  }
}

// Above kMostBeta1, the jitter from rounding packed moments is many times the step. Above the root of beta2,
// Adam's own steps grow without bound once a gradient goes away, and take the roundings with them.
void StepState::watch_betas(std::size_t group, double beta1, double beta2) {
  constexpr double kMostBeta1 = 0.98;
  if (!watches_betas_[group] || (beta1 <= kMostBeta1 && beta1 * beta1 <= beta2)) return;
  watches_betas_.assign(watches_betas_.size(), false);
  log_warning(fmt::format(
      "beta1 reaches {} beside a beta2 of {}. The compact state follows Adam poorly if beta1 is above {}, or "
      "above the square root of beta2; choose the fp8 state for these betas",
      beta1, beta2, kMostBeta1));
}

// The settings and the scale in use follow from the rest.
void StepState::write_scalars(StepScalars scalars) {
  scalars.settings = {
      config_.loss_scale,        config_.schedule,        config_.optimizer.lr,
      config_.gradient_clipping, config_.tensor_clipping, config_.seed,
      config_.delayed_scaling,   config_.spike_threshold, static_cast<float>(config_.weight_average)};
  scalars.loss_scale = scale_in_use(scalars.scaler);
  scalars_.write(0, scalars);
  overridden_ = scalars.scaler.override_scale != 0;
}

StepReport StepState::report_of(const StepRecord& record) const {
  return {.step = record.step,
          .skipped = record.skip_reason != SkipReason::none,
          .skip_reason = record.skip_reason,
          .grad_norm = record.grad_norm,
          .dense_norm = record.dense_norm,
          .expert_norm = record.expert_norm,
          .clip_factor = record.clip_factor,
          .loss_scale = record.loss_scale,
          .lr = record.lr,
          .overflow_parameter =
              record.overflow_id < tensor_names_.size() ? tensor_names_[record.overflow_id] : "",
          .overflow_rank = record.overflow_rank,
          .loss = record.has_loss ? std::optional(record.loss) : std::nullopt};
}

StepReport StepState::assess(const StepScalars& scalars) const {
  const std::vector<std::uint64_t> tally = tally_.read();
  StepReport report = report_of(detail::assess(scalars, groups_.read(0), tally.data(), plan_.rank_count));
  tensor_norms_.add_measured(reinterpret_cast<const TensorSum*>(tally.data() + plan_.tensor_sum_words()),
                             tensor_names_, report);
  return report;
}

StepReport StepState::last_step(const StepScalars& scalars) const {
  const std::int64_t step = scalars.counts.applied + scalars.counts.skipped;
  if (step == 0) return {};
  std::vector<StepReport> reports{report_of(history_.read((step - 1) % history_.size()))};
  if (reports[0].step != 0) tensor_norms_.add_recorded(tensor_names_, reports);
  return std::move(reports[0]);
}

std::vector<StepReport> StepState::history(std::int64_t after_step) const {
  std::vector<StepReport> reports;
  for (const StepRecord& record : history_.read()) {
    if (record.step > after_step) reports.push_back(report_of(record));
  }
  std::ranges::sort(reports, {}, &StepReport::step);
  tensor_norms_.add_recorded(tensor_names_, reports);
  return reports;
}

void StepState::report_loss(float loss) {
  loss_.write(0, &ReportedLoss::value, loss);
  has_loss_ = true;
}

void StepState::report_loss(const float* loss) {
  if (loss == nullptr) fail("report_loss: the pointer is null");
  device_->check_pointer(loss, "report_loss");
  device_->copy(&loss_.data()->value, loss, sizeof *loss);
  has_loss_ = true;
}

void StepState::add_loss_to_tally() {
  if (has_loss_)
    device_->copy(plan_.tally + plan_.loss_words() + plan_.rank, loss_.data(), sizeof(ReportedLoss));
}

void StepState::set_loss_scale(float scale) {
  check_scale(scale, "set_loss_scale");
  device_->upload(&plan_.scalars->scaler.scale, &scale, sizeof scale);
  if (!overridden_) scalars_.write(0, &StepScalars::loss_scale, scale);
}

void StepState::override_loss_scale(std::optional<float> scale) {
  if (scale) check_scale(*scale, "override_loss_scale");
  ScalerState* scaler = &plan_.scalars->scaler;
  const float value = scale.value_or(0);
  device_->upload(&scaler->override_scale, &value, sizeof value);
  device_->copy(&plan_.scalars->loss_scale, scale ? &scaler->override_scale : &scaler->scale, sizeof value);
  overridden_ = scale.has_value();
}

void StepState::write_lr(std::size_t group, double lr) {
  device_->upload(&plan_.groups[group].base.lr, &lr, sizeof lr);
}

void StepState::follow_lr(int leader, double lr, int group) {
  const double reference = optimizer_of_group(config_, leader).lr;
  const double configured = optimizer_of_group(config_, group).lr;
  if (configured == reference) {
    write_lr(group, lr);
  } else if (reference != 0) {  // there is no ratio to a rate of 0
    write_lr(group, lr * (configured / reference));
  }
}

void StepState::set_lr(double lr) {
  check_lr(lr);
  for (int group = 0; group < group_count(config_); ++group) follow_lr(0, lr, group);
}

void StepState::set_lr(const std::string& name, double lr) {
  check_lr(lr);
  const int group = group_index(config_, name, "set_lr");
  write_lr(group, lr);
  if (optimizer_of_group(config_, group).type == OptimizerType::muon)
    follow_lr(group, lr, group_index(config_, adamw_group_name(name), "set_lr"));
}

void StepState::set_hyperparameters(std::size_t group, const Hyperparameters& values) {
  check_hyperparameters(values, group);
  watch_betas(group, values.beta1, values.beta2);
  groups_.write(group, &GroupState::base, values);
}

void StepState::follow_scaler(const float* scale, const float* overflow) {
  const auto take = [&](float* destination, const float* source, float otherwise) {
    if (source != nullptr) return device_->copy(destination, source, sizeof(float));
    device_->upload(destination, &otherwise, sizeof otherwise);
  };
  take(&plan_.scalars->loss_scale, scale, 1);
  take(&plan_.scalars->overflow_elsewhere, overflow, 0);
}

void StepState::enter_stage(std::int64_t stage) {
  if (stage <= config_.schedule.stage) return;
  const StepScalars current = scalars();
  config_.schedule.stage = stage;
  config_.schedule.stage_start = current.counts.applied;
  write_scalars(current);
}

std::uint32_t StepState::id_of(const std::string& name) {
  if (name.empty()) return kNoTensor;
  const std::size_t id = std::ranges::find(tensor_names_, name) - tensor_names_.begin();
  if (id == tensor_names_.size()) tensor_names_.push_back(name);
  return static_cast<std::uint32_t>(id);
}

void StepState::restore(const Config& config, const ScalerState& scaler, const StepCounts& counts,
                        const std::vector<StepReport>& history, const RecentNorms& recent_norms) {
  config_ = config;
  watch_configured_betas();
  write_scalars({.scaler = scaler, .counts = counts, .recent_norms = recent_norms});
  tensor_norms_.restore(tensor_names_, history, counts.applied + counts.skipped);
  std::vector<StepRecord> ring(history_.size());
  for (const StepReport& report : history) {
    if (report.step <= counts.applied + counts.skipped - std::ssize(ring)) continue;
    ring[(report.step - 1) % ring.size()] = {.step = report.step,
                                             .grad_norm = report.grad_norm,
                                             .dense_norm = report.dense_norm,
                                             .expert_norm = report.expert_norm,
                                             .clip_factor = report.clip_factor,
                                             .lr = report.lr,
                                             .loss_scale = report.loss_scale,
                                             .overflow_id = id_of(report.overflow_parameter),
                                             .overflow_rank = report.overflow_rank,
                                             .skip_reason = report.skip_reason,
                                             .has_loss = report.loss.has_value(),
                                             .loss = report.loss.value_or(0)};
  }
  history_.write(ring);
}

}  // namespace fp8opt::detail
