// Conversions between floats and codes, written once for every backend.
//
// This text is included inside a namespace that has defined FP8OPT_LANE and the types Float, Bits and Half
// with their operations: fp8opt/detail/tensor/scalar_lanes.h, or tensor/cpu/lanes-inl.h once for each
// instruction set. Codes are in the low bits of a lane.

inline constexpr std::uint32_t kInfinityBits = 0x7F800000;

// The bits of |x|, which order like magnitudes, with Inf and then NaN on top.
FP8OPT_LANE Bits magnitude_bits(Float x) { return to_bits(x) & splat_bits(0x7FFFFFFF); }

template <bool Finite = false>
FP8OPT_LANE Bits if_nan(Float x, std::uint32_t then, Bits otherwise) {
  if constexpr (Finite) return otherwise;
  return if_above(magnitude_bits(x), splat_bits(kInfinityBits), splat_bits(then), otherwise);
}

// Decoding

// A float from 2^23 on has an integer in its low bits. This one has 2^15, the zero of an offset 16-bit count.
inline constexpr float kOffsetAnchor = 0x1p23F + 0x1p15F;

template <DType Type>
FP8OPT_LANE Float decode(Bits code) {
  static_assert(Type == DType::f32 || Type == DType::bf16);
  return to_float(shift_left<32 - format_of(Type).bits>(code));
}

// The narrow formats line up with FP16, whose conversion deals with their subnormals.
template <DType Type, bool MayBeNan = true>
FP8OPT_LANE Float decode(Half code) {
  if constexpr (Type == DType::f16) {
    return from_half(code);
  } else if constexpr (Type == DType::e5m2) {
    return from_half(shift_left<8>(code));
  } else if constexpr (Type == DType::ue5m3) {
    return from_half(shift_left<7>(code));
  } else if constexpr (Type == DType::i16) {
    return sub(to_float(to_bits(splat(0x1p23F)) | (widen(code) ^ splat_bits(0x8000))), splat(kOffsetAnchor));
  } else {
    static_assert(Type == DType::e4m3);
    Half half = shift_left<7>(Half(code + (code & splat_half(0x80))));  // the addition moves the sign up
    // Only NaN, here 0x3F80, carries into bit 14, which then completes an exponent of all ones.
    if constexpr (MayBeNan) half = Half(half | ((half + splat_half(0x80)) & splat_half(0x4000)));
    return mul(from_half(half), splat(256));  // FP16's bias is larger by 8
  }
}

// Rounding noise. Encoders take its high bits, or its low ones.

// For one key, uniform over the elements; over keys, any two elements are independent. That is all that
// unbiased state needs, and a vector advances with one addition.
FP8OPT_LANE Bits noise_at(NoiseKey key, Bits index) {
  return index * splat_bits(key.multiplier) + splat_bits(key.offset);
}

// An integer hash, for the rare key under which neighbours would round alike, which a product would add up.
FP8OPT_LANE Bits scrambled(Bits noise) {
  noise = (noise ^ shift_right<16>(noise)) * splat_bits(0x7FEB352D);
  return (noise ^ shift_right<15>(noise)) * splat_bits(0x846CA68B);
}

// Encoding

template <DType Type>
struct Minifloat {
  static constexpr int kBits = format_of(Type).bits;
  static constexpr int kMantissa = format_of(Type).mantissa_bits;
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr bool kSigned = format_of(Type).is_signed;
  static constexpr float kMax = format_of(Type).max;
  static constexpr std::uint32_t kMinField = 127 + format_of(Type).min_exponent;  // as an fp32 exponent
  static constexpr std::uint32_t kMagnitudeMask = (1U << (kBits - (kSigned ? 1 : 0))) - 1;
  static constexpr std::uint32_t kNan = kMagnitudeMask;
  static constexpr bool kHasInfinity = Type != DType::e4m3 && Type != DType::e2m1;
  static constexpr std::uint32_t kInfinity = kHasInfinity ? kNan >> kMantissa << kMantissa : kNan;
  static_assert(kMantissa + (kSigned ? 1 : 0) < kBits, "a code without an exponent needs its own encoder");
};

template <DType Type>
FP8OPT_LANE Bits with_sign(Bits magnitude_code, Float x) {
  using F = Minifloat<Type>;
  if constexpr (!F::kSigned) return magnitude_code;
  return magnitude_code | (shift_right<32 - F::kBits>(to_bits(x)) & splat_bits(F::kMagnitudeMask + 1));
}

// To nearest, ties to even, for a magnitude within the format. Adding a power of two whose last place is the
// format's step does the rounding, subnormals included. That anchor's low bits cancel the exponent's bias.
template <DType Type>
FP8OPT_LANE Bits round_nearest(Bits magnitude) {
  using F = Minifloat<Type>;
  constexpr std::uint32_t kUnbias = (0U - (F::kMinField << F::kMantissa)) & F::kMagnitudeMask;
  const Bits binade = max_bits(magnitude & splat_bits(kInfinityBits), splat_bits(F::kMinField << 23));
  const Float anchor = to_float(binade + splat_bits((F::kDropped << 23) + kUnbias));
  const Bits steps = to_bits(add(to_float(magnitude), anchor));
  return (steps + shift_right<F::kDropped>(binade)) & splat_bits(F::kMagnitudeMask);
}

