#include "runtime/step/held_gradients.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace fp8opt::detail {

// Below stage 2 a rank may keep whole gradients, as in DeepSpeed, and so has to send them only once.
HeldGradients::HeldGradients(const Ranks& ranks, const ParameterTable& table, const Sharding& sharding,
                             const StateStore& store, const StepState& state)
    : ranks_(ranks),
      table_(table),
      sharding_(sharding),
      step_(state.plan()),
      dtype_(state.config().held_dtype),
      micro_batches_(state.config().batch.accumulation_steps),
      sends_last_only_(ranks.reduces() && micro_batches_.value_or(1) > 1 &&
                       (state.config().zero_stage < 2 || !sharding.is_sharded())),
      status_(ranks.device(), ranks.reduces() ? sharding.layout().tensors.size() + 2 : 0, kReductionTables),
      sums_(sums_setup(store)),
      locals_(sends_last_only_ ? table.trained().size() : 0) {
  if (!ranks.reduces()) return;
  const Link& link = ranks.data_parallel_link();
  StreamingSetup setup{.link = link,
                       .data_parallel = ranks.data_parallel(),
                       .groups = sharding.groups(),
                       .tensor_count = sharding.layout().tensors.size(),
                       .sharded = sharding.is_sharded(),
                       .notes = {status_.data(), first_nonfinite()}};
  for (const Entry* entry : table.trained()) {
    setup.tensors.push_back(
        {sharding.id(*entry), sends_last_only_ ? 1 : 1 + entry->aliases.size(), entry->parameter.expert < 0});
  }
  reducer_.emplace(setup,
                   link.device->is_host() ? make_cpu_courier(link) : make_cuda_courier(link, ranks.context()),
                   sums_);
}

HeldSumsSetup HeldGradients::sums_setup(const StateStore& store) const {
  HeldSumsSetup setup{.link = ranks_.world_link(),
                      .dtype = dtype_,
                      .seed = &step_.scalars->settings.seed,
                      .steps = &step_.scalars->counts,
                      .published = gradients_in(step_)};
  for (const Entry* entry : table_.trained()) {
    const ParameterPlan& plan = store.plans()[entry->plan];
    const bool travels = ranks_.reduces() && sharding_.is_in_group(*entry);
    // An expert that no other rank holds still counts as one rank's part of a mean.
    const int divisor = ranks_.reduces() && !travels ? ranks_.data_parallel().size() : 1;
    setup.tensors.push_back({plan.weight, sends_last_only_ ? plan.weight.all() : plan.owned, plan.placement,
                             plan.noise_id, travels ? status_.data() + plan.id : nullptr,
                             static_cast<float>(divisor)});
  }
  return setup;
}

std::int64_t HeldGradients::rounds(const Arrivals& arrivals) const {
  return sends_last_only_ && !is_retry_ ? 1 : micro_batches_.value_or(arrivals.micro_batches());
}

void HeldGradients::take(const Entry& entry, std::size_t name, const TensorRef& gradient,
                         const Arrivals& arrivals) {
  const Entry* const lost_before = std::exchange(lost_, &entry);
  route(entry, name, gradient, arrivals);
  lost_ = lost_before;
}

void HeldGradients::route(const Entry& entry, std::size_t name, const TensorRef& gradient,
                          const Arrivals& arrivals) {
  if (!reducer_ || !sharding_.is_in_group(entry)) {
    add_locally(entry.plan, gradient);
  } else if (!sends_last_only_ || locals_[entry.plan].has_left) {
    TensorRef shaped = gradient;
    shaped.rows = entry.weight.rows;
    shaped.cols = entry.weight.cols;
    reducer_->give(entry.plan, sends_last_only_ ? 0 : name, shaped, rounds(arrivals));
  } else {
    Local& local = locals_[entry.plan];
    add_locally(entry.plan, gradient);
    local.has_values = local.has_values || !gradient.empty();
    if (arrivals.count_of(entry, name) == micro_batches_ && ++local.finished_names > entry.aliases.size()) {
      send_local_sum(entry);
    }
  }
  if (reducer_) reducer_->move_on();
}

