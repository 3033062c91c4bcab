// One update kernel for all built-in optimizers, with straight-line loops for AdamW's usual layouts.
#include "fp8opt/detail/optimizer/cuda/update.h"

#include "fp8opt/detail/optimizer/rules.h"

namespace fp8opt::detail {
namespace gpu {
namespace {

constexpr int kBuiltInSlots = 2;
using BuiltInHeld = Held<kBuiltInSlots>;

// Adam, leaving the root of v in the gradient's place, where the error feedback finds it.
template <bool Decoupled>
struct AdamKeepingRoot : AdamRule<Decoupled> {
  template <class Real>
  FP8OPT_INLINE void operator()(const RuleStep<Real>& step, Real& weight, Real& grad, Real* state) const {
    this->advance_moments(step, Decoupled ? grad : fma(step.weight_decay, weight, grad), state);
    grad = sqrt(state[1]);
    this->advance_weight(step, weight, state[0], grad);
  }
};

template <class Functor>
FP8OPT_DEVICE void apply_built_in(const Functor& rule, const RuleStep<float>& step, BuiltInHeld& held) {
  apply_rule(rule, step, held);
}

template <bool Decoupled>
FP8OPT_DEVICE void apply_built_in(AdamRule<Decoupled> /*rule*/, const RuleStep<float>& step,
                                  BuiltInHeld& held) {
  apply_rule(AdamKeepingRoot<Decoupled>{}, step, held);
}

struct WithFeedback {
  static constexpr bool kFeedsBack = true;

  // Only Adam has a gain.
  template <int Slots>
  FP8OPT_DEVICE static void feed_back(const RuleStep<float>& scalars, float gain,
                                      const float (&stored)[kHeld], Held<Slots>& held) {
    const RuleStep<Number> step = step_in_lanes<Number>(scalars);
#pragma unroll
    for (int i = 0; i < kHeld; i += GpuLanes::kCount) {
      Number m = number_at(held.slots[0] + i);
      ErrorFeedback{gain}.pay_back(step, number_at(held.master + i) - number_at(stored + i),
                                   number_at(held.grad + i), m);
      put_number(held.slots[0] + i, m);
    }
  }
};

struct AdamW : WithFeedback {
  FP8OPT_DEVICE static void advance(const RuleStep<float>& step, BuiltInHeld& held) {
    apply_built_in(AdamRule<true>{}, step, held);
  }
};

// `WeightForm` is void for a weight that is its own master.
template <class MasterForm, class VarianceForm, class WeightForm = void>
struct AdamLayout {
  static constexpr bool kGeneral = false;
  static constexpr bool kOwnMaster = std::is_void_v<WeightForm>;
  using Grad = PlainForms;
  using Master = FormSet<MasterForm>;
  using Weight = FormSet<std::conditional_t<kOwnMaster, MasterForm, WeightForm>>;
  template <int Index>
  using Slot = FormSet<std::conditional_t<Index == 0, Momentum, VarianceForm>>;

  FP8OPT_DEVICE static bool has_weight(const UpdateTask& /*task*/) { return !kOwnMaster; }
  FP8OPT_DEVICE static bool weight_is_master(const UpdateTask& /*task*/) { return kOwnMaster; }

  FP8OPT_DEVICE static bool fits(const UpdateTask& task) {
    return Master::contains(task.arrays[UpdateTask::kMaster]) &&
           Slot<1>::contains(task.arrays[UpdateTask::kFirstSlot + 1]) &&
           (kOwnMaster ? task.weight_is_master : Weight::contains(task.arrays[UpdateTask::kWeight]));
  }
};

// Returns whether one of them fits.
template <class... Layouts>
FP8OPT_DEVICE bool update_straight(const UpdateTask& task, std::uint32_t& amax) {
  if (!task.is_aligned || task.count % kHeldByWarp != 0 || task.grad_with_blocks != nullptr ||
      !PlainForms::contains(task.arrays[UpdateTask::kGrad])) {
    return false;
  }
  return ((Layouts::fits(task) && (amax = update_chunk<Layouts, kBuiltInSlots>(task, AdamW{}), true)) || ...);
}

template <class Functor>
struct Choice {
  bool chosen;
  Functor rule;
};

template <class... Functors>
struct UpdateWithOneOf : WithFeedback, Choice<Functors>... {
  static constexpr int kResidentBlocks = FP8OPT_TUNE_RESIDENT;

  FP8OPT_DEVICE void advance(const RuleStep<float>& step, BuiltInHeld& held) const {
    ((Choice<Functors>::chosen && (apply_built_in(Choice<Functors>::rule, step, held), true)) || ...);
  }

  FP8OPT_DEVICE std::uint32_t operator()(const UpdateTask& task) const {
    using E4m3 = Form<DType::e4m3>;
    using Bf16 = Form<DType::bf16>;
    std::uint32_t amax = 0;
    if (FP8OPT_TUNE_STRAIGHT && Choice<AdamRule<true>>::chosen &&
        update_straight<AdamLayout<ScaledF16, Variance, E4m3>, AdamLayout<Form<DType::f32>, Variance, Bf16>,
                        AdamLayout<ScaledF16, NarrowVariance, E4m3>,
                        AdamLayout<Form<DType::bf16, Storage::split>, NarrowVariance>,
                        AdamLayout<E4m3, NarrowVariance>, AdamLayout<Bf16, NarrowVariance>>(task, amax)) {
      return amax;
    }
    return update_chunk<AnyLayout, kBuiltInSlots>(task, *this);
  }
};

using BuiltInUpdate =
    UpdateWithOneOf<AdamRule<true>, AdamRule<false>, SgdRule, MomentumRule, LionRule, AdagradRule>;

}  // namespace
}  // namespace gpu

void launch_built_in_update(const CudaUpdateLaunch& launch, const OptimizerConfig& config) {
  gpu::BuiltInUpdate update{};
  with_built_in_rule(config, [&](auto rule) {
    static_cast<gpu::Choice<decltype(rule)>&>(update) = {true, rule};
  });
  gpu::launch_update(launch, update);
}

}  // namespace fp8opt::detail
