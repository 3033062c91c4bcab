// The four float operations of scalar_lanes.h. They are static, as is all that is built on them, because the
// tests link the CPU's with an emulated GPU's, which make another NaN.
#pragma once

#include <cmath>

#include "fp8opt/detail/macros.h"

namespace fp8opt::detail::scalar {

#ifdef __CUDA_ARCH__
// Assembly, because a user's rule compiles this too: --use_fast_math would flush even __fadd_rn to zero.
#define FP8OPT_FLOAT_OPERATION(name)                              \
  FP8OPT_HOST_DEVICE static inline float name(float a, float b) { \
    asm(#name ".rn.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));  \
    return a;                                                     \
  }
FP8OPT_FLOAT_OPERATION(add)
FP8OPT_FLOAT_OPERATION(sub)
FP8OPT_FLOAT_OPERATION(mul)
#undef FP8OPT_FLOAT_OPERATION

FP8OPT_HOST_DEVICE static inline float mul_add(float a, float b, float c) {
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(a) : "f"(a), "f"(b), "f"(c));
  return a;
}
#else
FP8OPT_HOST_DEVICE static inline float add(float a, float b) { return a + b; }
FP8OPT_HOST_DEVICE static inline float sub(float a, float b) { return a - b; }
FP8OPT_HOST_DEVICE static inline float mul(float a, float b) { return a * b; }
FP8OPT_HOST_DEVICE static inline float mul_add(float a, float b, float c) { return fmaf(a, b, c); }
#endif

}  // namespace fp8opt::detail::scalar
