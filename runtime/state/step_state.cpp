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

double largest_beta1(const Config& config) {
  const ScheduleConfig& schedule = config.schedule;
  if (schedule.type != ScheduleType::one_cycle || !schedule.cycle_momentum) return config.optimizer.beta1;
  return std::max(schedule.max_momentum, schedule.momentum_step_rate > 0 ? kGrownMomentum : 0);
}

}  // namespace

std::vector<GroupState> configured_groups(const Config& config) {
  const Hyperparameters defaults = hyperparameters_of(config.optimizer);
  std::vector<GroupState> all{{defaults, defaults}};
  for (const ParameterGroup& group : config.groups) {
    Hyperparameters own = defaults;
    own.lr = group.lr.value_or(defaults.lr);
    own.weight_decay = group.weight_decay.value_or(defaults.weight_decay);
    all.push_back({own, own});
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
      watches_betas_(ranks.world().rank() == 0 &&
                     std::ranges::any_of(store.plans(), &ParameterPlan::has_packed_moments)),
      parameters_(device_, std::vector<ParameterState>(store.plans().size()), kBookkeeping),
      groups_(device_, configured_groups(config_), kBookkeeping),
      scalars_(device_, 1, kBookkeeping),
      history_(device_, config_.history_length, "the history of steps"),
      tensor_tally_(
          device_, config_.gradients == GradientMode::released ? kTallyHeaderWords + ranks.world().size() : 0,
          kBookkeeping),
      weight_amax_(device_, sharding.amax_count(), kBookkeeping),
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
  tally_ = {device_,
            static_cast<std::size_t>(plan_.tally_words() + (ranks.alone() ? 0 : ReplicaCheck::kWords)),
            kBookkeeping};
  plan_.tally = tally_.data();
  for (const TensorLayout& tensor : sharding.layout().tensors) {
    tensor_names_.push_back(label_of({tensor.name, tensor.expert}));
  }
  write_scalars({.scaler = {.scale = static_cast<float>(config_.loss_scale.initial),
                            .overflows_left = config_.loss_scale.hysteresis}});
  watch_betas(largest_beta1(config_), config_.optimizer.beta2);
}

// docs/state.md has the reasons for both limits.
void StepState::watch_betas(double beta1, double beta2) {
  constexpr double kMostBeta1 = 0.98;
  if (!watches_betas_ || (beta1 <= kMostBeta1 && beta1 * beta1 <= beta2)) return;
  watches_betas_ = false;
  log_warning(fmt::format(
      "beta1 reaches {} beside a beta2 of {}. The compact state follows Adam poorly if beta1 is above {}, or "
      "above the root of beta2; choose the fp8 state for these",
      beta1, beta2, kMostBeta1));
}

// The settings and the scale in use follow from the rest.
void StepState::write_scalars(StepScalars scalars) {
  scalars.settings = {
      config_.loss_scale,      config_.schedule, config_.optimizer.lr,    config_.gradient_clipping,
      config_.tensor_clipping, config_.seed,     config_.delayed_scaling, config_.optimizer.bias_correction};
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
          .overflow_rank = record.overflow_rank};
}

StepReport StepState::assess(const StepScalars& scalars) const {
  return report_of(detail::assess(scalars, groups_.read(0), tally_.read().data(), plan_.rank_count));
}

StepReport StepState::last_step(const StepScalars& scalars) const {
  const std::int64_t step = scalars.counts.applied + scalars.counts.skipped;
  return step == 0 ? StepReport{} : report_of(history_.read((step - 1) % history_.size()));
}

std::vector<StepReport> StepState::history() const {
  std::vector<StepReport> reports;
  for (const StepRecord& record : history_.read()) {
    if (record.step != 0) reports.push_back(report_of(record));
  }
  std::ranges::sort(reports, {}, &StepReport::step);
  return reports;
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

void StepState::set_lr(double lr) {
  check_lr(lr);
  write_lr(0, lr);
  const double reference = config_.optimizer.lr;
  for (std::size_t index = 0; index < config_.groups.size(); ++index) {
    const double configured = config_.groups[index].lr.value_or(reference);
    if (configured == reference) {
      write_lr(index + 1, lr);
    } else if (reference != 0) {  // there is no ratio to a rate of 0
      write_lr(index + 1, lr * (configured / reference));
    }
  }
}

void StepState::set_lr(const std::string& group, double lr) {
  check_lr(lr);
  write_lr(group_index(config_, group, "set_lr"), lr);
}

void StepState::set_hyperparameters(std::size_t group, const Hyperparameters& values) {
  check_hyperparameters(values, group);
  watch_betas(values.beta1, values.beta2);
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
                        const std::vector<StepReport>& history) {
  watch_betas(largest_beta1(config), config.optimizer.beta2);
  config_ = config;
  write_scalars({.scaler = scaler, .counts = counts});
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
                                             .skip_reason = report.skip_reason};
  }
  history_.write(ring);
}

}  // namespace fp8opt::detail
