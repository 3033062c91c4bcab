#include "runtime/step/exchange.h"

namespace fp8opt::detail {
namespace {

std::vector<WorkingWeight> working_weights(const StateStore& store) {
  std::vector<WorkingWeight> weights;
  weights.reserve(store.plans().size());
  for (const ParameterPlan& plan : store.plans()) weights.push_back({plan.weight, plan.transposed});
  return weights;
}

}  // namespace

Exchange::Exchange(const Ranks& ranks, const Sharding& sharding, const StateStore& store,
                   const StepState& state)
    : ranks_(ranks), sharding_(sharding), step_(state.plan()), tally_size_(state.tally_size()) {
  if (ranks.alone()) return;
  const Link& link = ranks.data_parallel_link();
  const GradientTable measured = gradients_in(step_);
  if (ranks.reduces() && state.config().gradients == GradientMode::borrowed) {
    ReducerSetup setup{
        link, sharding.groups(), {}, {}, sharding.layout().tensors.size(), sharding.is_sharded(), measured};
    for (const ParameterPlan& plan : store.plans()) {
      setup.gradients.push_back(plan.grad);
      setup.tensors.push_back(plan.id);
    }
    reducer_.emplace(setup, staging_);
  }
  if (sharding.is_sharded())
    weight_gather_.emplace(link, sharding.groups(), working_weights(store), staging_);
  replica_check_.emplace(ReplicaCheckSetup{
      .link = ranks.world_link(),
      .entries = sharding.replicas_to_check(),
      .piece_count = sharding.layout().replicated.size(),
      .gradients = measured,
      .compares_values = sharding.compares_gradients(),
      .presence_words = step_.tally + step_.tally_words(),
      .overflow_words = step_.tally + kTallyHeaderWords,
      .fault = &step_.scalars->fault,
      .progress = {&step_.scalars->counts.applied, &step_.scalars->loss_scale, &step_.groups->base.lr}});
}

void Exchange::combine_tally() {
  if (!replica_check_) return;
  if (reducer_) reducer_->blame_origin(step_.tally + kTallyHeaderWords + step_.rank);
  replica_check_->contribute();
  ranks_.world_link().communicator->sum(step_.tally, tally_size_, ranks_.world_link().stream);
  replica_check_->judge();
}

void Exchange::follow_weights(const StateStore& store) {
  if (weight_gather_) weight_gather_->follow(sharding_.groups(), working_weights(store));
}

// GPUs tell their hosts of a fault at different moments. A rank that threw at once would leave out
// collectives that the others still queue, so all go on to a step that no host can have passed without seeing
// the fault.
bool Exchange::fault_is_due() const {
  constexpr std::uint32_t kMostStepsAhead = 32;
  return !replica_check_ || ranks_.device()->is_host() || replica_check_->idle_steps() >= kMostStepsAhead;
}

}  // namespace fp8opt::detail
