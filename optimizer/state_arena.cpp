#include "optimizer/state_arena.h"

#include <algorithm>

#include "fp8opt/detail/optimizer/weight_scale.h"

namespace fp8opt::detail {
namespace {

// Hands out consecutive aligned pieces. Without a base it only adds up their sizes.
class Carver {
 public:
  explicit Carver(std::uint8_t* base) : base_(base) {}

  std::int64_t used() const { return used_; }

  std::uint8_t* take(std::int64_t bytes) {
    std::uint8_t* piece = base_ == nullptr ? nullptr : base_ + used_;
    used_ += round_up(bytes, kCacheLine);
    return piece;
  }

  TensorRef take_state(const ParameterPlan& plan, Storage storage) {
    const StoredBytes bytes = stored_bytes(storage, plan.owned.size());
    TensorRef state{.data = take(bytes.codes),
                    .first = plan.owned.begin,
                    .rows = plan.weight.rows,
                    .cols = plan.weight.cols};
    state.keep_as(storage);
    if (has_blocks(state.scaling)) state.block_scales = take(bytes.scales);
    return state;
  }

  TensorRef take_master(const ParameterPlan& plan, const StateLayout& layout) {
    if (!layout.weight_is_master) return take_state(plan, layout.master);
    TensorRef master = plan.weight;
    if (is_among(layout.master, kSplitStorages)) {
      master.keep_as(layout.master);
      master.data = plan.weight.codes_at(plan.owned.begin);
      master.first = plan.owned.begin;
      master.remainder = take(stored_bytes(layout.master, plan.owned.size()).remainders);
    }
    return master;
  }

 private:
  std::uint8_t* base_;
  std::int64_t used_ = 0;
};

UpdatePolicy policy_of(const ParameterPlan& plan, const StateLayout& layout) {
  if (layout.weight_is_master) {
    const bool rounds_coarsely = is_among(layout.master, kPlainStorages & ~set_of(DType::f32));
    return {WeightWrite::as_master, layout.is_adam && rounds_coarsely};
  }
  const Scaling scaling = plan.weight.scaling;
  const bool scale_is_known =
      !has_tensor_scale(plan) || scaling == Scaling::tensor_pow2 || scaling == Scaling::delayed;
  if (!scale_is_known || plan.weight.dtype == DType::hif8) return {WeightWrite::in_recast};
  return {has_blocks(scaling) ? WeightWrite::after_range : WeightWrite::with_master};
}

// Returns the bytes that these plans take.
std::int64_t carve(std::uint8_t* base, const std::vector<std::size_t>& chosen,
                   std::vector<ParameterPlan>& plans, const std::vector<StateLayout>& layouts) {
  Carver carver(base);
  for (const std::size_t index : chosen)
    plans[index].master = carver.take_master(plans[index], layouts[index]);
  for (std::size_t slot = 0; slot < kMaxSlots; ++slot) {
    for (const std::size_t index : chosen) {
      const std::vector<Storage>& slots = layouts[index].slots;
      if (slot >= slots.size()) continue;
      ParameterPlan& plan = plans[index];
      plan.slots[slot] = carver.take_state(plan, slots[slot]);
      if (slots[slot] == Storage::root_11) plan.slots[slot].data = plan.slots[slot - 1].data;
    }
  }
  for (const std::size_t index : chosen) {
    if (layouts[index].has_average) plans[index].average = carver.take_state(plans[index], Storage::f32);
  }
  return carver.used();
}

}  // namespace

StateArena::StateArena(const std::shared_ptr<Device>& device, std::vector<ParameterPlan>& plans,
                       const std::vector<StateLayout>& layouts, double offload) {
  const auto bytes_of = [&](std::size_t index) {
    return layouts[index].state_bytes(plans[index].owned.size());
  };
  for (std::size_t index = 0; index < plans.size(); ++index) bytes_ += bytes_of(index);

  std::vector<std::size_t> own;
  std::vector<std::size_t> offloaded;
  for (std::size_t index = 0; index < plans.size(); ++index) {
    const bool is_offloaded = static_cast<double>(offloaded_bytes_) < offload * static_cast<double>(bytes_);
    (is_offloaded ? offloaded : own).push_back(index);
    if (is_offloaded) offloaded_bytes_ += bytes_of(index);
    plans[index].policy = policy_of(plans[index], layouts[index]);
  }

  const auto allocate = [&](std::vector<std::size_t>& chosen, Memory where) {
    std::ranges::stable_sort(chosen, {}, [&](std::size_t index) { return plans[index].group; });
    Buffer<std::uint8_t> memory(device, carve(nullptr, chosen, plans, layouts),
                                "master weights and optimizer state", where);
    carve(memory.data(), chosen, plans, layouts);
    return memory;
  };
  memory_ = allocate(own, Memory::own);
  offloaded_ = allocate(offloaded, Memory::pinned_host);
}

}  // namespace fp8opt::detail
