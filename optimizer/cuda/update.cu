// One update kernel for all built-in optimizers, with straight-line loops for the usual layouts. Any other
// chunk, such as a ragged or misaligned one, takes the general loop, which gives the same bits.
#include "fp8opt/detail/optimizer/cuda/update.h"

#include "fp8opt/detail/optimizer/rules.h"
#include "optimizer/cuda/packed_adam.h"
#include "optimizer/parts.h"

namespace fp8opt::detail {
namespace gpu {
namespace {

using AdamW = AdamRule<true>;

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

template <class Functor, int Slots>
FP8OPT_DEVICE void apply_built_in(const Functor& rule, const RuleStep<float>& step, Held<Slots>& held) {
  apply_rule(rule, step, held);
}

template <bool Decoupled, int Slots>
FP8OPT_DEVICE void apply_built_in(AdamRule<Decoupled> /*rule*/, const RuleStep<float>& step,
                                  Held<Slots>& held) {
  apply_rule(AdamKeepingRoot<Decoupled>{}, step, held);
}

template <class Functor>
struct Choice {
  bool chosen;
  Functor rule;
};

// The chosen one of these rules. With only one, the choice costs nothing.
template <class... Functors>
struct OneOf : Choice<Functors>... {
  static constexpr bool kFeedsBack = true;

  template <class Functor>
  FP8OPT_DEVICE bool is() const {
    return sizeof...(Functors) == 1 || Choice<Functor>::chosen;
  }

  template <int Slots>
  FP8OPT_DEVICE void advance(const RuleStep<float>& step, Held<Slots>& held) const {
    ((is<Functors>() && (apply_built_in(Choice<Functors>::rule, step, held), true)) || ...);
  }

  template <class Run, int Slots>
  FP8OPT_DEVICE void advance_packed(const UpdateScalars& scalars, Run run, const Rounding& rounding,
                                    Codes<kHeld> (&slots)[kMaxSlots], Held<Slots>& held) const {
    PackedMoments<Run>(scalars, run, slots[0], slots[1])
        .advance(is<AdamW>(), rounding, held.grad, held.master);
  }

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

// A master, the formats of a weight that may be written beside it, and the slots.
template <Storage Master, StorageSet Weights, Storage... Slots>
struct Straight {
  static constexpr bool kGeneral = false;
  static constexpr int kSlots = sizeof...(Slots);
  static constexpr int kPiece = kPieceFor<set_of(Master, Slots...)>;
  static constexpr StorageSet kMasters = set_of(Master);
  static constexpr StorageSet kWeights = Weights;
  static constexpr StorageSet kSlotSets[] = {set_of(Slots)...};
  template <int Index>
  static constexpr StorageSet kSlot = kSlotSets[Index];

  // The rule fixes the number of the slots, and the order of their kinds.
  FP8OPT_DEVICE static bool fits(const UpdateTask& task) {
    const Array* slots = &task.array(PreparedUpdate::kFirstSlot);
    return task.array(PreparedUpdate::kMaster).storage == kMasters &&
           (slots[0].storage | slots[1].storage) == set_of(Slots...) &&
           (task.array(PreparedUpdate::kWeight).storage & ~Weights) == 0 &&
           ((kMasters & kCoarseMasters) == 0 || task.scalars().feedback_gain != 0);
  }
};

// The straight loops of a rule.
template <class Functor, class... Layouts>
struct LoopsOf {
  // Returns whether the rule is chosen and one of them fits.
  FP8OPT_DEVICE static bool update(const Choice<Functor>& choice, UpdateTask& task, std::uint32_t& amax) {
    const OneOf<Functor> rule{choice};
    return choice.chosen &&
           ((Layouts::fits(task) && (amax = update_chunk<Layouts>(task, rule), true)) || ...);
  }
};

constexpr StorageSet kHalfWeights = set_of(DType::bf16, DType::f16);
constexpr StorageSet kFp8Weights = set_of(DType::e4m3);

using enum Storage;

// Each is tried in turn, so those with the most instructions come first.
using AdamWLoops = LoopsOf<AdamW,                                                            //
                           Straight<scaled_i16, kFp8Weights, direction_5, root_11>,          // compact
                           Straight<split_bf16_8, 0, direction_5, root_11>,                  //
                           Straight<f32, 0, direction_5, root_11>,                           //
                           Straight<plain_storage(DType::e4m3), 0, momentum_8, variance_8>,  // minimal
                           Straight<plain_storage(DType::bf16), 0, momentum_8, variance_8>,  //
                           Straight<scaled_f16, kFp8Weights, momentum_8, variance_8>,        // lean
                           Straight<split_bf16, 0, momentum_8, variance_8>,                  //
                           Straight<scaled_f16, kFp8Weights, momentum_8, variance_16>,       // fp8
                           Straight<f32, kHalfWeights, momentum_8, variance_16>,             //
                           Straight<f32, kHalfWeights | kFp8Weights, f32, f32>>;             // fp32

// A rule with only a momentum, in the default state.
template <class Functor>
using MomentumLoops =
    LoopsOf<Functor, Straight<f32, kHalfWeights, momentum_8>, Straight<scaled_f16, kFp8Weights, momentum_8>>;

struct BuiltInUpdate : OneOf<AdamW, AdamRule<false>, SgdRule, MomentumRule, LionRule, AdagradRule,
                             StageMomentumRule, AssignRule> {
  static constexpr int kResidentBlocks = FP8OPT_TUNE_RESIDENT;

  FP8OPT_DEVICE std::uint32_t operator()(UpdateTask& task) const {
    std::uint32_t amax = 0;
    if (FP8OPT_TUNE_STRAIGHT && task.is_aligned() && task.count % kHeldByWarp == 0 && is_plain_grad(task) &&
        (AdamWLoops::update(*this, task, amax) || MomentumLoops<LionRule>::update(*this, task, amax) ||
         MomentumLoops<MomentumRule>::update(*this, task, amax))) {
      return amax;
    }
    return update_chunk<AnyLayout<2, kSlotStorages | kPackedStorages>>(task, *this);
  }
};

// What with_built_in_rule and with_stage_rule hand their rule to.
struct Launcher {
  const CudaUpdateLaunch& launch;

  template <class Functor>
  void operator()(Functor rule) const {
    BuiltInUpdate update{};
    static_cast<Choice<Functor>&>(update) = {true, rule};
    launch_update(launch, update);
  }
};

}  // namespace
}  // namespace gpu

void launch_built_in_update(const CudaUpdateLaunch& launch, const OptimizerConfig& config) {
  with_built_in_rule(config, gpu::Launcher{launch});
}

void launch_stage_update(const CudaUpdateLaunch& launch, Stage stage) {
  with_stage_rule(stage, gpu::Launcher{launch});
}

}  // namespace fp8opt::detail
