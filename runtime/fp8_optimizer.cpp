#include "fp8opt/fp8_optimizer.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/float_mode.h"
#include "base/text.h"
#include "fp8opt/detail/optimizer/decide.h"
#include "fp8opt/detail/tensor/scales.h"
#include "runtime/runtime.h"

namespace fp8opt {

using detail::fail;
using detail::IeeeMode;
using detail::Runtime;

namespace {

std::unique_ptr<Runtime> start(const std::vector<Parameter>& parameters, const Config& config,
                               const Context& context, const detail::OptimizerChoice& choice) {
  const IeeeMode ieee;
  return std::make_unique<Runtime>(parameters, config, context, choice, detail::Start::from_weights);
}

void check_scale(float scale, std::string_view call) {
  if (!(scale >= 0x1p-126F) || !detail::is_finite(scale)) {
    fail("{}: the scale is {}; it must be positive, normal and finite", call, scale);
  }
}

void check_lr(double lr) {
  if (!(lr >= 0) || !detail::is_finite(static_cast<float>(lr))) {
    fail("set_lr: the rate is {}; it must be finite and not negative", lr);
  }
}

void write_lr(Runtime& runtime, std::size_t group, double lr) {
  runtime.device->upload(&runtime.step_plan.groups[group].base.lr, &lr, sizeof lr);
}

const detail::ParameterPlan& plan_of(const Runtime& runtime, const detail::Entry& entry) {
  if (entry.plan < 0) fail("{} is frozen, so it has no optimizer state", entry.label);
  return runtime.plans[entry.plan];
}

std::vector<float> decoded(Runtime& runtime, const detail::Entry& entry, const detail::TensorRef& tensor) {
  runtime.read_scalars();
  if (runtime.ranks.is_sharded(entry)) return runtime.ranks.gather_state(entry, tensor);
  std::vector<float> values(tensor.size());
  runtime.read_floats(tensor, tensor.all(), values.data());
  return values;
}

}  // namespace

FP8Optimizer::FP8Optimizer(const std::vector<Parameter>& parameters, const Config& config,
                           const Context& context)
    : runtime_(start(parameters, config, context, {})) {}

FP8Optimizer::FP8Optimizer(const std::vector<Parameter>& parameters, const Config& config, const Rule& rule,
                           const Context& context)
    : runtime_(start(parameters, config, context, {.rule = rule})) {}

FP8Optimizer::FP8Optimizer(const std::vector<Parameter>& parameters, const Config& config,
                           std::shared_ptr<Optimizer> optimizer, const Context& context)
    : runtime_(start(parameters, config, context, {.subclass = std::move(optimizer)})) {}

FP8Optimizer::FP8Optimizer(FP8Optimizer&&) noexcept = default;
FP8Optimizer& FP8Optimizer::operator=(FP8Optimizer&&) noexcept = default;
FP8Optimizer::~FP8Optimizer() = default;

void FP8Optimizer::step() {
  runtime_->require_usable_here();
  const IeeeMode ieee;
  runtime_->measure();
  runtime_->apply(false);
}

void FP8Optimizer::measure() {
  runtime_->require_usable_here();
  const IeeeMode ieee;
  runtime_->measure();
  runtime_->engine->enter(detail::Phase::idle);
}

StepReport FP8Optimizer::measured() const {
  runtime_->require_usable_here();
  const IeeeMode ieee;
  if (!runtime_->measured) fail("measured() belongs between measure() and apply() or skip()");
  return runtime_->report_of(detail::assess(runtime_->read_scalars(), runtime_->groups.read(0),
                                            runtime_->tally.read().data(), runtime_->step_plan.rank_count));
}

void FP8Optimizer::apply() {
  runtime_->require_usable_here();
  const IeeeMode ieee;
  runtime_->apply(false);
}

void FP8Optimizer::skip() {
  runtime_->require_usable_here();
  const IeeeMode ieee;
  runtime_->apply(true);
}

void FP8Optimizer::set_grad(const std::string& name, const TensorView& grad, std::int64_t expert) {
  runtime_->require_usable_here();
  runtime_->set_grad(runtime_->table.at(name, expert), grad);
}

void FP8Optimizer::zero_grad() {
  runtime_->require_usable_here();
  runtime_->zero_grad();
}

float FP8Optimizer::loss_scale() const {
  runtime_->require_usable_here();
  return runtime_->read_scalars().loss_scale;
}

const float* FP8Optimizer::loss_scale_pointer() const { return &runtime_->step_plan.scalars->loss_scale; }

void FP8Optimizer::set_loss_scale(float scale) {
  runtime_->require_usable_here();
  runtime_->require_between_steps("set_loss_scale");
  check_scale(scale, "set_loss_scale");
  detail::StepScalars* scalars = runtime_->step_plan.scalars;
  runtime_->device->upload(&scalars->scaler.scale, &scale, sizeof scale);
  if (!runtime_->overridden) runtime_->device->upload(&scalars->loss_scale, &scale, sizeof scale);
}

void FP8Optimizer::override_loss_scale(std::optional<float> scale) {
  runtime_->require_usable_here();
  runtime_->require_between_steps("override_loss_scale");
  if (scale) check_scale(*scale, "override_loss_scale");
  detail::ScalerState* scaler = &runtime_->step_plan.scalars->scaler;
  const float value = scale.value_or(0);
  runtime_->device->upload(&scaler->override_scale, &value, sizeof value);
  runtime_->device->copy(&runtime_->step_plan.scalars->loss_scale,
                         scale ? &scaler->override_scale : &scaler->scale, sizeof value);
  runtime_->overridden = scale.has_value();
}

double FP8Optimizer::lr(const std::string& group) const {
  runtime_->require_usable_here();
  const IeeeMode ieee;
  const int index = detail::group_index(runtime_->config, group, "lr");
  return detail::next_hyperparameters(runtime_->read_scalars(), runtime_->groups.read(index)).lr;
}

void FP8Optimizer::set_lr(double lr) {
  runtime_->require_usable_here();
  const IeeeMode ieee;
  check_lr(lr);
  const Config& settings = runtime_->config;
  write_lr(*runtime_, 0, lr);
  for (std::size_t index = 0; index < settings.groups.size(); ++index) {
    const double configured = settings.groups[index].lr.value_or(settings.optimizer.lr);
    if (configured == settings.optimizer.lr) {
      write_lr(*runtime_, index + 1, lr);
    } else if (settings.optimizer.lr != 0) {  // there is no ratio to a rate of 0
      write_lr(*runtime_, index + 1, lr * (configured / settings.optimizer.lr));
    }
  }
}

void FP8Optimizer::set_lr(const std::string& group, double lr) {
  runtime_->require_usable_here();
  check_lr(lr);
  write_lr(*runtime_, detail::group_index(runtime_->config, group, "set_lr"), lr);
}

void FP8Optimizer::refresh_masters() {
  runtime_->require_usable_here();
  const IeeeMode ieee;
  runtime_->take_masters(false);
}

void FP8Optimizer::take_weights(const std::vector<Parameter>& written) {
  runtime_->require_usable_here();
  const IeeeMode ieee;
  runtime_->take_weights(written);
}

std::vector<float> FP8Optimizer::read_master(const std::string& name, std::int64_t expert) const {
  runtime_->require_usable_here();
  const detail::Entry& entry = runtime_->table.at(name, expert);
  return decoded(*runtime_, entry, entry.plan < 0 ? entry.weight : runtime_->plans[entry.plan].master);
}

std::vector<float> FP8Optimizer::read_slot(const std::string& name, const std::string& slot,
                                           std::int64_t expert) const {
  runtime_->require_usable_here();
  const detail::Entry& entry = runtime_->table.at(name, expert);
  const detail::ParameterPlan& plan = plan_of(*runtime_, entry);
  const std::vector<std::string>& names = runtime_->slot_names;
  const auto found = std::ranges::find(names, slot);
  if (found == names.end()) {
    fail("optimizer {} has no slot {}; it has [{}]", detail::quote(runtime_->rule.name), detail::quote(slot),
         fmt::join(names, ", "));
  }
  return decoded(*runtime_, entry, plan.slots[found - names.begin()]);
}

StepReport FP8Optimizer::last_step() const {
  runtime_->require_usable_here();
  const StepCounts steps = counts();
  if (steps.applied + steps.skipped == 0) return {};
  return runtime_->report_of(
      runtime_->history.read((steps.applied + steps.skipped - 1) % runtime_->config.history_length));
}

std::vector<StepReport> FP8Optimizer::history() const {
  runtime_->require_usable_here();
  std::vector<StepReport> reports;
  for (const detail::StepRecord& record : runtime_->read_history())
    reports.push_back(runtime_->report_of(record));
  return reports;
}

StepCounts FP8Optimizer::counts() const {
  runtime_->require_usable_here();
  return runtime_->read_scalars().counts;
}

ParameterCounts FP8Optimizer::counts(const std::string& name, std::int64_t expert) const {
  runtime_->require_usable_here();
  const detail::Entry& entry = runtime_->table.at(name, expert);
  if (entry.plan < 0) return {};
  runtime_->read_scalars();
  const detail::ParameterState state = runtime_->states.read(entry.plan);
  return {state.updates, state.overflows};
}

PhaseTimes FP8Optimizer::times() const {
  runtime_->require_usable_here();
  return runtime_->engine->times();
}

std::int64_t FP8Optimizer::state_bytes() const { return runtime_->arena.bytes(); }

const Config& FP8Optimizer::config() const { return runtime_->config; }

std::string FP8Optimizer::summary() const {
  runtime_->require_usable_here();
  return detail::summarize(*runtime_);
}

}  // namespace fp8opt
