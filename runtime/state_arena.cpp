#include "runtime/state_arena.h"

#include <algorithm>
#include <numeric>

namespace fp8opt::detail {
namespace {

constexpr std::int64_t kCacheLine = 64;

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

  TensorRef take_state(const ParameterPlan& plan, DType dtype) {
    TensorRef state{.data = take(code_bytes(dtype, plan.owned.size())),
                    .first = plan.owned.begin,
                    .rows = plan.weight.rows,
                    .cols = plan.weight.cols,
                    .dtype = dtype};
    if (dtype != DType::f32) {
      state.scaling = Scaling::flat_128;
      state.block_scales = take(ceil_div(plan.owned.size(), kBlock));
    }
    return state;
  }

 private:
  std::uint8_t* base_;
  std::int64_t used_ = 0;
};

void place_master(Carver& carver, ParameterPlan& plan, MasterKind kind) {
  plan.weight_is_master = kind == MasterKind::weight || kind == MasterKind::remainder;
  if (!plan.weight_is_master) {
    plan.master = carver.take_state(plan, kind == MasterKind::f32 ? DType::f32 : DType::f16);
    return;
  }
  plan.master = plan.weight;
  if (kind == MasterKind::remainder) {
    plan.master.data = plan.weight.codes_at(plan.owned.begin);
    plan.master.first = plan.owned.begin;
    plan.master.remainder = reinterpret_cast<std::int16_t*>(carver.take(2 * plan.owned.size()));
  }
}

}  // namespace

StateArena::StateArena(const std::shared_ptr<Device>& device, std::vector<ParameterPlan>& plans,
                       const std::vector<StateLayout>& layouts, const std::vector<Slot>& slots) {
  std::vector<std::size_t> by_group(plans.size());
  std::iota(by_group.begin(), by_group.end(), 0);
  std::ranges::stable_sort(by_group, {}, [&](std::size_t index) { return plans[index].group; });

  const auto carve = [&](std::uint8_t* base) {
    Carver carver(base);
    for (const std::size_t index : by_group) place_master(carver, plans[index], layouts[index].master);
    for (std::size_t slot = 0; slot < slots.size(); ++slot) {
      for (const std::size_t index : by_group) {
        TensorRef& state = plans[index].slots[slot];
        state = carver.take_state(plans[index], layouts[index].slots[slot]);
        state.floored = state.dtype != DType::f32;
      }
    }
    return carver.used();
  };
  memory_ = Buffer<std::uint8_t>(device, carve(nullptr), "master weights and optimizer state");
  carve(memory_.data());
  for (const std::size_t index : by_group) bytes_ += state_bytes(layouts[index], plans[index].owned.size());
}

}  // namespace fp8opt::detail
