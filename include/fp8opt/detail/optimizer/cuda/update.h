// The second pass, with the bits of optimizer/cpu/update.cpp. It is a header because nvcc compiles it again
// for each rule of a user's, under the user's flags: every float operation in it is assembly.
#pragma once

#include <cstdint>

#include "fp8opt/detail/optimizer/cuda/lanes.h"
#include "fp8opt/detail/optimizer/cuda/update_task.h"
#include "fp8opt/detail/tensor/cuda/store.h"

namespace fp8opt::detail::gpu {

inline constexpr int kHeld = FP8OPT_TUNE_ELEMENTS;  // by a thread in one round
inline constexpr int kHeldByWarp = kWarp * kHeld;

static_assert((kHeld == 8 || kHeld == 16) && FP8OPT_TUNE_PIECE % 4 == 0 && kHeld % FP8OPT_TUNE_PIECE == 0);

using UpdateRun = RunOf<kHeld, FP8OPT_TUNE_PIECE>;

template <int Slots>
struct Held {
  float grad[kHeld];
  float master[kHeld];
  float slots[Slots > 0 ? Slots : 1][kHeld];
};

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

// What the code for a chunk has to expect. A layout that is not kGeneral has whole, aligned runs, all its
// slots, and a gradient without block scales.
struct AnyLayout {
  static constexpr bool kGeneral = true;
  static constexpr bool kMayFeedBack = true;
  using Grad = ViewForms;
  using Master = FormSet<kMasterStorages>;
  using Weight = CommonForms;
  template <int Index>
  using Slot = FormSet<kSlotStorages>;

  FP8OPT_DEVICE static WeightWrite weight_write(const UpdateTask& task) { return task.weight_write; }
};

// One round of a thread: it loads its run of each array, advances them, and stores them.
template <class Layout, int Slots>
class Round {
 public:
  FP8OPT_DEVICE Round(const UpdateTask& task, UpdateRun run) : task_(task), run_(run) {}

  // Returns the bits of the amax of the new masters.
  template <class Rule>
  FP8OPT_DEVICE std::uint32_t update(const Rule& rule) {
    load();
    rule.advance(task_.scalars->step, held_);

    const std::uint32_t index = task_.whole_index[run_.begin / kStateBlock] + run_.begin % kStateBlock;
    const Rounding rounding = Rounding{1, true, task_.scalars->noise}.from(index);
    const float amax = store_master(rule, rounding);
    if (Layout::weight_write(task_) == WeightWrite::with_master) {
      store<typename Layout::Weight>(array(UpdateTask::kWeight), run_, {task_.scalars->weight_scale},
                                     held_.master, amax);
    }
    for_each_slot([&](auto forms, int slot) {
      clear_tail(held_.slots[slot], run_);
      store<decltype(forms)>(array(UpdateTask::kFirstSlot + slot), run_, rounding, held_.slots[slot],
                             amax_of(held_.slots[slot]));
    });
    return scalar::to_bits(amax);
  }

 private:
  using Grad = typename Layout::Grad;
  using Master = typename Layout::Master;

  FP8OPT_DEVICE Array array(int index) const { return task_.arrays[index]; }

  // Calls use(forms, slot) for each slot that the plan has, of the Slots that it may have.
  template <int Slot = 0, class Use>
  FP8OPT_DEVICE void for_each_slot([[maybe_unused]] const Use& use) const {
    if constexpr (Slot < Slots) {
      if (!Layout::kGeneral || array(UpdateTask::kFirstSlot + Slot).storage != 0) {
        use(typename Layout::template Slot<Slot>{}, Slot);
      }
      for_each_slot<Slot + 1>(use);
    }
  }

  // The lanes' addresses are spread evenly, so that they meet every sector that the warp will need.
  FP8OPT_DEVICE void prefetch_next_round() const {
    const unsigned block = run_.begin / kStateBlock * kStateBlock + kUpdateThreads * kHeld;
    if (static_cast<int>(block) + kStateBlock > task_.count) return;
    const unsigned element = block + threadIdx.x % (kStateBlock / kHeld) * kHeld;
    const auto prefetch = [&](auto forms, const Array& of) {
      using Set = decltype(forms);
      const int bytes = Set::template has_width<2>(of) ? 2 : Set::template has_width<4>(of) ? 4 : 1;
      if (!Set::has_nibbles(of)) ptx::prefetch(of.codes + element * bytes);
      if (Set::is_split(of)) ptx::prefetch(of.extra + element * bytes);
    };
    prefetch(Grad{}, array(UpdateTask::kGrad));
    prefetch(Master{}, array(UpdateTask::kMaster));
    for_each_slot([&](auto forms, int slot) { prefetch(forms, array(UpdateTask::kFirstSlot + slot)); });
  }

