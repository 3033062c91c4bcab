#include "python/native/core.h"

#include <algorithm>

#include "base/require.h"
#include "base/text.h"
#include "fp8opt/detail/optimizer/decide.h"
#include "python/native/memory.h"
#include "python/native/threads.h"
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

std::vector<Parameter> parameters_of(const std::vector<Weight>& weights, std::size_t first_group) {
  const auto group_name = [&](std::size_t group) {
    return group == 0 && first_group == 0 ? "" : std::to_string(group);
  };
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

Memory memory_at(const void* pointer, std::int64_t bytes) { return {address_of(pointer), bytes}; }

}  // namespace

void check_progress(const Progress& progress) {
  const auto& [applied, skipped, of_scaler, of_guard] = progress;
  detail::require_steps("the count of applied steps", applied, 0);
  detail::require_steps("the count of skipped steps", skipped, 0);
  if (of_guard) {
    detail::require_not_negative("the mean of the recent norms", std::get<0>(*of_guard));
    detail::require_steps("the count of recent norms", std::get<1>(*of_guard), 0);
    detail::require_steps("the count of spikes in a row", std::get<2>(*of_guard), 0);
  }
  if (!of_scaler) return;
  detail::require_positive("the loss scale", std::get<0>(*of_scaler));
  detail::require_steps("the count of clean steps", std::get<1>(*of_scaler), 0);
}

Core::Core(const std::vector<Weight>& weights, const std::vector<Group>& groups, const std::string& settings,
           Context context, std::shared_ptr<PythonProducts> products, std::uintptr_t gomp_parallel)
    : group_count_(groups.size()), products_(std::move(products)), gradients_(weights.size()) {
  const detail::IeeeMode ieee;
  Config config = ResolvedConfig::from_json(settings).config;
  // Held gradients never reach DDP, so they are averaged here. Only stage 1 keeps whole ones on each rank.
  context.reduce_gradients = context.data_parallel && config.gradients == GradientMode::held;
  const int stage = context.reduce_gradients && config.zero_stage != 1 ? 2 : 1;
  config.zero_stage = context.data_parallel ? stage : 0;
  first_group_ = set_groups(config, groups);

  context.products = products_;
  context.threads = detail::default_thread_count();
  context.run_on_threads = [this, gomp_parallel](int most, const std::function<void()>& work) {
    run_on_team(gomp_parallel, std::min(most, threads_), work);
  };
  runtime_ = std::make_unique<detail::Runtime>(parameters_of(weights, first_group_), config, context,
                                               OptimizerChoice{}, detail::Start::from_weights,
                                               detail::Hosting{.masters_in_weights = true});
  if (runtime_->store.plans().size() != weights.size()) fail("two of the weights are the same memory");
  for (const detail::Entry& own : runtime_->table.entries()) grad_types_.push_back(own.weight.dtype);
}

std::vector<std::size_t> Core::copies_of(std::size_t group) const {
  if (group == 0 && first_group_ != 0) return {group, first_group_};
  return {group};
}

void Core::set_group(std::size_t group, const Values& values) {
  for (const std::size_t copy : copies_of(group))
    enter()->state.set_hyperparameters(copy, hyperparameters_from(values));
}

std::vector<Memory> Core::group_memory(std::size_t group) const {
  std::vector<Memory> all;
  for (const std::size_t copy : copies_of(group))
    all.push_back(memory_at(&enter()->state.plan().groups[copy].base, sizeof(Values)));
  return all;
}

std::vector<Values> Core::groups() const {
  std::vector<Values> all;
  for (const detail::GroupState& group : enter()->state.groups()) all.push_back(values_of(group.base));
  all.resize(group_count_);
  return all;
}

void Core::throw_postponed() const {
  if (products_) products_->throw_postponed();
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
  throw_postponed();
}

void Core::step_with_taken() {
  enter()->stepper.step();
  throw_postponed();
}

void Core::take_grad(std::size_t parameter, std::uintptr_t gradient) {
  const auto call = enter();
  const detail::Entry& own = entry(parameter);
  call->stepper.take_grad(own, own.parameter.name, {pointer_at<void>(gradient), grad_types_[parameter]});
  throw_postponed();
}

