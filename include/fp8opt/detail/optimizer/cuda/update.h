// The second pass, with the bits of optimizer/cpu/update.cpp. It is a header because nvcc compiles it again
// for each rule of a user's, under the user's flags: every float operation in it is assembly.
#pragma once

#include <cstdint>

#include "fp8opt/detail/optimizer/cuda/lanes.h"
#include "fp8opt/detail/optimizer/cuda/update_round.h"

namespace fp8opt::detail::gpu {

template <class Functor>
inline constexpr int kSlotsOf = Functor::slots.size();

// What the rule leaves in the gradient is kept.
template <class Functor, int Slots>
FP8OPT_DEVICE void apply_rule(const Functor& rule, const RuleStep<float>& scalars, Held<Slots>& held) {
  const RuleStep<Number> step = step_in_lanes<Number>(scalars);
#pragma unroll
  for (int i = 0; i < kHeld; i += GpuLanes::kCount) {
    Number weight = number_at(held.master + i);
    Number grad = number_at(held.grad + i);
    Number state[kMaxSlots];
#pragma unroll
    for (int slot = 0; slot < kSlotsOf<Functor>; ++slot) state[slot] = number_at(held.slots[slot] + i);
    rule(step, weight, grad, +state);
    put_number(held.master + i, weight);
    put_number(held.grad + i, grad);
#pragma unroll
    for (int slot = 0; slot < kSlotsOf<Functor>; ++slot) put_number(held.slots[slot] + i, state[slot]);
  }
}

// Returns the bits of the amax of this thread's new masters.
template <class Layout, class Rule>
FP8OPT_DEVICE std::uint32_t update_chunk(UpdateTask& task, const Rule& rule) {
  const unsigned lane = threadIdx.x % kWarp;
  const unsigned in_warp = lane / kLanesOfBlock * kStateBlock + lane % kLanesOfBlock * Layout::kPiece;
  const unsigned count = task.count;
  if constexpr (Layout::kGeneral) ptx::mark_general_loop();
  std::uint32_t amax = 0;
  // The shuffle tells the compiler that the lanes of a warp stay together.
  const unsigned warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
#pragma unroll 1
  for (unsigned start = warp * kHeldByWarp; start < count; start += kUpdateThreads * kHeld) {
    auto run = run_before<kHeld, Layout::kPiece>(start + in_warp, count);
    run.checked = !Layout::kGeneral || (task.is_aligned() && start + kHeldByWarp <= count);
    amax = scalar::max_bits(amax, Round<Layout>(task, run).update(rule));
  }
  return amax;
}

// From the masters as they were stored, which are still in the cache. So it is the same under every rule.
FP8OPT_DEVICE void average_chunk(const UpdateTask& task) {
  using Master = FormSet<kMasterStorages>;
  const Array master = task.array(PreparedUpdate::kMaster);
  auto* const average = reinterpret_cast<std::uint8_t*>(task.prepared->average + task.begin);
  for_each_run({0, task.count}, threadIdx.x / kWarp, kUpdateThreads / kWarp, [&](Run run) {
    RunValues values;
    decode<Master>(master, fetch<Master>(master, run), values);
    if (Master::has_width<1>(master)) multiply(values, task.prepared->scale_invs[PreparedUpdate::kWeight]);
    std::uint32_t words[kRunLength];
    load_words<4>(average, run, words);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      const float behind = scalar::sub(scalar::to_float(words[i]), values[i]);
      words[i] = scalar::to_bits(scalar::mul_add(task.scalars().average_decay, behind, values[i]));
    }
    store_words<4>(average, run, words);
  });
}

// A block of threads for each chunk. update(task) is a call of update_chunk.
template <class Update>
__global__ void __launch_bounds__(kUpdateThreads, Update::kResidentBlocks)
    update_kernel(const __grid_constant__ PassArguments pass, const __grid_constant__ Update update) {
  __shared__ UpdateTask task;
  const std::int64_t chunk = pass.chunks.numbers.begin + blockIdx.x;
  if (chunk >= pass.chunks.numbers.end) return;
  task.fill(pass, chunk);
  __syncthreads();  // the task is complete
  if (!task.prepared->is_due) return;

  const std::uint32_t amax = update(task);
  if (task.prepared->weight_amax != nullptr) raise_from_warp(task.prepared->weight_amax, amax);
  __syncthreads();  // every scale is kept
  task.store_scales();
  if (task.prepared->average == nullptr) return;
  __syncthreads();  // the masters' scales are stored
  average_chunk(task);
}

template <class Update>
void launch_update(const CudaUpdateLaunch& launch, const Update& update) {
  const auto blocks =
      static_cast<unsigned>(std::max<std::int64_t>(launch.arguments.chunks.numbers.size(), 1));
  launch.run("updating the parameters", update_kernel<Update>, blocks, kUpdateThreads, update);
}

template <class Functor>
struct UserUpdate {
  static constexpr int kResidentBlocks = 3;  // leaves registers for a third slot and a long rule
  static constexpr bool kFeedsBack = false;

  Functor rule;

  FP8OPT_DEVICE void advance(const RuleStep<float>& step, Held<kSlotsOf<Functor>>& held) const {
    apply_rule(rule, step, held);
  }

  FP8OPT_DEVICE std::uint32_t operator()(UpdateTask& task) const {
    return update_chunk<AnyLayout<kSlotsOf<Functor>, kSlotStorages>>(task, *this);
  }
};

// CompiledRule::cuda_update.
template <class Functor>
void launch_user_update(const void* functor, const CudaUpdateLaunch& launch) {
  launch_update(launch, UserUpdate<Functor>{*static_cast<const Functor*>(functor)});
}

}  // namespace fp8opt::detail::gpu
