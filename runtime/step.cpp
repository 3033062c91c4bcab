#include <algorithm>

#include "base/text.h"
#include "fp8opt/detail/optimizer/loss_scaler.h"
#include "runtime/runtime.h"

namespace fp8opt::detail {

void Runtime::measure() {
  require_usable();
  if (ranks.reduces()) {
    engine->enter(Phase::reduce);
    ranks.reduce_gradients();
  }
  engine->measure();
  ranks.combine_tally();
  measured = true;
}

void Runtime::apply(bool veto) {
  if (!measured) fail("{}() needs a measure() before it", veto ? "skip" : "apply");
  measured = false;
  engine->decide(veto);
  if (whole_tensor_step) {
    whole_tensor_step->run(*this);
  } else {
    engine->update();
    finish_weights();
  }
  engine->enter(Phase::idle);
  if (engine->fault_seen() && ranks.fault_is_due()) read_scalars();
}

void Runtime::finish_weights() {
  try {
    ranks.combine_weight_amax();
    engine->finish_weights();
    if (!ranks.is_sharded()) return;
    engine->enter(Phase::gather);
    ranks.gather_weights();
    engine->enter(Phase::idle);
  } catch (const CommunicationError& error) {
    broken = error.what();
    throw;
  }
}

void Runtime::set_grad(const Entry& entry, const TensorView& grad) {
  require_between_steps("set_grad");
  if (entry.plan < 0) return;
  TensorRef& current = plans[entry.plan].grad;
  current = table.gradient_ref(entry, grad, *device);
  if (ranks.reduces()) {
    ranks.set_gradient(entry.plan, current);
  } else {
    device->upload(&step_plan.parameters[entry.plan].grad, &current, sizeof current);
  }
}

void Runtime::zero_grad() {
  require_between_steps("zero_grad");
  if (ranks.reduces()) ranks.restore_gradients();
  engine->zero_gradients();
}

void Runtime::require_between_steps(std::string_view call) const {
  if (measured) fail("{}() cannot come between measure() and apply() or skip()", call);
}

void Runtime::require_usable() {
  ranks.check();
  if (!broken.empty())
    throw CheckpointError(broken + "; the state is incomplete until a load succeeds in full");
  if (engine->fault_seen() && ranks.fault_is_due()) read_scalars();
}

StepScalars Runtime::read_scalars() {
  const StepScalars values = scalars.read(0);
  ranks.check();
  if (values.fault != 0) throw_fault(values);
  return values;
}

void Runtime::write_scalars(const StepScalars& values) {
  StepScalars complete = values;
  complete.loss_scale = scale_in_use(values.scaler);
  scalars.write(0, complete);
  overridden = values.scaler.override_scale != 0;
}

void Runtime::throw_fault(const StepScalars& values) {
  engine->clear_fault();
  if (values.fault == kReplicaFault) ranks.throw_replica_fault();
  const std::int64_t step = values.counts.applied + values.counts.skipped;
  const StepReport report = report_of(history.read((step - 1) % config.history_length));
  fail<LossScaleError>(
      "step {}: the gradient of {}{} is not finite, and the loss scale {} cannot go below its floor of {}. "
      "The step "
      "was skipped and the state is intact",
      step, quote(report.overflow_parameter),
      step_plan.rank_count > 1 ? fmt::format(" on rank {}", report.overflow_rank) : "", report.loss_scale,
      values.settings.loss_scale.min);
}

std::vector<StepRecord> Runtime::read_history() {
  read_scalars();
  std::vector<StepRecord> records = history.read();
  std::erase_if(records, [](const StepRecord& record) { return record.step == 0; });
  std::ranges::sort(records, {}, &StepRecord::step);
  return records;
}

StepReport Runtime::report_of(const StepRecord& record) const {
  return {
      .step = record.step,
      .skipped = record.skip_reason != SkipReason::none,
      .skip_reason = record.skip_reason,
      .grad_norm = record.grad_norm,
      .dense_norm = record.dense_norm,
      .expert_norm = record.expert_norm,
      .clip_factor = record.clip_factor,
      .loss_scale = record.loss_scale,
      .lr = record.lr,
      .overflow_parameter = record.overflow_id < tensor_names.size() ? tensor_names[record.overflow_id] : "",
      .overflow_rank = record.overflow_rank};
}

}  // namespace fp8opt::detail
