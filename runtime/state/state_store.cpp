#include "runtime/state/state_store.h"

#include <xxhash.h>

#include "fp8opt/detail/optimizer/weight_scale.h"
#include "tensor/packed_moments.h"

namespace fp8opt::detail {
namespace {

// Only formats too narrow to hold a weight unscaled get a scale.
TensorRef as_written(TensorRef weight) {
  if (format_of(weight.dtype).bits >= 16) weight.scale_inv = nullptr;
  return weight;
}

ParameterPlan plan_without_state(const Entry& entry, const Sharding& sharding) {
  const Parameter& parameter = entry.parameter;
  return {.grad = entry.grad,
          .weight = as_written(entry.weight),
          .transposed = as_written(entry.transposed),
          .owned = sharding.owned(entry),
          .placement = entry.placement,
          .noise_id = XXH64(parameter.name.data(), parameter.name.size(),
                            static_cast<std::uint64_t>(parameter.expert + 1)),
          .id = sharding.id(entry),
          .amax_slot = sharding.amax_slot(entry),
          .group = entry.group,
          .is_expert = parameter.expert >= 0,
          .counts_in_norm = sharding.is_owner(entry)};
}

}  // namespace

StateStore::StateStore(std::shared_ptr<Device> device, const ParameterTable& table, const Sharding& sharding,
                       const Algorithms& algorithms, const Config& config, bool masters_in_weights)
    : device_(std::move(device)),
      has_average_(config.weight_average != 0),
      amax_history_length_(config.delayed_scaling.history_length) {
  for (int group = 0; group < algorithms.group_count(); ++group)
    slot_counts_.push_back(algorithms.of(group).slots().size());
  std::vector<StateLayout> layouts;
  std::vector<int> delayed;
  for (const Entry* entry : table.trained()) {
    ParameterPlan& plan = plans_.emplace_back(plan_without_state(*entry, sharding));
    const Algorithm& algorithm = algorithms.of(entry->group);
    layouts.push_back(state_layout(algorithms.state_of(entry->group), plan.weight.dtype, entry->whole_shape(),
                                   algorithm.slots(), algorithm.is_adam()));
    layouts.back().has_average = has_average_;
    if (masters_in_weights) layouts.back() = with_master_in_weight(layouts.back(), plan.weight.dtype);
    if (layouts.back().weight_is_master) {
      require_own_master(plan.weight.dtype, plan.weight.scaling, entry->label);
    }
    if (has_tensor_scale(plan) && plan.weight.scaling == Scaling::delayed) delayed.push_back(entry->plan);
  }
  arena_ = StateArena(device_, plans_, layouts, device_->is_host() ? 0 : config.offload);

  amax_histories_ = Buffer<float>(device_, delayed.size() * amax_history_length_, "amax histories");
  for (std::size_t i = 0; i < delayed.size(); ++i) {
    plans_[delayed[i]].amax_history = amax_histories_.data() + i * amax_history_length_;
  }
  device_plans_ = Buffer(device_, plans_, "the step's bookkeeping");
}

std::vector<float> StateStore::read_master(const Entry& entry) const {
  return download_floats(device_, array(entry, 0), entry.plan < 0 ? entry.weight.all() : plan(entry)->owned);
}

std::vector<float> StateStore::read_slot(const Entry& entry, std::size_t slot, float root_offset) const {
  const ParameterPlan& kept = plans_[entry.plan];
  const TensorRef& wanted = array(entry, 1 + slot);
  if (!is_among(wanted.storage(), kPackedStorages)) return download_floats(device_, wanted, kept.owned);
  std::vector<float> values(kept.owned.size());
  const auto unpack = slot == 0 ? unpack_m : unpack_v;
  unpack(download_packed(*device_, kept.slots[0], kept.slots[1], kept.owned, root_offset), values.data());
  return values;
}

void StateStore::restart_average(const Entry& entry) const {
  const ParameterPlan& kept = plans_[entry.plan];
  if (has_average_ && !kept.owned.empty()) device_->cast(kept.master, kept.average, kept.owned, {});
}

bool StateStore::follow_move(const Entry& entry) {
  ParameterPlan& plan = plans_[entry.plan];
  plan.weight.data = entry.weight.data;
  device_plans_.write(entry.plan, &ParameterPlan::weight, plan.weight);
  if (!plan.weight_is_master()) return false;
  plan.master.data = plan.weight.codes_at(plan.master.first);
  device_plans_.write(entry.plan, &ParameterPlan::master, plan.master);
  return true;
}

}  // namespace fp8opt::detail