bool Core::has_taken(std::size_t parameter) const {
  return runtime_->stepper.arrivals().count_of(entry(parameter), 0) != 0;
}

// A micro-batch at a time and from the last parameter, so that buckets leave as they would in a pass.
void Core::fill_in_missing() {
  const auto call = enter();
  const detail::Arrivals& arrivals = call->stepper.arrivals();
  const std::vector<detail::Entry>& entries = call->table.entries();
  for (std::int64_t due = 1; due <= arrivals.micro_batches(); ++due) {
    for (std::size_t index = entries.size(); index-- > 0;) {
      const detail::Entry& own = entries[index];
      if (arrivals.count_of(own, 0) < due) call->stepper.take_grad(own, own.parameter.name, {});
    }
  }
}

std::vector<std::tuple<std::string, Memory, Memory>> Core::arrays(std::size_t parameter) const {
  std::vector<std::tuple<std::string, Memory, Memory>> arrays;
  for (std::size_t role = 0; role <= runtime_->store.slot_count(entry(parameter)); ++role) {
    const detail::TensorRef& array = runtime_->store.array(entry(parameter), role);
    const detail::StoredBytes bytes = stored_bytes(array.storage(), plan(parameter).owned.size());
    const bool is_plain = is_among(array.storage(), detail::kPlainStorages);
    arrays.emplace_back(
        is_plain ? "" : name_of(array.storage()),
        role == 0 ? memory_at(array.remainder, bytes.remainders) : memory_at(array.data, bytes.codes),
        memory_at(array.block_scales, bytes.scales));
  }
  return arrays;
}

std::optional<Memory> Core::average(std::size_t parameter) const {
  if (!runtime_->store.has_average()) return std::nullopt;
  const detail::ParameterPlan& own = plan(parameter);
  return memory_at(own.average.data, detail::code_bytes(DType::f32, own.owned.size()));
}

Memory Core::number(std::size_t parameter, const std::string& name) const {
  const detail::ParameterState* state = runtime_->state.plan().states + entry(parameter).plan;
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
  for (std::size_t slot = 0; slot < call->store.slot_count(entry(parameter)); ++slot) {
    require_owned(parameter, slots.at(slot));
    if (!own.has_packed_moments()) write_array(device, own, own.slots[slot], slots[slot].data());
  }
  if (!own.has_packed_moments()) return;
  const detail::ParameterState state = call->state.parameter(entry(parameter).plan);
  const float offset = state.root_offset > 0
                           ? state.root_offset
                           : detail::root_offset(call->state.groups()[own.group].base,
                                                 std::max<std::int64_t>(state.updates, 1), true);
  device.upload(&call->state.plan().states[entry(parameter).plan].root_offset, &offset, sizeof offset);
  write_packed_moments(device, own, slots[0].data(), slots[1].data(), offset);
}

Progress Core::progress() const {
  const detail::StepScalars scalars = enter()->stepper.read_scalars();
  const detail::ScalerState& scaler = scalars.scaler;
  const auto of_scaler = std::tuple(scaler.scale, scaler.clean_steps, scaler.overflows_left);
  const detail::RecentNorms& recent = scalars.recent_norms;
  const auto of_guard = std::tuple(recent.mean, recent.count, recent.skipped_in_a_row);
  return {scalars.counts.applied, scalars.counts.skipped,
          scalars.settings.loss_scale.dynamic ? std::optional(of_scaler) : std::nullopt,
          scalars.settings.spike_threshold != 0 ? std::optional(of_guard) : std::nullopt};
}

void Core::restore(const Progress& progress) {
  check_progress(progress);
  const auto call = enter();
  const auto& [applied, skipped, of_scaler, of_guard] = progress;
  detail::ScalerState scaler = call->state.scalars().scaler;
  if (of_scaler && call->state.config().loss_scale.dynamic) {
    std::tie(scaler.scale, scaler.clean_steps, scaler.overflows_left) = *of_scaler;
  }
  detail::RecentNorms recent;
  if (of_guard) std::tie(recent.mean, recent.count, recent.skipped_in_a_row) = *of_guard;
  call->state.restore(Config(call->state.config()), scaler, {applied, skipped}, {}, recent);
}

}  // namespace fp8opt::python
