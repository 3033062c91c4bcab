#include "optimizer/cpu/fused.h"

#include "tensor/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimizer/cpu/fused.cpp"
#include <hwy/foreach_target.h>

#include "optimizer/cpu/advance-inl.h"
#include "optimizer/cpu/commit-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {
namespace {

#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0

template <DType Master, DType M, DType V>
AdvanceKernel advance_for(DType grad) {
  if (grad == bf16) return advance<bf16, Master, M, V>;
  return grad == f16 ? advance<f16, Master, M, V> : advance<f32, Master, M, V>;
}

template <DType Master, DType M, DType V>
FusedKernels kernels_for(const FusedFormats& formats) {
  FusedKernels kernels{.decode = decode_state<Master, M, V>, .maxima = maxima};
  // AdamW's moments are compressed together, and a master only beside them.
  if constexpr (M == e4m3 ? V != f32 : V == f32 && Master == f32) {
    kernels.advance = advance_for<Master, M, V>(formats.grad);
  }
  if constexpr (Master != f32) {
    kernels.commit = formats.writes_weight ? commit<Master, M, V, true> : commit<Master, M, V, false>;
  } else if constexpr (M != f32 || V != f32) {
    kernels.commit = commit<Master, M, V, false>;
  }
  return kernels;
}

template <DType Master, DType M>
FusedKernels kernels_for(const FusedFormats& formats) {
  if (formats.variance == f16) return kernels_for<Master, M, f16>(formats);
  return formats.variance == ue5m3 ? kernels_for<Master, M, ue5m3>(formats)
                                   : kernels_for<Master, M, f32>(formats);
}

FusedKernels choose(const FusedFormats& formats) {
  if (formats.master == f16) {
    return formats.momentum == e4m3 ? kernels_for<f16, e4m3>(formats) : kernels_for<f16, f32>(formats);
  }
  return formats.momentum == e4m3 ? kernels_for<f32, e4m3>(formats) : kernels_for<f32, f32>(formats);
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
