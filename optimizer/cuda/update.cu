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

using Momentum = FormsOf<Storage::momentum_8>;

// Each parameter is a Storage, or a DType for its plain one. A weight that is its own master is left out.
template <auto MasterIs, auto VarianceIs, auto WeightIs = MasterIs>
struct AdamLayout {
  static constexpr bool kGeneral = false;
  static constexpr bool kOwnMaster = set_of(WeightIs) == set_of(MasterIs);
  static constexpr bool kMayFeedBack = kOwnMaster && (set_of(MasterIs) & kPlainStorages) != 0;
  using Grad = CommonForms;
  using Master = FormsOf<MasterIs>;
  using Weight = FormsOf<WeightIs>;
  template <int Index>
  using Slot = std::conditional_t<Index == 0, Momentum, FormsOf<VarianceIs>>;

  FP8OPT_DEVICE static WeightWrite weight_write(const UpdateTask& /*task*/) {
    return kOwnMaster ? WeightWrite::as_master : WeightWrite::with_master;
  }

  FP8OPT_DEVICE static bool fits(const UpdateTask& task) {
    return Master::contains(task.arrays[UpdateTask::kMaster]) &&
           Slot<1>::contains(task.arrays[UpdateTask::kFirstSlot + 1]) &&
           (kOwnMaster ? task.weight_write == WeightWrite::as_master
                       : Weight::contains(task.arrays[UpdateTask::kWeight]));
  }
};

// Returns whether one of them fits.
template <class... Layouts>
FP8OPT_DEVICE bool update_straight(const UpdateTask& task, std::uint32_t& amax) {
  if (!task.is_aligned || task.count % kHeldByWarp != 0 || task.grad_with_blocks != nullptr ||
      !CommonForms::contains(task.arrays[UpdateTask::kGrad]) ||
      !Momentum::contains(task.arrays[UpdateTask::kFirstSlot])) {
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
    std::uint32_t amax = 0;
    if (FP8OPT_TUNE_STRAIGHT && Choice<AdamRule<true>>::chosen &&
        update_straight<AdamLayout<Storage::scaled_f16, Storage::variance_16, DType::e4m3>,
                        AdamLayout<DType::f32, Storage::variance_16, DType::bf16>,
                        AdamLayout<Storage::scaled_f16, Storage::variance_8, DType::e4m3>,
                        AdamLayout<Storage::split_bf16, Storage::variance_8>,
                        AdamLayout<DType::e4m3, Storage::variance_8>,
                        AdamLayout<DType::bf16, Storage::variance_8>>(task, amax)) {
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
