// A pair is two vectors' worth of 16-bit lanes in one register, which halves the cost of each operation on
// codes. Included once for each target.
#if defined(FP8OPT_TENSOR_CPU_PAIRS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FP8OPT_TENSOR_CPU_PAIRS_INL_H
#undef FP8OPT_TENSOR_CPU_PAIRS_INL_H
#else
#define FP8OPT_TENSOR_CPU_PAIRS_INL_H
#endif

#include "tensor/cpu/lanes-inl.h"

#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0
HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {

using PairTag = hn::Repartition<std::uint16_t, FloatTag>;
using Pair = hn::Vec<PairTag>;

inline constexpr int kPairLanes = 2 * kLanes;

HWY_INLINE Bits as_bits(Pair pair) { return hn::BitCast(BitsTag(), pair); }
HWY_INLINE Pair as_pair(Bits bits) { return hn::BitCast(PairTag(), bits); }
HWY_INLINE Pair splat_pair(std::uint32_t value) {
  return hn::Set(PairTag(), static_cast<std::uint16_t>(value));
}
HWY_INLINE Pair join(Half first, Half second) { return hn::Combine(PairTag(), second, first); }
HWY_INLINE void store_pair(Pair pair, std::uint8_t* to) {
  hn::StoreU(pair, PairTag(), reinterpret_cast<std::uint16_t*>(to));
}

HWY_INLINE Pair load_pair(const void* from) {
  return hn::LoadU(PairTag(), static_cast<const std::uint16_t*>(from));
}

// The upper, or the lower, 16 bits of each lane of two vectors.
HWY_INLINE Pair join_upper(Bits first, Bits second) {
  return hn::ConcatOdd(PairTag(), hn::BitCast(PairTag(), second), hn::BitCast(PairTag(), first));
}
HWY_INLINE Pair join_lower(Bits first, Bits second) {
  return hn::ConcatEven(PairTag(), hn::BitCast(PairTag(), second), hn::BitCast(PairTag(), first));
}

HWY_INLINE Pair signed_max(Pair a, Pair b) {
  const hn::RebindToSigned<PairTag> tag;
  return hn::BitCast(PairTag(), hn::Max(hn::BitCast(tag, a), hn::BitCast(tag, b)));
}

HWY_INLINE Float load_bf16(const std::uint8_t* from) {
#if HWY_TARGET == HWY_AVX2
  // The load copies the codes into both halves for free, and one shuffle then does for a widening and a
  // shift.
  const __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  const __m256i order = _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080,
                                          0x0B0A8080, 0x0D0C8080, 0x0F0E8080);
  return to_float(Bits{_mm256_shuffle_epi8(both, order)});
#else
  return load_values<DType::bf16>(from, 0);
#endif
}

HWY_INLINE Pair half_magnitudes(Pair halves) { return halves & splat_pair(0x7FFF); }

// The larger of each two FP16 magnitudes.
HWY_INLINE Float folded_maxima(Pair magnitudes) {
  return from_half(hn::Max(hn::LowerHalf(HalfTag(), magnitudes), hn::UpperHalf(HalfTag(), magnitudes)));
}

// The E4M3 codes that FP16 below 2 truncates to, when it is 2^8 too small. The minimum moves the sign into
// the exponent's unused top bit: 0x8000 ^ 0xC000 is the smaller 0x4000, while 0 ^ 0xC000 is larger than 0.
HWY_INLINE Pair e4m3_of_halves(Pair halves) {
  return hn::ShiftRight<7>(hn::Min(halves, halves ^ splat_pair(0xC000)));
}

// Added to just under half of E4M3's step, it rounds ties to even.
HWY_INLINE Pair last_kept_bit(Pair halves) { return hn::ShiftRight<7>(halves) & splat_pair(1); }

// Codes of one byte as FP16, times kHalfAlignment. A shift lines up the mantissas. E4M3's sign is extended
// into bits 15 and 14, and the mask clears the second. Its NaN comes out finite.
template <DType Type>
HWY_INLINE Pair load_byte_pair(const std::uint8_t* from) {
  static_assert(Minifloat<Type>::kBits == 8 && Type != DType::hif8);
  if constexpr (Type == DType::e4m3) {
    const auto bytes =
        hn::LoadU(hn::Rebind<std::int8_t, PairTag>(), reinterpret_cast<const std::int8_t*>(from));
    const Pair extended = hn::BitCast(PairTag(), hn::PromoteTo(hn::RebindToSigned<PairTag>(), bytes));
    return shift_left<7>(extended) & splat_pair(0xBF80);
  } else {
    const Pair codes = hn::PromoteTo(PairTag(), hn::LoadU(hn::Rebind<std::uint8_t, PairTag>(), from));
    return shift_left<10 - Minifloat<Type>::kMantissa>(codes);
  }
}

// Makes that NaN one: only its 0x3F80 carries into bit 14, which then completes an exponent of all ones.
HWY_INLINE Pair with_e4m3_nans(Pair halves) {
  return halves | ((halves + splat_pair(0x80)) & splat_pair(0x4000));
}

// Highway 1.0 lacks these, or takes several instructions. store_pair_bytes takes lanes below 256.

