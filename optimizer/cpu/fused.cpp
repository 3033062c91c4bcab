#include "optimizer/cpu/fused.h"

#include <algorithm>
#include <cstring>

#include "fp8opt/detail/optimizer/rules.h"
#include "fp8opt/detail/real.h"
#include "tensor/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimizer/cpu/fused.cpp"
#include <hwy/foreach_target.h>

#include "tensor/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {
namespace {

#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0

using enum DType;

#include "optimizer/cpu/advance-inl.h"
#include "optimizer/cpu/commit-inl.h"

template <StorageSet Fused, class Use>
auto visit_fused(Storage storage, const Use& use) {
  return visit<Fused | set_of(DType::f32)>(set_of(storage), use);
}

template <class Master, class M, class V>
FusedKernels kernels_for(const FusedFormats& formats) {
  FusedKernels kernels{.decode = decode_state<Master, M, V>, .maxima = maxima};
  // AdamW's moments are compressed together, and a master only beside them.
  if constexpr (M::kScaled ? V::kScaled : !V::kScaled && !Master::kScaled) {
    const auto for_grad = [](auto grad) { return &advance<decltype(grad), Master, M, V>; };
    if (formats.is_adamw) kernels.advance = visit_fused<kFusedGrads>(formats.grad, for_grad);
  }
  if constexpr (Master::kScaled || M::kScaled || V::kScaled) {
    kernels.commit =
        formats.writes_weight ? commit<Master, M, V, Master::kScaled> : commit<Master, M, V, false>;
  }
  return kernels;
}

FusedKernels choose(const FusedFormats& formats) {
  return visit_fused<kFusedState[0]>(formats.state[0], [&](auto master) {
    return visit_fused<kFusedState[1]>(formats.state[1], [&](auto m) {
      return visit_fused<kFusedState[2]>(formats.state[2], [&](auto v) {
        return kernels_for<decltype(master), decltype(m), decltype(v)>(formats);
      });
    });
  });
}

#else

FusedKernels choose(const FusedFormats& /*formats*/) { return {}; }

#endif

}  // namespace
}  // namespace fp8opt::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8opt::detail {

FusedKernels fused_kernels(InstructionSet instruction_set, const FusedFormats& formats) {
  return FP8OPT_FOR_INSTRUCTION_SET(instruction_set, choose)(formats);
}

}  // namespace fp8opt::detail
#endif