// Up with a probability equal to the dropped fraction, for a magnitude within the format. Averaging a
// subnormal with the smallest normal number lays it out, linearly, in the binade below.
template <DType Type>
FP8OPT_LANE Bits round_stochastic(Bits magnitude, Bits noise) {
  using F = Minifloat<Type>;
  constexpr std::uint32_t kBias = (F::kMinField - 1) << 23;
  if constexpr (Type != DType::bf16) {
    const Float averaged = mul_add(to_float(magnitude), splat(0.5F), to_float(splat_bits(kBias)));
    magnitude = max_bits(magnitude, to_bits(averaged)) - splat_bits(kBias);
  }
  return shift_right<F::kDropped>(magnitude + shift_right<32 - F::kDropped>(noise));
}

template <DType Type>
FP8OPT_LANE Bits saturated(Float x) {
  const Bits magnitude = Minifloat<Type>::kSigned ? magnitude_bits(x) : max_bits(to_bits(x), splat_bits(0));
  return min_bits(magnitude, to_bits(splat(Minifloat<Type>::kMax)));
}

// Saturation must not hide an infinite or NaN source from the overflow check. Here and below, Finite says
// that the caller has ruled those out, for the scale too.
template <DType Type, bool Finite = false>
FP8OPT_LANE Bits keep_nonfinite(Bits magnitude_code, Float scaled, Float source) {
  using F = Minifloat<Type>;
  if constexpr (Finite) return with_sign<Type>(magnitude_code, scaled);
  const Bits code =
      if_above(splat_bits(kInfinityBits), magnitude_bits(source), magnitude_code, splat_bits(F::kInfinity));
  return if_nan(scaled, F::kNan, with_sign<Type>(code, scaled));
}

// The code nearest to x * scale. Formats of 8 bits saturate; wider ones overflow to infinity, as IEEE says.
template <DType Type, bool Finite = false>
FP8OPT_LANE Bits encode_nearest(Float x, Float scale) {
  const Float scaled = mul(x, scale);
  if constexpr (Type == DType::f32) {
    return to_bits(scaled);
  } else if constexpr (Type == DType::bf16) {
    const Bits bits = to_bits(scaled);
    const Bits odd = shift_right<16>(bits) & splat_bits(1);  // lifts a tie past 0x7FFF, to the even side
    return if_nan<Finite>(scaled, 0x7FFF, shift_right<16>(bits + splat_bits(0x7FFF) + odd));
  } else if constexpr (Type == DType::f16) {
    return if_nan<Finite>(scaled, 0x7FFF, widen(to_half(scaled)));
  } else {
    return keep_nonfinite<Type, Finite>(round_nearest<Type>(saturated<Type>(scaled)), scaled, x);
  }
}

// One of the two codes around x * scale, without bias. Every format saturates.
template <DType Type, bool Finite = false>
FP8OPT_LANE Bits encode_stochastic(Float x, Float scale, Bits noise) {
  const Float scaled = mul(x, scale);
  if constexpr (Type == DType::f32) {
    return to_bits(scaled);
  } else {
    return keep_nonfinite<Type, Finite>(round_stochastic<Type>(saturated<Type>(scaled), scrambled(noise)),
                                        scaled, x);
  }
}

// Blocks with a power-of-two scale (Scaling::flat_128)

// Scales stop at 2^-100, so that no stored value is an fp32 subnormal: those are slow on some processors.
inline constexpr std::uint32_t kMinScaleCode = 27;

// The E8M0 code of the smallest scale at which `amax` fits the format: the difference of the two exponents,
// and one more if the mantissa is above that of the format's largest number, for then the addition carries.
FP8OPT_LANE Bits fitting_scale_code(Bits amax, float largest) {
  const Bits max = to_bits(splat(largest));
  const Bits carry_above_max = splat_bits(0x7FFFFF) - (max & splat_bits(0x7FFFFF));
  return shift_right<23>(amax + carry_above_max) + splat_bits(127) - shift_right<23>(max);
}

template <DType Type>
FP8OPT_LANE Bits fitting_scale_code(Bits amax) {
  constexpr float kMax = format_of(Type).max;
  return fitting_scale_code(amax, kMax);
}

// The code of NaN if `amax` is not finite. Such a block's codes are all ones, since
// processors differ in the NaNs that they make.
template <DType Type>
FP8OPT_LANE Bits block_scale_code(Bits amax) {
  const Bits code = max_bits(fitting_scale_code<Type>(amax), splat_bits(kMinScaleCode));
  return if_above(splat_bits(kInfinityBits), amax, code, splat_bits(255));
}