void HeldGradients::add_locally(int parameter, const TensorRef& gradient) {
  if (gradient.empty()) return;
  const Range kept = sums_.kept(parameter);
  ranks_.world_link().jobs->run(sums_.job(parameter, Addend::own, gradient, kept, kept.size()));
}

// The mean then takes the sum's place.
void HeldGradients::send_local_sum(const Entry& entry) {
  Local& local = locals_[entry.plan];
  TensorRef sum = sums_.sum(entry.plan);
  if (!local.has_values) sum.data = nullptr;
  sums_.restart(entry.plan);
  reducer_->give(entry.plan, 0, sum, 1);
  local.has_left = true;
}

void HeldGradients::require_complete(const Arrivals& arrivals) const {
  if (lost_ != nullptr) {
    fail("take_grad failed for {}, so this step lacks a gradient. Call zero_grad() and begin it again",
         lost_->label);
  }
  if (!reducer_) return arrivals.require_complete();
  if (!micro_batches_) arrivals.require_none_repeated();
  if (const int late = reducer_->first_beyond(rounds(arrivals)); late >= 0) {
    fail(
        "a gradient of {} came too late: its micro-batch had been sent to the other ranks, or it has had "
        "more gradients than the step has micro-batches (batch.accumulation_steps, or else as many as the "
        "dense parameters have had). Call zero_grad() on every rank and begin the step again",
        table_.trained()[late]->label);
  }
}

void HeldGradients::finish_rounds(const Arrivals& arrivals, bool is_whole_step) {
  for (std::size_t plan = 0; plan < locals_.size(); ++plan) {
    const Entry& entry = *table_.trained()[plan];
    if (sharding_.is_in_group(entry) && !locals_[plan].has_left) send_local_sum(entry);
  }
  reducer_->finish(rounds(arrivals), is_whole_step);
  is_retry_ = true;
}

void HeldGradients::publish(const Arrivals& arrivals) {
  if (reducer_) {
    finish_rounds(arrivals, true);
    const Link& link = ranks_.data_parallel_link();
    const std::vector<const Entry*> forgotten = arrivals.forgotten();
    const std::uint32_t has_none = forgotten.empty() ? 1 : 0;
    link.device->upload(has_forgotten_none(), &has_none, sizeof has_none);
    link.communicator->max(status_.data(), status_.size() - 1, link.stream);
    if (!forgotten.empty() && link.device->can_wait()) require_complete_on_some_rank(arrivals, forgotten);
  }
  sums_.publish();
}

// What only some ranks lack counts as zeros there, as a borrowed gradient would. Only ranks that lack
// something wait to find out, and they talk only if all of them do.
void HeldGradients::require_complete_on_some_rank(const Arrivals& arrivals,
                                                  const std::vector<const Entry*>& forgotten) {
  const bool one_is_complete = status_.read(status_.size() - 2) != 0;
  ranks_.check();
  if (one_is_complete) return;
  std::vector<std::uint64_t> ranks_without(sharding_.layout().tensors.size());
  for (const Entry* entry : forgotten) ranks_without[sharding_.id(*entry)] = 1;
  ranks_without = ranks_.data_parallel().sum(std::move(ranks_without));
  std::vector<const Entry*> everywhere;
  std::ranges::copy_if(forgotten, std::back_inserter(everywhere), [&](const Entry* entry) {
    return std::cmp_equal(ranks_without[sharding_.id(*entry)], ranks_.data_parallel().size());
  });
  if (!everywhere.empty()) arrivals.throw_forgotten(everywhere);
}

void HeldGradients::blame_origin() {
  if (!reducer_) return;
  ranks_.world_link().jobs->run(
      BlameOrigin{step_.tally + kTallyHeaderWords + step_.rank, status_.data(), first_nonfinite()}, 1);
}

void HeldGradients::end_step() {
  ranks_.device()->zero(status_.data(), status_.size() * sizeof(std::uint32_t));
  std::ranges::fill(locals_, Local{});
  is_retry_ = false;
  lost_ = nullptr;
}

void HeldGradients::discard(const Arrivals& arrivals) {
  if (reducer_ && arrivals.first() != nullptr) finish_rounds(arrivals, false);
  sums_.restart();
  end_step();
}

}  // namespace fp8opt::detail
