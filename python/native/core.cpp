#include "python/native/core.h"

#include <algorithm>

#include "base/require.h"
#include "base/text.h"
#include "fp8opt/detail/optimizer/decide.h"
#include "python/native/memory.h"
#include "python/native/threads.h"
#include "runtime/config/names.h"
#include "runtime/resume/host_arrays.h"
#include "tensor/cpu/default_threads.h"

namespace fp8opt::python {
namespace {

using detail::fail;

DType type_named(const std::string& name) {
  for (const DType type : {DType::f32, DType::f16, DType::bf16, DType::e4m3, DType::e5m2}) {
    if (detail::name_of(type) == name) return type;
  }
  fail("there is no type {}", detail::quote(name));
}

// The first group is the unnamed one, whose rate the reports give.
std::string group_name(std::size_t group) { return group == 0 ? "" : std::to_string(group); }

std::vector<Parameter> parameters_of(const std::vector<Weight>& weights) {
  std::vector<Parameter> parameters;
  parameters.reserve(weights.size());
  for (const auto& [name, type, shape, whole_shape, offsets, address, group] : weights) {
    parameters.push_back({.name = name,
                          .shape = shape,
                          .weight = {pointer_at<void>(address), type_named(type)},
                          .group = group_name(group),
                          .place = {whole_shape, offsets}});
  }
  return parameters;
}

// A group without momentum beside one with it still has the slot, so `momentum` is the largest of all.
OptimizerConfig optimizer_of(const Group& group, double momentum, bool bias_correction) {
  const auto& [rule, values] = group;
  OptimizerConfig optimizer{hyperparameters_from(values), OptimizerType::sgd, bias_correction};
  if (rule == "momentum" || rule == "nesterov") {
    optimizer.momentum = momentum;
    optimizer.nesterov = rule == "nesterov";
  } else {
    optimizer.type = detail::kOptimizerNames.find(rule).value();
  }
  return optimizer;
}

Memory memory_at(const void* pointer, std::int64_t bytes) { return {address_of(pointer), bytes}; }

}  // namespace

Hyperparameters hyperparameters_from(const Values& values) {
  return {values[0], values[1], values[2], values[3], values[4]};
}

Values values_of(const Hyperparameters& hyperparameters) {
  const auto& [lr, weight_decay, beta1, beta2, eps] = hyperparameters;
  return {lr, weight_decay, beta1, beta2, eps};
}

void check_progress(const Progress& progress) {
  const auto& [applied, skipped, of_scaler] = progress;
  detail::require_steps("the count of applied steps", applied, 0);
  detail::require_steps("the count of skipped steps", skipped, 0);
  if (!of_scaler) return;
  detail::require_positive("the loss scale", std::get<0>(*of_scaler));
  detail::require_steps("the count of clean steps", std::get<1>(*of_scaler), 0);
}

Core::Core(const std::vector<Weight>& weights, const std::vector<Group>& groups, const std::string& settings,
           Context context, std::uintptr_t gomp_parallel)
    : gradients_(weights.size()) {
  const detail::IeeeMode ieee;
  Config config = ResolvedConfig::from_json(settings).config;
  // Held gradients never reach DDP, so they are averaged here. Only stage 1 keeps whole ones on each rank.
  context.reduce_gradients = context.data_parallel && config.gradients == GradientMode::held;
  const int stage = context.reduce_gradients && config.zero_stage != 1 ? 2 : 1;
  config.zero_stage = context.data_parallel ? stage : 0;
  config.groups.clear();
  double momentum = 0;
  for (const auto& [rule, values] : groups) momentum = std::max(momentum, hyperparameters_from(values).beta1);
  detail::Hosting hosting{.masters_in_weights = true};
  for (std::size_t index = 0; index < groups.size(); ++index) {
    const OptimizerConfig& own = hosting.group_optimizers.emplace_back(
        optimizer_of(groups[index], momentum, config.optimizer.bias_correction));
    if (index != 0) config.groups.push_back({group_name(index), own.lr, own.weight_decay});
  }
  const double configured_lr = config.optimizer.lr;
  config.optimizer = hosting.group_optimizers.at(0);
  if (config.schedule.type != ScheduleType::constant)
    config.optimizer.lr = configured_lr;  // it scales by that

  context.threads = detail::default_thread_count();
  context.run_on_threads = [this, gomp_parallel](int most, const std::function<void()>& work) {
    run_on_team(gomp_parallel, std::min(most, threads_), work);
  };
  runtime_ =
      std::make_unique<detail::Runtime>(parameters_of(weights), config, context, detail::OptimizerChoice{},
                                        detail::Start::from_weights, hosting);
  if (runtime_->store.plans().size() != weights.size()) fail("two of the weights are the same memory");
  for (const detail::ParameterPlan& own : runtime_->store.plans()) grad_types_.push_back(own.weight.dtype);
}

void Core::move_weights(const std::vector<std::uintptr_t>& addresses) {
  detail::ParameterTable::Addresses moves;
  for (std::size_t index = 0; index < addresses.size(); ++index) {
    if (plan(index).weight.size() != 0) moves[index] = pointer_at<void>(addresses[index]);
  }
  enter()->masters.follow_moves(std::move(moves));
}

void Core::set_grad_type(std::size_t parameter, const std::string& type) {
  grad_types_.at(parameter) = type_named(type);
}

void Core::step(const std::vector<std::uintptr_t>& gradients, bool resend) {
  const auto call = enter();
  for (std::size_t index = 0; index < gradients_.size(); ++index) {
    const TensorView view(pointer_at<void>(gradients.at(index)), grad_types_[index]);
    if (!resend && view.data == gradients_[index].data && view.dtype == gradients_[index].dtype) continue;
    call->stepper.set_grad(call->table.entries()[index], view);
    gradients_[index] = view;
  }
  call->stepper.step();
}

void Core::take_grad(std::size_t parameter, std::uintptr_t gradient) {
  const auto call = enter();
  const detail::Entry& entry = call->table.entries().at(parameter);
  call->stepper.take_grad(entry, entry.parameter.name, {pointer_at<void>(gradient), grad_types_[parameter]});
}

bool Core::has_taken(std::size_t parameter) const {
  return runtime_->stepper.arrivals().count_of(runtime_->table.entries().at(parameter), 0) != 0;
}

// A micro-batch at a time and from the last parameter, so that buckets leave as they would in a pass.
void Core::fill_in_missing() {
  const auto call = enter();
  const detail::Arrivals& arrivals = call->stepper.arrivals();
  const std::vector<detail::Entry>& entries = call->table.entries();
  for (std::int64_t due = 1; due <= arrivals.micro_batches(); ++due) {
    for (std::size_t index = entries.size(); index-- > 0;) {
      const detail::Entry& entry = entries[index];
      if (arrivals.count_of(entry, 0) < due) call->stepper.take_grad(entry, entry.parameter.name, {});
    }
  }
}

std::vector<std::tuple<std::string, Memory, Memory>> Core::arrays(std::size_t parameter) const {
  const detail::Entry& entry = runtime_->table.entries().at(parameter);
  std::vector<std::tuple<std::string, Memory, Memory>> arrays;
  for (std::size_t role = 0; role < runtime_->store.array_count(entry); ++role) {
    const detail::TensorRef& array = runtime_->store.array(entry, role);
    const detail::StoredBytes bytes = stored_bytes(array.storage(), plan(parameter).owned.size());
    const bool is_plain = is_among(array.storage(), detail::kPlainStorages);
    arrays.emplace_back(
        is_plain ? "" : name_of(array.storage()),
        role == 0 ? memory_at(array.remainder, bytes.remainders) : memory_at(array.data, bytes.codes),
        memory_at(array.block_scales, bytes.scales));
  }
  return arrays;
}

Memory Core::number(std::size_t parameter, const std::string& name) const {
  const detail::ParameterState* state =
      runtime_->state.plan().states + runtime_->table.entries().at(parameter).plan;
  if (name == "step") return memory_at(&state->updates, sizeof state->updates);
  if (name == "root_offset") return memory_at(&state->root_offset, sizeof state->root_offset);
  if (name == "feedback_lr") return memory_at(&state->feedback_lr, sizeof state->feedback_lr);
  if (name == "mean_grad_norm") return memory_at(&state->mean_grad_norm, sizeof state->mean_grad_norm);
  fail("a parameter's state has no number {}", detail::quote(name));
}

std::pair<std::int64_t, std::int64_t> Core::owned(std::size_t parameter) const {
  return {plan(parameter).owned.begin, plan(parameter).owned.end};
}

void Core::require_owned(std::size_t parameter, std::span<const float> values) const {
  const std::int64_t count = plan(parameter).owned.size();
  if (std::ssize(values) != count) fail("{} values are given for {} elements", values.size(), count);
}

void Core::write_master(std::size_t parameter, std::span<const float> values) {
  require_owned(parameter, values);
  write_array(enter()->store.device(), plan(parameter), plan(parameter).master, values.data());
}

void Core::write_slots(std::size_t parameter, const std::vector<std::span<const float>>& slots) {
  const auto call = enter();
  const detail::ParameterPlan& own = plan(parameter);
  detail::Device& device = call->store.device();
  for (std::size_t slot = 0; slot < call->algorithm.slots().size(); ++slot) {
    require_owned(parameter, slots.at(slot));
    if (!own.has_packed_moments()) write_array(device, own, own.slots[slot], slots[slot].data());
  }
  if (!own.has_packed_moments()) return;
  const detail::ParameterState state = call->state.parameter(static_cast<int>(parameter));
  const float offset = state.root_offset > 0
                           ? state.root_offset
                           : detail::root_offset(call->state.groups()[own.group].base,
                                                 std::max<std::int64_t>(state.updates, 1), true);
  device.upload(&call->state.plan().states[parameter].root_offset, &offset, sizeof offset);
  write_packed_moments(device, own, slots[0].data(), slots[1].data(), offset);
}

Progress Core::progress() const {
  const detail::StepScalars scalars = enter()->stepper.read_scalars();
  const detail::ScalerState& scaler = scalars.scaler;
  const auto of_scaler = std::tuple(scaler.scale, scaler.clean_steps, scaler.overflows_left);
  return {scalars.counts.applied, scalars.counts.skipped,
          scalars.settings.loss_scale.dynamic ? std::optional(of_scaler) : std::nullopt};
}

void Core::restore(const Progress& progress) {
  check_progress(progress);
  const auto call = enter();
  const auto& [applied, skipped, of_scaler] = progress;
  detail::ScalerState scaler = call->state.scalars().scaler;
  if (of_scaler && call->state.config().loss_scale.dynamic) {
    std::tie(scaler.scale, scaler.clean_steps, scaler.overflows_left) = *of_scaler;
  }
  call->state.restore(Config(call->state.config()), scaler, {applied, skipped}, {});
}

}  // namespace fp8opt::python
