#include "fp8opt/fp8_optimizer.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "fp8opt/detail/optimizer/decide.h"
#include "runtime/runtime.h"

namespace fp8opt {
namespace {

using detail::Runtime;
using detail::Start;

std::unique_ptr<Runtime> start(const std::vector<Parameter>& parameters, const Config& config,
                               const Context& context, const OptimizerChoice& choice) {
  const detail::IeeeMode ieee;
  return std::make_unique<Runtime>(parameters, config, context, choice, Start::from_weights);
}

std::unique_ptr<Runtime> start_from(const FromCheckpoint& checkpoint,
                                    const std::vector<Parameter>& parameters, const Config& config,
                                    const Context& context, const OptimizerChoice& choice) {
  const detail::IeeeMode ieee;
  return detail::naming_out_of_memory([&] {
    auto runtime = std::make_unique<Runtime>(parameters, config, context, choice, Start::empty);
    runtime->load(checkpoint.path, checkpoint.options, Start::empty);
    return runtime;
  });
}

}  // namespace

FP8Optimizer::FP8Optimizer(const std::vector<Parameter>& parameters, const Config& config,
                           const Context& context)
    : runtime_(start(parameters, config, context, {})) {}

FP8Optimizer::FP8Optimizer(const std::vector<Parameter>& parameters, const Config& config, const Rule& rule,
                           const Context& context)
    : runtime_(start(parameters, config, context, rule)) {}

FP8Optimizer::FP8Optimizer(const std::vector<Parameter>& parameters, const Config& config,
                           std::shared_ptr<Optimizer> optimizer, const Context& context)
    : runtime_(start(parameters, config, context, std::move(optimizer))) {}

FP8Optimizer::FP8Optimizer(const FromCheckpoint& checkpoint, const std::vector<Parameter>& parameters,
                           const Config& config, const Context& context)
    : runtime_(start_from(checkpoint, parameters, config, context, {})) {}

FP8Optimizer::FP8Optimizer(const FromCheckpoint& checkpoint, const std::vector<Parameter>& parameters,
                           const Config& config, const Rule& rule, const Context& context)
    : runtime_(start_from(checkpoint, parameters, config, context, rule)) {}

FP8Optimizer::FP8Optimizer(const FromCheckpoint& checkpoint, const std::vector<Parameter>& parameters,
                           const Config& config, std::shared_ptr<Optimizer> optimizer, const Context& context)
    : runtime_(start_from(checkpoint, parameters, config, context, std::move(optimizer))) {}

FP8Optimizer::FP8Optimizer(FP8Optimizer&&) noexcept = default;
FP8Optimizer& FP8Optimizer::operator=(FP8Optimizer&&) noexcept = default;
FP8Optimizer::~FP8Optimizer() = default;

void FP8Optimizer::step() { runtime_->enter()->stepper.step(); }
void FP8Optimizer::measure() { runtime_->enter()->stepper.measure(); }
StepReport FP8Optimizer::measured() const { return runtime_->enter()->stepper.measured(); }
void FP8Optimizer::apply() { runtime_->enter()->stepper.apply(false); }
void FP8Optimizer::skip() { runtime_->enter()->stepper.apply(true); }

void FP8Optimizer::set_grad(const std::string& name, const TensorView& grad, std::int64_t expert) {
  const auto call = runtime_->enter();
  call->stepper.set_grad(call->table.at(name, expert), grad);
}

void FP8Optimizer::zero_grad() { runtime_->enter()->stepper.zero_grad(); }

void FP8Optimizer::take_grad(const std::string& name, const TensorView& grad, std::int64_t expert) {
  const auto call = runtime_->enter();
  call->stepper.take_grad(call->table.at(name, expert), name, grad);
}

void FP8Optimizer::report_loss(float loss) {
  const auto call = runtime_->enter();
  call->stepper.require_not_measured("report_loss");
  call->state.report_loss(loss);
}

void FP8Optimizer::report_loss(const float* loss) {
  const auto call = runtime_->enter();
  call->stepper.require_not_measured("report_loss");
  call->state.report_loss(loss);
}

float FP8Optimizer::loss_scale() const { return runtime_->enter()->stepper.read_scalars().loss_scale; }
const float* FP8Optimizer::loss_scale_pointer() const { return &runtime_->state.plan().scalars->loss_scale; }

void FP8Optimizer::set_loss_scale(float scale) {
  const auto call = runtime_->enter();
  call->stepper.require_between_steps("set_loss_scale");
  call->state.set_loss_scale(scale);
}

void FP8Optimizer::override_loss_scale(std::optional<float> scale) {
  const auto call = runtime_->enter();
  call->stepper.require_between_steps("override_loss_scale");
  call->state.override_loss_scale(scale);
}

double FP8Optimizer::lr(const std::string& group) const {
  const auto call = runtime_->enter();
  const int index = detail::group_index(config(), group, "lr");
  return detail::next_hyperparameters(call->stepper.read_scalars(), call->state.groups()[index]).lr;
}

void FP8Optimizer::set_lr(double lr) {
  const auto call = runtime_->enter();
  call->stepper.require_nothing_released("set_lr");
  call->state.set_lr(lr);
}

void FP8Optimizer::set_lr(const std::string& group, double lr) {
  const auto call = runtime_->enter();
  call->stepper.require_nothing_released("set_lr");
  call->state.set_lr(group, lr);
}

void FP8Optimizer::refresh_masters() {
  const auto call = runtime_->enter();
  call->stepper.require_nothing_taken("refresh_masters");
  call->masters.take(false);
}

void FP8Optimizer::take_weights(const std::vector<Parameter>& written) {
  runtime_->enter()->masters.take_written(written);
}

void FP8Optimizer::save(const std::string& path, const SaveOptions& options) {
  runtime_->enter()->save(path, options);
}

void FP8Optimizer::wait_for_save() { finish_background_save(runtime_->resume, runtime_->ranks.world()); }

LoadReport FP8Optimizer::load(const std::string& path, const LoadOptions& options) {
  return runtime_->enter()->load(path, options, Start::from_weights);
}

const LoadReport& FP8Optimizer::last_load() const { return runtime_->resume.last_load; }

std::vector<float> FP8Optimizer::read_master(const std::string& name, std::int64_t expert) const {
  const auto call = runtime_->enter();
  const detail::Entry& entry = call->table.at(name, expert);
  if (call->sharding.is_sharded(entry)) call->stepper.require_nothing_taken("read_master");
  call->stepper.read_scalars();
  return call->sharding.gather_whole(entry, call->store.read_master(entry));
}

std::vector<float> FP8Optimizer::read_slot(const std::string& name, const std::string& slot,
                                           std::int64_t expert) const {
  const auto call = runtime_->enter();
  const detail::Entry& entry = call->table.at(name, expert);
  if (entry.plan < 0) detail::fail("{} is frozen, so it has no optimizer state", entry.label);
  const detail::Algorithm& algorithm = call->algorithms.of(entry.group);
  std::vector<std::string> names = algorithm.slot_names();
  if (call->store.has_average()) names.emplace_back(detail::kAverageSlot);
  const auto found = std::ranges::find(names, slot);
  if (found == names.end()) {
    detail::fail("optimizer {} has no slot {}; it has [{}]", detail::quote(algorithm.name()),
                 detail::quote(slot), fmt::join(names, ", "));
  }
  if (call->sharding.is_sharded(entry)) call->stepper.require_nothing_taken("read_slot");
  call->stepper.read_scalars();
  const float root_offset = call->state.parameter(entry.plan).root_offset;
  return call->sharding.gather_whole(entry, call->store.read_slot(entry, found - names.begin(), root_offset));
}

StepReport FP8Optimizer::last_step() const {
  const auto call = runtime_->enter();
  return call->state.last_step(call->stepper.read_scalars());
}

std::vector<StepReport> FP8Optimizer::history() const {
  const auto call = runtime_->enter();
  call->stepper.read_scalars();
  return call->state.history();
}

StepCounts FP8Optimizer::counts() const { return runtime_->enter()->stepper.read_scalars().counts; }

ParameterCounts FP8Optimizer::counts(const std::string& name, std::int64_t expert) const {
  const auto call = runtime_->enter();
  const detail::Entry& entry = call->table.at(name, expert);
  if (entry.plan < 0) return {};
  call->stepper.read_scalars();
  const detail::ParameterState state = call->state.parameter(entry.plan);
  return {state.updates, state.overflows};
}

PhaseTimes FP8Optimizer::times() const { return runtime_->enter()->stepper.times(); }
std::int64_t FP8Optimizer::state_bytes() const { return runtime_->store.bytes(); }
std::int64_t FP8Optimizer::gradient_bytes() const { return runtime_->stepper.gradient_bytes(); }
const Config& FP8Optimizer::config() const { return runtime_->state.config(); }
std::string FP8Optimizer::summary() const { return runtime_->enter()->summary(); }

}  // namespace fp8opt
