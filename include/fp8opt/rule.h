// Element-wise optimizers that run inside the fused step, with compressed state (target fp8opt::rule).
//
// ```
// struct SignSgd {
//   static constexpr const char* name = "sign_sgd";
//   static constexpr std::array slots{fp8opt::Slot{"m", fp8opt::SlotKind::momentum}};
//
//   template <class Real>
//   FP8OPT_INLINE void operator()(const fp8opt::RuleStep<Real>& step, Real& weight, const Real& grad,
//                                 Real* state) const {
//     state[0] = step.beta1 * state[0] + step.one_minus_beta1 * grad;
//     weight -= step.lr * sign(state[0]);
//   }
// };
// fp8opt::FP8Optimizer optimizer(parameters, config, fp8opt::make_rule(SignSgd{}, hyperparameters));
// ```
//
// A Real holds several elements and converts from numbers. It has + - * /, fma, sqrt, abs, min, max, sign and
// if_greater(a, b, then, otherwise), all correctly rounded, so a rule gives the same bits everywhere. There
// is no exp or pow, whose results differ between backends. Mark every function of a rule FP8OPT_INLINE.
//
// A rule runs on a GPU if nvcc compiles the call of make_rule. Define FP8OPT_CUDA_RULES as 0 to do without.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <memory>
#include <type_traits>

#include "fp8opt/detail/real.h"
#include "fp8opt/optimizer.h"

#if defined(__CUDACC__) && !defined(FP8OPT_CUDA_RULES)
#define FP8OPT_CUDA_RULES 1
#endif
#if FP8OPT_CUDA_RULES
#include "fp8opt/detail/optimizer/cuda/update.h"
#endif

namespace fp8opt {
namespace detail {

template <class Functor, class Lanes>
__attribute__((always_inline)) inline void run_rule(const void* functor, const RuleStep<float>& scalars,
                                                    float* weights, const float* grads, float* slots,
                                                    std::size_t stride, std::size_t count) {
  using Number = Real<Lanes>;
  constexpr std::size_t kSlots = Functor::slots.size();
  constexpr std::size_t kBytes = sizeof(typename Lanes::Vector);
  const Functor rule = *static_cast<const Functor*>(functor);
  const RuleStep<Number> step = step_in_lanes<Number>(scalars);
  for (std::size_t i = 0; i < count; i += kBytes / sizeof(float)) {
    Number weight;
    Number grad;
    Number state[kMaxSlots];
    std::memcpy(&weight.lanes, weights + i, kBytes);
    std::memcpy(&grad.lanes, grads + i, kBytes);
    if constexpr (kSlots > 0) std::memcpy(&state[0].lanes, slots + i, kBytes);
    if constexpr (kSlots > 1) std::memcpy(&state[1].lanes, slots + stride + i, kBytes);
    if constexpr (kSlots > 2) std::memcpy(&state[2].lanes, slots + 2 * stride + i, kBytes);
    rule(step, weight, grad, +state);
    std::memcpy(weights + i, &weight.lanes, kBytes);
    if constexpr (kSlots > 0) std::memcpy(slots + i, &state[0].lanes, kBytes);
    if constexpr (kSlots > 1) std::memcpy(slots + stride + i, &state[1].lanes, kBytes);
    if constexpr (kSlots > 2) std::memcpy(slots + 2 * stride + i, &state[2].lanes, kBytes);
  }
}

// The rule is inlined into a function that may use the instruction set; `flatten` inlines its operations.
#define FP8OPT_RULE_KERNEL(name, Lanes, TARGET)                                               \
  template <class Functor>                                                                    \
  TARGET __attribute__((flatten)) void name(const void* functor, const RuleStep<float>& step, \
                                            float* weights, const float* grads, float* slots, \
                                            std::size_t stride, std::size_t count) {          \
    run_rule<Functor, Lanes>(functor, step, weights, grads, slots, stride, count);            \
  }

FP8OPT_RULE_KERNEL(portable_rule_kernel, PortableLanes, )
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
FP8OPT_RULE_KERNEL(avx2_rule_kernel, Avx2Lanes, FP8OPT_DETAIL_AVX2)
FP8OPT_RULE_KERNEL(avx512_rule_kernel, Avx512Lanes, FP8OPT_DETAIL_AVX512)
#elif defined(__aarch64__) && !defined(__CUDA_ARCH__)
FP8OPT_RULE_KERNEL(neon_rule_kernel, NeonLanes, )
#endif
#undef FP8OPT_RULE_KERNEL

template <class Functor>
RuleKernel cpu_rule_kernel([[maybe_unused]] InstructionSet instruction_set) {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  if (instruction_set == InstructionSet::avx512) return avx512_rule_kernel<Functor>;
  if (instruction_set == InstructionSet::avx2) return avx2_rule_kernel<Functor>;
#elif defined(__aarch64__) && !defined(__CUDA_ARCH__)
  if (instruction_set == InstructionSet::neon) return neon_rule_kernel<Functor>;
#endif
  return portable_rule_kernel<Functor>;
}

}  // namespace detail

// Files with and without GPU code may make the same rule, and the linker must not take one for the other.
#if FP8OPT_CUDA_RULES
inline namespace with_cuda {
#else
inline namespace without_cuda {
#endif

// The functor is copied, to a GPU if need be. Its own members are not saved in checkpoints.
template <class Functor>
Rule make_rule(const Functor& functor, const Hyperparameters& hyperparameters = {}) {
  static_assert(std::is_trivially_copyable_v<Functor>, "a rule must be trivially copyable");
  static_assert(Functor::slots.size() <= kMaxSlots, "a rule has at most kMaxSlots slots");
  Rule rule{Functor::name, {Functor::slots.begin(), Functor::slots.end()}, hyperparameters, {}};
  rule.compiled.functor = std::make_shared<const Functor>(functor);
#ifndef __CUDA_ARCH__
  rule.compiled.cpu_kernel = detail::cpu_rule_kernel<Functor>;
#endif
#if FP8OPT_CUDA_RULES
  rule.compiled.cuda_update = detail::gpu::launch_user_update<Functor>;
#endif
  return rule;
}

}  // namespace with_cuda or without_cuda
}  // namespace fp8opt
