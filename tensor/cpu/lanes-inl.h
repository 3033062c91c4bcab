// The number types of codec-inl.h as Highway vectors, with loads and stores. Included once for each target.
// The fallback target takes the scalar types instead, since Highway's own has no exact FMA or FP16 rounding.
#if defined(FP8OPT_TENSOR_CPU_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FP8OPT_TENSOR_CPU_LANES_INL_H
#undef FP8OPT_TENSOR_CPU_LANES_INL_H
#else
#define FP8OPT_TENSOR_CPU_LANES_INL_H
#endif

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fp8opt/detail/tensor/scalar_lanes.h"
#include "tensor/cpu/targets.h"
#include "tensor/cpu/tiles.h"

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {

#define FP8OPT_LANE HWY_INLINE

#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using BitsTag = hn::Rebind<std::uint32_t, FloatTag>;
using SignedTag = hn::Rebind<std::int32_t, FloatTag>;
using HalfTag = hn::Rebind<std::uint16_t, FloatTag>;
using F16Tag = hn::Rebind<hwy::float16_t, FloatTag>;
using ByteTag = hn::Rebind<std::uint8_t, FloatTag>;

using Float = hn::Vec<FloatTag>;
using Bits = hn::Vec<BitsTag>;
using Half = hn::Vec<HalfTag>;

inline constexpr int kLanes = sizeof(Float) / sizeof(float);

FP8OPT_LANE Float splat(float value) { return hn::Set(FloatTag(), value); }
FP8OPT_LANE Bits splat_bits(std::uint32_t value) { return hn::Set(BitsTag(), value); }
FP8OPT_LANE Half splat_half(std::uint16_t value) { return hn::Set(HalfTag(), value); }
FP8OPT_LANE Bits to_bits(Float value) { return hn::BitCast(BitsTag(), value); }
FP8OPT_LANE Float to_float(Bits bits) { return hn::BitCast(FloatTag(), bits); }
FP8OPT_LANE hn::Vec<SignedTag> to_signed(Bits bits) { return hn::BitCast(SignedTag(), bits); }

FP8OPT_LANE Float add(Float a, Float b) { return hn::Add(a, b); }
FP8OPT_LANE Float sub(Float a, Float b) { return hn::Sub(a, b); }
FP8OPT_LANE Float mul(Float a, Float b) { return hn::Mul(a, b); }
FP8OPT_LANE Float mul_add(Float a, Float b, Float c) { return hn::MulAdd(a, b, c); }

template <int Count, class Unsigned>
FP8OPT_LANE Unsigned shift_left(Unsigned value) {
  return hn::ShiftLeft<Count>(value);
}

template <int Count>
FP8OPT_LANE Bits shift_right(Bits value) {
  return hn::ShiftRight<Count>(value);
}

FP8OPT_LANE Bits if_above(Bits a, Bits b, Bits then, Bits otherwise) {
  return hn::IfThenElse(hn::RebindMask(BitsTag(), hn::Gt(to_signed(a), to_signed(b))), then, otherwise);
}
FP8OPT_LANE Bits max_bits(Bits a, Bits b) {
  return hn::BitCast(BitsTag(), hn::Max(to_signed(a), to_signed(b)));
}
FP8OPT_LANE Bits min_bits(Bits a, Bits b) {
  return hn::BitCast(BitsTag(), hn::Min(to_signed(a), to_signed(b)));
}

// Highway's own would also make x86 saturate, which no caller needs.
FP8OPT_LANE Bits nearest_integer(Float value) {
#if HWY_TARGET == HWY_AVX3
  return Bits{_mm512_maskz_cvtps_epi32(0xFFFF, value.raw)};
#elif HWY_TARGET == HWY_AVX2
  return Bits{_mm256_cvtps_epi32(value.raw)};
#else
  return hn::BitCast(BitsTag(), hn::NearestInt(value));
#endif
}

FP8OPT_LANE Bits widen(Half value) { return hn::PromoteTo(BitsTag(), value); }
FP8OPT_LANE Bits high_halves(Bits low, Bits high) {
  const hn::Repartition<std::uint16_t, BitsTag> halves;
  return hn::BitCast(BitsTag(),
                     hn::OddEven(hn::BitCast(halves, high), hn::BitCast(halves, shift_right<16>(low))));
}
FP8OPT_LANE Float from_half(Half half) { return hn::PromoteTo(FloatTag(), hn::BitCast(F16Tag(), half)); }
FP8OPT_LANE Half to_half(Float value) { return hn::BitCast(HalfTag(), hn::DemoteTo(F16Tag(), value)); }

#if HWY_TARGET == HWY_AVX3
FP8OPT_LANE Half to_half_toward_zero(Float value) {
  return Half{_mm512_maskz_cvtps_ph(0xFFFF, value.raw, _MM_FROUND_TO_ZERO)};
}
#elif HWY_TARGET == HWY_AVX2
FP8OPT_LANE Half to_half_toward_zero(Float value) {
  return Half{_mm256_cvtps_ph(value.raw, _MM_FROUND_TO_ZERO)};
}
#else
FP8OPT_LANE Half to_half_toward_zero(Float value) {
  const Half nearest = to_half(value);
  const Bits rounded_up =
      if_above(to_bits(hn::Abs(from_half(nearest))), to_bits(hn::Abs(value)), splat_bits(1), splat_bits(0));
  return nearest - hn::TruncateTo(HalfTag(), rounded_up);
}
#endif

#include "fp8opt/detail/tensor/codec-inl.h"
#include "fp8opt/detail/tensor/packed_codec-inl.h"
#include "fp8opt/detail/tensor/recipe_codec-inl.h"
#include "fp8opt/detail/tensor/split_codec-inl.h"

FP8OPT_LANE Float square_root(Float value) { return hn::Sqrt(value); }
FP8OPT_LANE Bits lane_numbers() { return hn::Iota(BitsTag(), 0); }
FP8OPT_LANE std::uint32_t first_lane(Bits bits) { return hn::GetLane(bits); }
FP8OPT_LANE Bits max_across_lanes(Bits bits) { return hn::MaxOfLanes(BitsTag(), bits); }
FP8OPT_LANE Float even_lanes(Float low, Float high) { return hn::ConcatEven(FloatTag(), high, low); }
FP8OPT_LANE Float odd_lanes(Float low, Float high) { return hn::ConcatOdd(FloatTag(), high, low); }

FP8OPT_LANE Float load_floats(const void* from) {
  return hn::LoadU(FloatTag(), static_cast<const float*>(from));
}
FP8OPT_LANE Half load_halves(const void* from) {
  return hn::LoadU(HalfTag(), static_cast<const std::uint16_t*>(from));
}
FP8OPT_LANE Half load_bytes(const std::uint8_t* from) {
  return hn::PromoteTo(HalfTag(), hn::LoadU(ByteTag(), from));
}

FP8OPT_LANE void store_floats(Float values, void* to) {
  hn::StoreU(values, FloatTag(), static_cast<float*>(to));
}
FP8OPT_LANE void store_interleaved(Float even, Float odd, void* to) {
  hn::StoreInterleaved2(even, odd, FloatTag(), static_cast<float*>(to));
}
FP8OPT_LANE void store_halves(Half values, void* to) {
  hn::StoreU(values, HalfTag(), static_cast<std::uint16_t*>(to));
}

#if HWY_TARGET == HWY_AVX3
// Highway 1.0 takes several shuffles for each of these.
FP8OPT_LANE Half narrow(Bits bits) { return Half{_mm512_maskz_cvtepi32_epi16(0xFFFF, bits.raw)}; }
FP8OPT_LANE void store_bytes(Bits bits, std::uint8_t* to) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(0xFFFF, bits.raw));
}
#else
FP8OPT_LANE Half narrow(Bits bits) { return hn::TruncateTo(HalfTag(), bits); }
FP8OPT_LANE void store_bytes(Bits bits, std::uint8_t* to) {
  hn::StoreU(hn::TruncateTo(ByteTag(), bits), ByteTag(), to);
}
#endif

