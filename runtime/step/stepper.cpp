#include "runtime/step/stepper.h"

#include <algorithm>

#include "base/text.h"
#include "runtime/muon/muon_updater.h"
#include "runtime/step/subclass_updater.h"

namespace fp8opt::detail {
namespace {

void require_unreleased(GradientMode mode, std::string_view call) {
  if (mode != GradientMode::released) return;
  fail(
      "{}() cannot work when gradients are released: take_grad has already updated the parameters, so it is "
      "too late to veto the step. Call step(), or hold the gradients (gradients = \"held\")",
      call);
}

}  // namespace

Stepper::Stepper(const Ranks& ranks, const Algorithms& algorithms, const ParameterTable& table,
                 const Sharding& sharding, StateStore& store, StepState& state)
    : ranks_(ranks),
      table_(table),
      store_(store),
      state_(state),
      exchange_(ranks, sharding, store, state),
      arrivals_(table, state.config()) {
  const EngineSetup setup{ranks.context(), ranks.device(), state.plan(), store.plans()};
  engine_ = setup.context.backend == Backend::cpu ? make_cpu_engine(setup) : make_cuda_engine(setup);
  const auto updater_for = [&](const Algorithm& algorithm, Range plans) -> std::unique_ptr<Updater> {
    if (algorithm.subclass()) return make_subclass_updater(algorithm, plans, setup, table, state, *engine_);
    if (algorithm.reach() == Algorithm::Reach::element) return engine_->make_updater(algorithm);
    return std::make_unique<MuonUpdater>(
        ranks, make_agenda(ranks, table, sharding, store, state.config(), plans), state, *engine_);
  };
  for (const Range plans : table.segments())
    segments_.push_back({plans, updater_for(algorithms.by_segment()[segments_.size()], plans)});
  if (mode() == GradientMode::held)
    held_ = std::make_unique<HeldGradients>(ranks, table, sharding, store, state);
}

void Stepper::step() {
  if (mode() == GradientMode::released) return close_released_step();
  start_step();
  apply(false);
}

void Stepper::measure() {
  require_unreleased(mode(), "measure");
  start_step();
  engine_->enter(Phase::idle);
}

void Stepper::require_intact_state() const {
  if (state_.broken().empty()) return;
  throw CheckpointError(state_.broken() +
                        "; the state is incomplete until a load succeeds in full, so load a checkpoint that "
                        "has optimizer state");
}

void Stepper::start_step() {
  ranks_.check();
  require_intact_state();
  // A step that has taken gradients goes on to its end, where it has done nothing and is closed.
  if (!held_) throw_fault_if_due();
  if (held_ && !measured_) {
    held_->require_complete(arrivals_);
    if (ranks_.reduces()) engine_->enter(Phase::reduce);
    try {
      held_->publish(arrivals_);
    } catch (const ArgumentError&) {
      engine_->enter(Phase::idle);
      throw;
    }
  } else if (exchange_.reducer() != nullptr) {
    engine_->enter(Phase::reduce);
    exchange_.reduce_gradients();
  }
  engine_->clear_tally();
  engine_->measure({0, state_.plan().parameter_count});
  if (held_) held_->blame_origin();
  state_.add_loss_to_tally();
  exchange_.combine_tally();
  measured_ = true;
}

void Stepper::take_grad(const Entry& entry, const std::string& name, const TensorView& grad) {
  if (mode() == GradientMode::borrowed) {
    fail("take_grad needs Config::gradients to be held or released; borrowed gradients go to set_grad");
  }
  require_not_measured("take_grad");
  require_intact_state();
  if (entry.plan < 0) return;
  if (entry.weight.size() == 0) {
    if (held_ && !grad.empty()) held_->take_without_elements(entry);
    return;
  }
  const TensorRef checked = table_.gradient_ref(entry, grad, store_.device());
  const std::size_t alias = arrivals_.count(entry, name, !checked.empty(), !store_.device().can_wait());
  if (held_) {
    held_->take(entry, alias, checked, arrivals_);
  } else if (!checked.empty()) {
    release(entry, checked);
  }
}

void Stepper::release(const Entry& entry, const TensorRef& grad) {
  store_.set_grad(entry, grad);
  engine_->decide_tensor(entry.plan);
  const auto holds_it = [&](const Segment& segment) { return entry.plan < segment.parameters.end; };
  std::ranges::find_if(segments_, holds_it)->updater->update({entry.plan, entry.plan + 1});
}

void Stepper::close_released_step() {
  ranks_.check();
  require_intact_state();
  arrivals_.require_complete();
  state_.add_loss_to_tally();
  exchange_.combine_tally();
  state_.forget_loss();
  arrivals_.clear();
  engine_->close_released_step();
  finish_weights();
  throw_fault_if_due();
}

StepReport Stepper::measured() {
  if (!measured_) fail("measured() belongs between measure() and apply() or skip()");
  return state_.assess(read_scalars());
}

void Stepper::apply(bool veto) {
  require_unreleased(mode(), veto ? "skip" : "apply");
  if (!measured_) fail("{}() needs a measure() before it", veto ? "skip" : "apply");
  measured_ = false;
  state_.forget_loss();
  arrivals_.clear();
  if (held_) held_->end_step();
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
  if (mode() != GradientMode::borrowed) {
    fail("set_grad is for borrowed gradients; give held and released ones to take_grad");
  }
  require_not_measured("set_grad");
  if (entry.plan < 0) return;
  const TensorRef checked = table_.gradient_ref(entry, grad, store_.device());
  if (GradientReducer* reducer = exchange_.reducer()) {
    reducer->set_gradient(entry.plan, checked);
  } else {
    store_.set_grad(entry, checked);
  }
}

void Stepper::zero_grad() {
  require_not_measured("zero_grad");
  require_nothing_released("zero_grad");
  if (mode() == GradientMode::borrowed) {
    if (GradientReducer* reducer = exchange_.reducer()) reducer->restore();
    engine_->zero_gradients();
  } else if (held_) {
    held_->discard(arrivals_);
    arrivals_.clear();
  }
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

std::int64_t Stepper::scratch_bytes() const {
  std::int64_t bytes = 0;
  for (const Segment& segment : segments_) bytes += segment.updater->scratch_bytes();
  return bytes;
}

void Stepper::require_not_measured(std::string_view call) const {
  if (measured_) fail("{}() cannot come between measure() and apply() or skip()", call);
}

void Stepper::require_nothing_taken(std::string_view call) const {
  const Entry* first = arrivals_.first();
  if (first == nullptr) return;
  fail("{}() cannot come in the middle of a step, which began with the gradient of {}. Call step(){} first",
       call, first->label, held_ ? " or zero_grad()" : "");
}

void Stepper::require_between_steps(std::string_view call) const {
  require_not_measured(call);
  require_nothing_taken(call);
}

void Stepper::require_nothing_released(std::string_view call) const {
  if (mode() == GradientMode::released) require_nothing_taken(call);
}

void Stepper::throw_fault_if_due() {
  if (engine_->fault_seen() && exchange_.fault_is_due()) read_scalars();
}

StepScalars Stepper::read_scalars() {
  const StepScalars scalars = state_.scalars();
  ranks_.check();
  if (scalars.fault == 0) return scalars;
  if (mode() == GradientMode::released && arrivals_.first() != nullptr) {
    // The fault has kept this step's gradients from being applied, so the step can begin again.
    arrivals_.clear();
    engine_->close_released_step();
    engine_->enter(Phase::idle);
  }
  engine_->clear_fault();
  if (scalars.fault == kReplicaFault)
    exchange_.throw_replica_fault(
        mode() == GradientMode::released
            ? "Released gradients have been applied, so the replicas may differ until a load"
            : "The step changed nothing");
  const StepReport report = state_.last_step(scalars);
  fail<LossScaleError>(
      "step {}: the gradient of {}{} is not finite, and the loss scale {} cannot go below its floor of {}. "
      "{} and the state is intact. Look for the cause in the model or the data, or lower loss_scale.min",
      report.step, quote(report.overflow_parameter),
      ranks_.alone() ? "" : fmt::format(" on rank {}", report.overflow_rank), report.loss_scale,
      scalars.settings.loss_scale.min,
      report.skipped ? "The step was skipped" : "That parameter was left alone");
}

}  // namespace fp8opt::detail
