#include "runtime/step/stepper.h"

#include "base/text.h"
#include "runtime/step/subclass_updater.h"

namespace fp8opt::detail {

Stepper::Stepper(const Ranks& ranks, const ParameterTable& table, const Sharding& sharding, StateStore& store,
                 StepState& state, const std::vector<Assignment>& assignments)
    : ranks_(ranks), table_(table), store_(store), state_(state), exchange_(ranks, sharding, store, state) {
  const EngineSetup setup{ranks.context(), ranks.device(), state.plan(), store.plans()};
  engine_ = setup.context.backend == Backend::cpu ? make_cpu_engine(setup) : make_cuda_engine(setup);
  for (const auto& [parameters, algorithm] : assignments) {
    segments_.push_back({parameters, algorithm.is_element_wise()
                                         ? engine_->make_updater(algorithm)
                                         : std::make_unique<SubclassUpdater>(algorithm, parameters, setup,
                                                                             table, state, *engine_)});
  }
}

void Stepper::step() {
  start_step();
  apply(false);
}

void Stepper::measure() {
  start_step();
  engine_->enter(Phase::idle);
}

void Stepper::start_step() {
  ranks_.check();
  if (!state_.broken().empty()) {
    throw CheckpointError(state_.broken() + "; the state is incomplete until a load succeeds in full");
  }
  throw_fault_if_due();
  if (exchange_.reducer() != nullptr) {
    engine_->enter(Phase::reduce);
    exchange_.reduce_gradients();
  }
  engine_->clear_tally();
  for (const Segment& segment : segments_) engine_->measure(segment.parameters);
  exchange_.combine_tally();
  measured_ = true;
}

StepReport Stepper::measured() {
  if (!measured_) fail("measured() belongs between measure() and apply() or skip()");
  return state_.assess(read_scalars());
}

void Stepper::apply(bool veto) {
  if (!measured_) fail("{}() needs a measure() before it", veto ? "skip" : "apply");
  measured_ = false;
  engine_->decide(veto);
  for (const Segment& segment : segments_) segment.updater->update(segment.parameters);
  finish_weights();
  throw_fault_if_due();
}

void Stepper::finish_weights() {
  try {
    exchange_.combine_weight_amax();
    engine_->finish_weights();
    if (!exchange_.gathers()) return;
    engine_->enter(Phase::gather);
    exchange_.gather_weights();
    engine_->enter(Phase::idle);
  } catch (const CommunicationError& error) {
    state_.set_broken(error.what());
    throw;
  }
}

void Stepper::set_grad(const Entry& entry, const TensorView& grad) {
  require_between_steps("set_grad");
  if (entry.plan < 0) return;
  const TensorRef checked = table_.gradient_ref(entry, grad, store_.device());
  if (GradientReducer* reducer = exchange_.reducer()) {
    reducer->set_gradient(entry.plan, checked);
  } else {
    store_.set_grad(entry, checked);
  }
}

void Stepper::zero_grad() {
  require_between_steps("zero_grad");
  if (GradientReducer* reducer = exchange_.reducer()) reducer->restore();
  engine_->zero_gradients();
}

void Stepper::follow_moves(const std::vector<const Entry*>& moved) {
  bool masters_moved = false;
  for (const Entry* entry : moved) {
    if (entry->plan >= 0 && store_.follow_move(*entry)) masters_moved = true;
  }
  exchange_.follow_weights(store_);
  if (masters_moved) attach();
}

void Stepper::attach() {
  for (const Segment& segment : segments_) segment.updater->attach();
}

void Stepper::require_between_steps(std::string_view call) const {
  if (measured_) fail("{}() cannot come between measure() and apply() or skip()", call);
}

void Stepper::throw_fault_if_due() {
  if (engine_->fault_seen() && exchange_.fault_is_due()) read_scalars();
}

StepScalars Stepper::read_scalars() {
  const StepScalars scalars = state_.scalars();
  ranks_.check();
  if (scalars.fault == 0) return scalars;
  engine_->clear_fault();
  if (scalars.fault == kReplicaFault) exchange_.throw_replica_fault();
  const StepReport report = state_.last_step(scalars);
  fail<LossScaleError>(
      "step {}: the gradient of {}{} is not finite, and the loss scale {} cannot go below its floor of {}. "
      "The step was skipped and the state is intact",
      report.step, quote(report.overflow_parameter),
      ranks_.alone() ? "" : fmt::format(" on rank {}", report.overflow_rank), report.loss_scale,
      scalars.settings.loss_scale.min);
}

}  // namespace fp8opt::detail