  // Every load is under way before the first is needed.
  FP8OPT_DEVICE void load() {
    const Codes<kHeld> grad = fetch<Grad>(array(UpdateTask::kGrad), run_);
    const Codes<kHeld> master = fetch<Master>(array(UpdateTask::kMaster), run_);
    [[maybe_unused]] Codes<kHeld> slots[kMaxSlots] = {};
    for_each_slot([&](auto forms, int slot) {
      slots[slot] = fetch<decltype(forms)>(array(UpdateTask::kFirstSlot + slot), run_);
    });
    if (FP8OPT_TUNE_PREFETCH) prefetch_next_round();

    decode<Grad>(array(UpdateTask::kGrad), grad, held_.grad);
    if (Layout::kGeneral && task_.grad_with_blocks != nullptr) {
      apply_block_scales(*task_.grad_with_blocks, UpdateRun{task_.begin + run_.begin, run_.count},
                         held_.grad);
    }
    apply_scale_inv(UpdateTask::kGrad, held_.grad);
    multiply(held_.grad, task_.scalars->grad_factor);

    decode<Master>(array(UpdateTask::kMaster), master, held_.master);
    if (Master::template has_width<1>(array(UpdateTask::kMaster))) {
      apply_scale_inv(UpdateTask::kMaster, held_.master);
    }
    for_each_slot([&](auto forms, int slot) {
      decode<decltype(forms)>(array(UpdateTask::kFirstSlot + slot), slots[slot], held_.slots[slot]);
    });
  }

  FP8OPT_DEVICE void apply_scale_inv(int index, float (&values)[kHeld]) const {
    if (scalar::to_bits(task_.scale_invs[index]) != scalar::to_bits(1))
      multiply(values, task_.scale_invs[index]);
  }

  // Leaves in held_.master what the weight is the cast of, and returns its amax.
  template <class Rule>
  FP8OPT_DEVICE float store_master([[maybe_unused]] const Rule& rule, Rounding rounding) {
    const Array master = array(UpdateTask::kMaster);
    // Whatever the rule made of the padding must not reach a block's scale.
    clear_tail(held_.master, run_);
    const float amax = amax_of(held_.master);
    if (Layout::weight_write(task_) == WeightWrite::as_master) rounding.scale = task_.scalars->weight_scale;
    const Codes<kHeld> stored = store<Master>(master, run_, rounding, held_.master, amax);
    if constexpr ((Master::kSet & kScaledStorages) != 0) {
      if (Master::is_scaled(master)) {
        decode<FormSet<Master::kSet & kScaledStorages>>(master, stored, held_.master);
        return amax_of(held_.master);
      }
    }
    // A gain comes only with a weight that is its own master, and so with a plain storage.
    if constexpr (Rule::kFeedsBack && Layout::kMayFeedBack) {
      if (task_.scalars->feedback_gain != 0) {
        float values[kHeld];
        decode<FormSet<Master::kSet & kPlainStorages>>(master, stored, values);
        if (Master::template has_width<1>(master)) multiply(values, ptx::divide(1, rounding.scale));
        rule.feed_back(task_.scalars->step, task_.scalars->feedback_gain, values, held_);
      }
    }
    return amax;
  }

  const UpdateTask& task_;
  UpdateRun run_;
  Held<Slots> held_{};
};

// Returns the bits of the amax of this thread's new masters.
template <class Layout, int Slots, class Rule>
FP8OPT_DEVICE std::uint32_t update_chunk(const UpdateTask& task, const Rule& rule) {
  constexpr unsigned kLanes = kStateBlock / kHeld;  // that share a block
  const unsigned lane = threadIdx.x % kWarp;
  const unsigned in_warp = lane / kLanes * kStateBlock + lane % kLanes * FP8OPT_TUNE_PIECE;
  const unsigned count = task.count;
  if constexpr (Layout::kGeneral) ptx::mark_general_loop();
  std::uint32_t amax = 0;
#pragma unroll 1
  for (unsigned start = threadIdx.x / kWarp * kHeldByWarp; start < count; start += kUpdateThreads * kHeld) {
    UpdateRun run = run_before<kHeld, FP8OPT_TUNE_PIECE>(start + in_warp, count);
    run.checked = !Layout::kGeneral || (task.is_aligned && start + kHeldByWarp <= count);
    amax = scalar::max_bits(amax, Round<Layout, Slots>(task, run).update(rule));
  }
  return amax;
}

// A block of threads for each chunk. update(task) is a call of update_chunk.
template <class Update>
__global__ void __launch_bounds__(kUpdateThreads, Update::kResidentBlocks)
    update_kernel(const __grid_constant__ PassArguments pass, const __grid_constant__ Update update) {
  __shared__ UpdateTask task;
  const std::int64_t chunk = pass.chunks.numbers.begin + blockIdx.x;
  if (chunk >= pass.chunks.numbers.end) return;
  const int index = pass.chunks.owners[chunk];
  const Change change = pass.plan.states[index].change;
  task.fill(pass, index, chunk);
  __syncthreads();  // the task is complete
  if (change == Change::none) return;

  const std::uint32_t amax = update(task);
  const ParameterPlan& parameter = pass.plan.parameters[index];
  if (has_tensor_scale(parameter)) raise_from_warp(pass.plan.weight_amax + parameter.amax_slot, amax);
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

  FP8OPT_DEVICE std::uint32_t operator()(const UpdateTask& task) const {
    return update_chunk<AnyLayout, kSlotsOf<Functor>>(task, *this);
  }
};

// CompiledRule::cuda_update.
template <class Functor>
void launch_user_update(const void* functor, const CudaUpdateLaunch& launch) {
  launch_update(launch, UserUpdate<Functor>{*static_cast<const Functor*>(functor)});
}

}  // namespace fp8opt::detail::gpu