#else

using namespace scalar;

inline constexpr int kLanes = 1;

FP8OPT_LANE Float square_root(Float value) { return std::sqrt(value); }
FP8OPT_LANE Bits lane_numbers() { return 0; }
FP8OPT_LANE std::uint32_t first_lane(Bits bits) { return bits; }
FP8OPT_LANE Bits max_across_lanes(Bits bits) { return bits; }
FP8OPT_LANE Float even_lanes(Float low, Float /*high*/) { return low; }
FP8OPT_LANE Float odd_lanes(Float /*low*/, Float high) { return high; }

template <class Lane>
FP8OPT_LANE Lane load_lane(const void* from) {
  Lane lane;
  std::memcpy(&lane, from, sizeof lane);
  return lane;
}

FP8OPT_LANE Float load_floats(const void* from) { return load_lane<Float>(from); }
FP8OPT_LANE Half load_halves(const void* from) { return load_lane<Half>(from); }
FP8OPT_LANE Half load_bytes(const std::uint8_t* from) { return *from; }
FP8OPT_LANE void store_floats(Float values, void* to) { std::memcpy(to, &values, sizeof values); }
FP8OPT_LANE void store_interleaved(Float even, Float odd, void* to) {
  const Float both[] = {even, odd};
  std::memcpy(to, both, sizeof both);
}
FP8OPT_LANE void store_halves(Half values, void* to) { std::memcpy(to, &values, sizeof values); }
FP8OPT_LANE Half narrow(Bits bits) { return static_cast<Half>(bits); }
FP8OPT_LANE void store_bytes(Bits bits, std::uint8_t* to) { *to = static_cast<std::uint8_t>(bits); }

