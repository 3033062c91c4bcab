// An optimizer that is not element-wise works on fp32 scratch, and the fused update moves the state in and
// out of that. So it has every storage and every kind of weight, with no kernels of its own for them.
#pragma once

#include <array>
#include <cstdint>

#include "fp8opt/detail/optimizer/rules.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {

// Some of a parameter's owned elements, cut on its granule.
struct Part {
  int parameter;
  Range range;
  float* staged;  // has the range's first element; null stands for the fp32 master itself
};

enum class Stage : std::uint8_t {
  momentum,           // advances the first slot, and stages it
  nesterov_momentum,  // the same, but stages it a step further on
  descend,            // decays the master, and moves it against what is staged
  assign,             // takes what is staged for the master
};

FP8OPT_HOST_DEVICE constexpr bool advances_momentum(Stage stage) { return stage <= Stage::nesterov_momentum; }

// The momentum has the master's place, and the scratch that of a slot.
struct StageMomentumRule {
  static constexpr const char* name = "stage_momentum";
  static constexpr std::array slots{Slot{"staged", SlotKind::exact}};

  bool nesterov;

  template <class Real>
  FP8OPT_INLINE void operator()(const RuleStep<Real>& step, Real& m, const Real& grad, Real* staged) const {
    m = fma(step.one_minus_beta1, grad, step.beta1 * m);
    staged[0] = nesterov ? fma(step.one_minus_beta1, grad, step.beta1 * m) : m;
  }
};

// In the other stages, the scratch has the gradient's place.
struct AssignRule {
  static constexpr const char* name = "assign";
  static constexpr std::array<Slot, 0> slots{};

  template <class Real>
  FP8OPT_INLINE void operator()(const RuleStep<Real>& /*step*/, Real& weight, const Real& staged,
                                Real* /*state*/) const {
    weight = staged;
  }
};

template <class Use>
auto with_stage_rule(Stage stage, const Use& use) {
  if (advances_momentum(stage)) return use(StageMomentumRule{stage == Stage::nesterov_momentum});
  return stage == Stage::descend ? use(SgdRule{}) : use(AssignRule{});
}

class PartUpdater {
 public:
  virtual ~PartUpdater() = default;

  // Follows Engine::decide, for a range of the parts. It leaves alone, with their scratch, those whose
  // parameter is not marked Change::updated. The last two stages are an Updater's whole duty.
  virtual void update(Stage stage, Range parts) = 0;
};

}  // namespace fp8opt::detail