// The code is an exponent field. Bit 22 turns 0 into the subnormal 2^-127, and 255 from Inf into NaN.
FP8OPT_LANE Float e8m0_value(Bits code) {
  const Bits is_normal = (code + splat_bits(1)) & splat_bits(0xFE);  // zero for 2^-127 and NaN
  return to_float(shift_left<23>(code) |
                  if_above(is_normal, splat_bits(0), splat_bits(0), splat_bits(1U << 22)));
}

FP8OPT_LANE Float e8m0_inverse(Bits code) { return to_float(shift_left<23>(splat_bits(2 * 127) - code)); }

// The least that a raised block stores, in scaled units. A block of zeros stays so.
template <DType Type>
FP8OPT_LANE Bits block_floor(Bits amax) {
  return if_above(amax, splat_bits(0), splat_bits(Minifloat<Type>::kMinField << 23), splat_bits(0));
}

FP8OPT_LANE Float raised(Float scaled, Bits floor) { return to_float(max_bits(to_bits(scaled), floor)); }

// The factor that gives a format's values the bits of their codes when they are written as FP16.
template <DType Type>
inline constexpr float kHalfAlignment = Type == DType::e4m3 ? 0x1p-8F : 1;

// Noise for the bits that a normal number of the format drops. An 8-bit moment takes the low ones, so that
// its error is independent of an FP16 master's.
template <DType Type>
FP8OPT_LANE Bits dither_for(Bits noise) {
  constexpr int kDropped = Minifloat<Type>::kDropped;
  return Type == DType::f16 ? shift_right<32 - kDropped>(noise) : noise & splat_bits((1U << kDropped) - 1);
}

FP8OPT_LANE Float dithered(Float x, Bits dither) { return to_float(to_bits(x) + dither); }

// Rounds a value that its block's scale has brought within the format. The dither shrinks with the value, so
// normal numbers round stochastically and subnormals are truncated. An 8-bit code is the top of an FP16.
template <DType Type>
FP8OPT_LANE auto encode_dithered(Float scaled, Bits noise) {
  const Float aligned = Type == DType::e4m3 ? mul(scaled, splat(kHalfAlignment<Type>)) : scaled;
  const Half half = to_half_toward_zero(dithered(aligned, dither_for<Type>(noise)));
  if constexpr (Type == DType::f16) {
    return half;
  } else {
    using F = Minifloat<Type>;
    return with_sign<Type>(shift_right<10 - F::kMantissa>(widen(half)) & splat_bits(F::kMagnitudeMask),
                           scaled);
  }
}

// Dithering truncates subnormals, as a moment's floor wants. FP16's lie 2^-29 below a block's largest value,
// so it too does without the slower, general rounding. Here and below, F is a Form.
template <class F>
inline constexpr bool kIsDithered = F::kFloor != Floor::none || F::kCode == DType::f16;

// E4M3 without a floor is rounded twice, to FP16 and then by the 7 bits that are left over. That is much
// quicker than the general rounding, and as free of bias down to 2^-7 of its least subnormal. The second
// dither comes from the low half of the noise.
inline constexpr int kSecondDitherShift = 9;

FP8OPT_LANE Bits encode_e4m3_by_halves(Float scaled, Bits noise) {
  const Bits half =
      widen(encode_dithered<DType::f16>(mul(scaled, splat(kHalfAlignment<DType::e4m3>)), noise));
  const Bits dither = shift_right<kSecondDitherShift>(noise & splat_bits(0xFFFF));
  return with_sign<DType::e4m3>(shift_right<7>(half + dither) & splat_bits(0x7F), scaled);
}

// An i16 code in the high half, for a value that is kFixedPoint times as large as the code.
inline constexpr float kFixedPoint = 0x1p16F;
FP8OPT_LANE Bits dithered_integer(Float fixed_point, Bits noise) {
  return nearest_integer(fixed_point) + shift_right<16>(noise);
}

template <class F>
FP8OPT_LANE auto stochastic_in_block(Float scaled, Bits noise) {
  if constexpr (F::kCode == DType::i16) {
    return shift_right<16>(dithered_integer(mul(scaled, splat(kFixedPoint)), noise));
  } else if constexpr (kIsDithered<F>) {
    return encode_dithered<F::kCode>(scaled, noise);
  } else if constexpr (F::kCode == DType::e4m3) {
    return encode_e4m3_by_halves(scaled, noise);
  } else {
    return encode_stochastic<F::kCode, true>(scaled, splat(1), noise);
  }
}

// The noise that is a dither of half a step.
inline constexpr std::uint32_t kNoNoise = 0x80000000;

// A dither of half a step rounds a momentum to nearest, and still truncates its subnormals.
template <class F>
FP8OPT_LANE Bits nearest_in_block(Float scaled) {
  if constexpr (F::kCode == DType::i16) {
    return stochastic_in_block<F>(scaled, splat_bits(kNoNoise));
  } else if constexpr (F::kFloor == Floor::truncated) {
    return encode_dithered<F::kCode>(scaled, splat_bits(1U << (Minifloat<F::kCode>::kDropped - 1)));
  } else {
    return encode_nearest<F::kCode, true>(scaled, splat(1));
  }
}
