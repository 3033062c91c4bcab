// recipe_codec-inl.h for the lanes of lanes-inl.h. Included once for each target.
#if defined(FP8OPT_TENSOR_CPU_RECIPE_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FP8OPT_TENSOR_CPU_RECIPE_LANES_INL_H
#undef FP8OPT_TENSOR_CPU_RECIPE_LANES_INL_H
#else
#define FP8OPT_TENSOR_CPU_RECIPE_LANES_INL_H
#endif

#include "fp8opt/detail/tensor/scalar_recipe_codec.h"
#include "tensor/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {

#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0

#define FP8OPT_LANE HWY_INLINE
#include "fp8opt/detail/tensor/recipe_codec-inl.h"
#undef FP8OPT_LANE

HWY_INLINE Float even_lanes(Float low, Float high) { return hn::ConcatEven(FloatTag(), high, low); }
HWY_INLINE Float odd_lanes(Float low, Float high) { return hn::ConcatOdd(FloatTag(), high, low); }

#else

HWY_INLINE Float even_lanes(Float low, Float /*high*/) { return low; }
HWY_INLINE Float odd_lanes(Float /*low*/, Float high) { return high; }

#endif

// The larger of each pair of neighbouring lanes: those of `low`, then those of `high`.
HWY_INLINE Bits max_of_neighbours(Bits low, Bits high) {
  return max_bits(to_bits(even_lanes(to_float(low), to_float(high))),
                  to_bits(odd_lanes(to_float(low), to_float(high))));
}

}  // namespace fp8opt::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
