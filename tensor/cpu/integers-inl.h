// Kernels on the codes of an integer master, a register of them at a time. Included once for each target.
#if defined(FP8OPT_TENSOR_CPU_INTEGERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FP8OPT_TENSOR_CPU_INTEGERS_INL_H
#undef FP8OPT_TENSOR_CPU_INTEGERS_INL_H
#else
#define FP8OPT_TENSOR_CPU_INTEGERS_INL_H
#endif

#include "tensor/cpu/pairs-inl.h"

#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0
HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {

HWY_INLINE Float from_integer(Bits integer) { return hn::ConvertTo(FloatTag(), to_signed(integer)); }

HWY_INLINE Pair integer_magnitudes(Pair integers) {
  return hn::BitCast(PairTag(), hn::Abs(hn::BitCast(hn::RebindToSigned<PairTag>(), integers)));
}

// The larger of each lane's two halves.
HWY_INLINE Bits larger_half(Pair pair) {
  return max_bits(as_bits(pair) & splat_bits(0xFFFF), shift_right<16>(as_bits(pair)));
}

// The largest of Count magnitudes, spread over the lanes.
template <int Count>
HWY_INLINE Pair integer_maxima(const std::uint8_t* integers) {
  Pair largest = integer_magnitudes(load_pair(integers));
#pragma GCC unroll 16
  for (int i = kPairLanes; i < Count; i += kPairLanes) {
    largest = hn::Max(largest, integer_magnitudes(load_pair(integers + 2 * i)));
  }
  return largest;
}

// The exponent field of the integer that becomes E4M3's least normal number. `binades` is an
// encoding_exponent less the code of the master's scale, and 8 of them make that integer 2^-6.
HWY_INLINE Bits least_normal_field(Bits binades) { return binades + splat_bits(127 - 6 - 8); }

// Rounds Count integers to the nearest E4M3. Those that would saturate get any code. slowly(begin, end) takes
// them if all are far among the subnormals.
template <int Count, class Slowly>
HWY_INLINE void cast_integers_to_e4m3(const std::uint8_t* integers, std::uint32_t field, std::uint8_t* codes,
                                      const Slowly& slowly) {
  if (HWY_UNLIKELY(field > 127 + 15)) return slowly(0, Count);
  const Pair least_normal = splat_pair(field < 127 ? 0 : 1U << (field - 127));
  const Pair bias = splat_pair(field << 7);
  // The sum's last place is that of the value's fourth bit.
  const auto to_four_bits = [](Bits integer) HWY_ATTR {
    const Float value = from_integer(integer);
    return to_bits(mul_add(value, splat(-0x1p20F), mul(value, splat(0x1p20F + 1))));
  };
  const auto cast = [&](int index) HWY_ATTR {
    const Pair both = load_pair(integers + 2 * index);
    const Pair magnitudes = integer_magnitudes(both);
    // Doubled, with the subnormals laid out in the binade below the normal numbers.
    const Bits laid_out = as_bits(hn::SaturatedAdd(magnitudes, hn::Max(magnitudes, least_normal)));
    const Bits rounded =
        high_halves(to_four_bits(laid_out & splat_bits(0xFFFF)), to_four_bits(shift_right<16>(laid_out)));
    return hn::ShiftRight<4>(hn::SaturatedSub(as_pair(rounded), bias)) |
           (hn::ShiftRight<8>(both) & splat_pair(0x80));
  };
  if constexpr (Count == kPairLanes) {
    store_pair_bytes(cast(0), codes);
  } else {
#pragma GCC unroll 4
    for (int i = 0; i < Count; i += 2 * kPairLanes)
      store_two_pairs_bytes(cast(i), cast(i + kPairLanes), codes + i);
  }
}

HWY_NOINLINE inline void write_tiny_weights(const std::uint8_t* integers, float unit, float weight_scale,
                                            std::uint8_t* weights) {
  for (int i = 0; i < kStateBlock; i += kLanes) {
    const Float master = mul(load_values<DType::i16>(integers, i), splat(unit));
    store_bytes(encode_nearest<DType::e4m3>(master, splat(weight_scale)), weights + i);
  }
}

// The E4M3 weights of a block of masters, whose least_normal_field is `field`.
HWY_INLINE void write_integers_weights(const std::uint8_t* integers, std::uint32_t scale_code,
                                       std::uint32_t field, float weight_scale, std::uint8_t* weights) {
  cast_integers_to_e4m3<kStateBlock>(integers, field, weights, [&](int /*begin*/, int /*end*/) {
    write_tiny_weights(integers, scalar::e8m0_value(scale_code), weight_scale, weights);
  });
}

}  // namespace fp8opt::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