#if HWY_TARGET == HWY_AVX3

HWY_INLINE void store_pair_bytes(Pair pair, std::uint8_t* to) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_maskz_cvtepi16_epi8(~0U, pair.raw));
}

#else

HWY_INLINE void store_pair_bytes(Pair pair, std::uint8_t* to) {
  const hn::Rebind<std::uint8_t, PairTag> bytes;
  hn::StoreU(hn::DemoteTo(bytes, hn::BitCast(hn::RebindToSigned<PairTag>(), pair)), bytes, to);
}

#endif

HWY_INLINE void store_two_pairs_bytes(Pair first, Pair second, std::uint8_t* to) {
#if HWY_TARGET == HWY_AVX2
  const __m256i interleaved = _mm256_packus_epi16(first.raw, second.raw);  // as quarters 0, 2, 1, 3
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(interleaved, 0xD8));
#else
  store_pair_bytes(first, to);
  store_pair_bytes(second, to + kPairLanes);
#endif
}

// Stores a byte for each float of a run. code(pair) makes them, as lanes below 256, from the floats' signs,
// exponents and first three mantissa bits, which it is given sign-extended and in any order.
template <class Code>
HWY_INLINE void store_short_floats(const Bits (&floats)[4], const Code& code, std::uint8_t* to) {
#if HWY_TARGET == HWY_AVX2
  // Packs work in 128-bit halves, and one permute at the end puts all of them right.
  const auto codes = [&](int i) HWY_ATTR {
    const __m256i first = _mm256_srai_epi32(floats[i].raw, 20);
    return code(Pair{_mm256_packs_epi32(first, _mm256_srai_epi32(floats[i + 1].raw, 20))}).raw;
  };
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm256_permutevar8x32_epi32(_mm256_packus_epi16(codes(0), codes(2)), order));
#else
  const auto codes = [&](int i) HWY_ATTR {
    const auto upper = hn::BitCast(hn::RebindToSigned<PairTag>(), join_upper(floats[i], floats[i + 1]));
    return code(hn::BitCast(PairTag(), hn::ShiftRight<4>(upper)));
  };
  store_two_pairs_bytes(codes(0), codes(2), to);
#endif
}

// Less the code of a master's scale, the binades by which an FP16 code's exponent falls on its way to E4M3:
// 127 - code for each of the two scales, and 15 - 7 for the formats' biases. With both scales 1, that is 8.
HWY_INLINE Bits encoding_exponent(Float weight_scale) {
  return splat_bits(2 * 127 + 15 - 7) - shift_right<23>(to_bits(weight_scale));
}

// The largest FP16 magnitude that becomes subnormal when its exponent is lowered by `binades`, in both halves
// of a lane. From 31 on, and for a negative number, that is every one.
HWY_INLINE Bits last_subnormal_after(Bits binades) {
  const Bits limited = hn::Min(binades, splat_bits(31));
  return shift_left<10>(limited) | shift_left<26>(limited) | splat_bits(0x03FF03FF);
}

// Rounds Count of FP16 to the nearest E4M3 after lowering their exponents, which must bring them below 2.
// slowly(begin, end) takes the few runs with a result that is subnormal or zero.
template <int Count, class Slowly>
HWY_INLINE void cast_halves_to_e4m3(const std::uint8_t* halves, std::uint32_t last_subnormal,
                                    std::uint8_t* codes, const Slowly& slowly) {
  constexpr int kRun = Count < 2 * kPairLanes ? kPairLanes : 2 * kPairLanes;
  const hn::RebindToSigned<PairTag> tag;
  const Pair limit = hn::BitCast(PairTag(), splat_bits(last_subnormal));
  // 0x3FF - limit lowers the exponent, and 0x3F is just under half of the 7 bits that E4M3 drops.
  const Pair addend = splat_pair(0x3FF + 0x3F) - limit;
#pragma GCC unroll 4
  for (int i = 0; i < Count; i += kRun) {
    const Pair first = load_pair(halves + 2 * i);
    const Pair second = load_pair(halves + 2 * (i + kRun - kPairLanes));
    const Pair least = hn::Min(half_magnitudes(first), half_magnitudes(second));
    if (HWY_UNLIKELY(!hn::AllTrue(tag, hn::Gt(hn::BitCast(tag, least), hn::BitCast(tag, limit))))) {
      slowly(i, i + kRun);
    } else if constexpr (kRun == kPairLanes) {
      store_pair_bytes(e4m3_of_halves(first + addend + last_kept_bit(first)), codes + i);
    } else {
      store_two_pairs_bytes(e4m3_of_halves(first + addend + last_kept_bit(first)),
                            e4m3_of_halves(second + addend + last_kept_bit(second)), codes + i);
    }
  }
}

// The largest of Count magnitudes of FP16, spread over the lanes.
template <int Count>
HWY_INLINE Pair half_maxima(const std::uint8_t* halves) {
  Pair largest = half_magnitudes(load_pair(halves));
#pragma GCC unroll 16
  for (int i = kPairLanes; i < Count; i += kPairLanes) {
    largest = hn::Max(largest, half_magnitudes(load_pair(halves + 2 * i)));
  }
  return largest;
}

}  // namespace fp8opt::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