#endif

// The sum, or the larger, of each two neighbouring lanes: those of `low`, then those of `high`.
FP8OPT_LANE Float add_neighbours(Float low, Float high) {
  return add(even_lanes(low, high), odd_lanes(low, high));
}
FP8OPT_LANE Bits max_of_neighbours(Bits low, Bits high) {
  return max_bits(to_bits(even_lanes(to_float(low), to_float(high))),
                  to_bits(odd_lanes(to_float(low), to_float(high))));
}

template <DType Type>
inline constexpr std::ptrdiff_t kCodeBytes = format_of(Type).bits / 8;

// The values of the kLanes codes that start at element `index`.
template <DType Type, bool MayBeNan = true>
FP8OPT_LANE Float load_values(const std::uint8_t* codes, std::ptrdiff_t index) {
  const std::uint8_t* from = codes + index * kCodeBytes<Type>;
  if constexpr (Type == DType::f32) {
    return load_floats(from);
  } else if constexpr (Type == DType::bf16) {
    return decode<Type>(widen(load_halves(from)));
  } else if constexpr (kCodeBytes<Type> == 2) {
    return decode<Type>(load_halves(from));
  } else {
    return decode<Type, MayBeNan>(load_bytes(from));
  }
}

template <DType Type, class Codes>
FP8OPT_LANE void store_codes(Codes lanes, std::uint8_t* codes, std::ptrdiff_t index) {
  std::uint8_t* to = codes + index * kCodeBytes<Type>;
  if constexpr (std::is_same_v<Codes, Half>) {
    store_halves(lanes, to);
  } else if constexpr (kCodeBytes<Type> == 4) {
    store_floats(to_float(lanes), to);
  } else if constexpr (kCodeBytes<Type> == 2) {
    store_halves(narrow(lanes), to);
  } else {
    store_bytes(lanes, to);
  }
}

// The largest magnitudes of Count floats, spread over the lanes. A tree, as a loop may not be unrolled.
template <int Count = kStateBlock>
FP8OPT_LANE Bits amax_lanes(const float* values) {
  if constexpr (Count == kLanes) {
    return magnitude_bits(load_floats(values));
  } else {
    return max_bits(amax_lanes<Count / 2>(values), amax_lanes<Count / 2>(values + Count / 2));
  }
}

// A run is four vectors: their bytes fill a register, and their chains of dependent
// instructions overlap. Unrolling further is slower.
inline constexpr int kRunLanes = 4 * kLanes;

// Stores code(0) to code(3), which are no wider than the format, one after the other.
template <DType Type, class Code>
FP8OPT_LANE void store_four_codes(const Code& code, std::uint8_t* codes, std::ptrdiff_t index) {
  const Bits four[] = {code(0), code(1), code(2), code(3)};
#if HWY_TARGET == HWY_AVX2
  // Narrowing them together takes a third of the shuffles. Packs work in 128-bit halves, hence the permutes.
  auto* const to = reinterpret_cast<__m256i*>(codes + index * kCodeBytes<Type>);
  const __m256i low = _mm256_packus_epi32(four[0].raw, four[1].raw);
  const __m256i high = _mm256_packus_epi32(four[2].raw, four[3].raw);
  if constexpr (kCodeBytes<Type> == 1) {
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    return _mm256_storeu_si256(to, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), order));
  } else if constexpr (kCodeBytes<Type> == 2) {
    _mm256_storeu_si256(to, _mm256_permute4x64_epi64(low, 0xD8));
    return _mm256_storeu_si256(to + 1, _mm256_permute4x64_epi64(high, 0xD8));
  }
#endif
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) store_codes<Type>(four[i], codes, index + i * kLanes);
}

// Fetches the Count elements that lie Distance past `start`.
template <DType Type, int Count = kStateBlock, int Distance = kPrefetchDistance>
FP8OPT_LANE void prefetch_ahead(const void* codes, std::ptrdiff_t start) {
  const auto* ahead = static_cast<const std::uint8_t*>(codes) + (start + Distance) * kCodeBytes<Type>;
#pragma GCC unroll 8
  for (int line = 0; line < Count * kCodeBytes<Type>; line += 64) __builtin_prefetch(ahead + line);
}

// The noise of consecutive elements, a vector at a time.
class NoiseSequence {
 public:
  FP8OPT_LANE NoiseSequence(NoiseKey key, std::int64_t index)
      : noise_(noise_at(key, lane_numbers()) +
               splat_bits(static_cast<std::uint32_t>(index) * key.multiplier)),
        stride_(splat_bits(kLanes * key.multiplier)) {}

  FP8OPT_LANE Bits next() {
    const Bits noise = noise_;
    noise_ = noise_ + stride_;
    return noise;
  }

 private:
  Bits noise_;
  Bits stride_;
};

#undef FP8OPT_LANE

}  // namespace fp8opt::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
