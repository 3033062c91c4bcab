// The built-in optimizers, written as any user's rule is.
#pragma once

#include <array>

#include "fp8opt/config.h"
#include "fp8opt/optimizer.h"

namespace fp8opt::detail {

// With both bias corrections. The products of scalars stand apart, so that they leave the loop.
template <class Real>
FP8OPT_INLINE Real adam_denominator(const RuleStep<Real>& step, const Real& root_of_v) {
  return fma(root_of_v, step.bias1 * step.inv_sqrt_bias2, step.bias1 * step.eps);
}

template <bool Decoupled>
struct AdamRule {
  static constexpr const char* name = Decoupled ? "adamw" : "adam";
  static constexpr std::array slots{Slot{"m", SlotKind::momentum}, Slot{"v", SlotKind::variance}};

  template <class Real>
  FP8OPT_INLINE void operator()(const RuleStep<Real>& step, Real& weight, const Real& grad,
                                Real* state) const {
    advance_moments(step, Decoupled ? grad : fma(step.weight_decay, weight, grad), state);
    advance_weight(step, weight, state[0], sqrt(state[1]));
  }

  template <class Real>
  FP8OPT_INLINE static void advance_moments(const RuleStep<Real>& step, const Real& g, Real* state) {
    Real& m = state[0];
    Real& v = state[1];
    m = fma(step.one_minus_beta1, g, step.beta1 * m);
    v = fma(step.one_minus_beta2 * g, g, step.beta2 * v);
  }

  template <class Real>
  FP8OPT_INLINE static void advance_weight(const RuleStep<Real>& step, Real& weight, const Real& m,
                                           const Real& root_of_v) {
    const Real direction = m / adam_denominator(step, root_of_v);
    weight = fma(-step.lr, Decoupled ? fma(step.weight_decay, weight, direction) : direction, weight);
  }
};

struct SgdRule {
  static constexpr const char* name = "sgd";
  static constexpr std::array<Slot, 0> slots{};

  template <class Real>
  FP8OPT_INLINE void operator()(const RuleStep<Real>& step, Real& weight, const Real& grad,
                                Real* /*state*/) const {
    weight -= step.lr * fma(step.weight_decay, weight, grad);
  }
};

// beta1 is the momentum.
struct MomentumRule {
  static constexpr const char* name = "sgd";
  static constexpr std::array slots{Slot{"m", SlotKind::momentum}};

  bool nesterov;

  template <class Real>
  FP8OPT_INLINE void operator()(const RuleStep<Real>& step, Real& weight, const Real& grad,
                                Real* state) const {
    const Real g = fma(step.weight_decay, weight, grad);
    Real& m = state[0];
    m = fma(step.beta1, m, g);
    weight -= step.lr * (nesterov ? fma(step.beta1, m, g) : m);
  }
};

struct LionRule {
  static constexpr const char* name = "lion";
  static constexpr std::array slots{Slot{"m", SlotKind::momentum}};

  template <class Real>
  FP8OPT_INLINE void operator()(const RuleStep<Real>& step, Real& weight, const Real& grad,
                                Real* state) const {
    Real& m = state[0];
    const Real direction = sign(fma(step.one_minus_beta1, grad, step.beta1 * m));
    weight -= step.lr * fma(step.weight_decay, weight, direction);
    m = fma(step.one_minus_beta2, grad, step.beta2 * m);
  }
};

struct AdagradRule {
  static constexpr const char* name = "adagrad";
  static constexpr std::array slots{Slot{"v", SlotKind::variance}};

  template <class Real>
  FP8OPT_INLINE void operator()(const RuleStep<Real>& step, Real& weight, const Real& grad,
                                Real* state) const {
    const Real g = fma(step.weight_decay, weight, grad);
    Real& sum = state[0];
    sum = fma(g, g, sum);
    weight -= step.lr * (g / (sqrt(sum) + step.eps));
  }
};

// Calls `use` with the functor that the settings choose.
template <class Use>
auto with_built_in_rule(const OptimizerConfig& config, const Use& use) {
  switch (config.type) {
    case OptimizerType::adam: return use(AdamRule<false>{});
    case OptimizerType::sgd:
      return config.momentum == 0 ? use(SgdRule{}) : use(MomentumRule{config.nesterov});
    case OptimizerType::lion: return use(LionRule{});
    case OptimizerType::adagrad: return use(AdagradRule{});
    default: return use(AdamRule<true>{});
  }
}

}  // namespace fp8opt::detail
