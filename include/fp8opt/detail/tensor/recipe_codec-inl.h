// E2M1, HiF8, the scales of blocks and the Hadamard transform, written once for every backend.
// This text follows codec-inl.h in the same namespace.

// HiF8. A prefix code gives exponents near zero more mantissa bits: 3 up to +-3, 2 up to +-7, 1 up to +-15,
// and none from -16 to -22.

inline constexpr std::uint32_t kHif8Nan = 0x80;
inline constexpr std::uint32_t kHif8Infinity = 0x6F;
inline constexpr float kHif8Smallest = 0x1p-22F;

FP8OPT_LANE Bits if_over(Bits value, std::uint32_t limit, Bits then, Bits otherwise) {
  return if_above(value, splat_bits(limit), then, otherwise);
}

FP8OPT_LANE Bits if_equal(Bits value, std::uint32_t other, Bits then, Bits otherwise) {
  return if_over(value ^ splat_bits(other), 0, otherwise, then);
}

FP8OPT_LANE Float decode_hif8(Bits code) {
  // Each form lays the exponent's magnitude and the mantissa out as in a float.
  const Bits low = code & splat_bits(0x7F);
  const Bits payload = code & splat_bits(0x0F);
  Bits fields = shift_left<20>(if_over(low, 0x0F, payload | splat_bits(8), code & splat_bits(7)));
  fields = if_over(low, 0x1F, shift_left<20>(payload | splat_bits(0x10)), fields);
  fields = if_over(low, 0x3F, shift_left<21>(payload | splat_bits(0x10)), fields);
  fields = if_over(low, 0x5F, shift_left<22>(payload | splat_bits(0x10)), fields);

  // Where the exponent's sign is set, subtracting its magnitude twice negates it and keeps the mantissa.
  const Bits exponent_sign = code & if_over(low, 0x1F, splat_bits(0x10), splat_bits(8));
  const Bits exponent = fields & splat_bits(kInfinityBits);
  Bits magnitude = to_bits(splat(1)) + if_over(exponent_sign, 0, fields - exponent - exponent, fields);
  magnitude = if_over(low, 7, magnitude, shift_left<23>(low + splat_bits(127 - 23)));
  magnitude = if_equal(low, 0, splat_bits(0), magnitude);
  magnitude = if_equal(low, kHif8Infinity, splat_bits(kInfinityBits), magnitude);
  return to_float(if_equal(code, kHif8Nan, splat_bits(0x7FFFFFFF), magnitude | shift_left<24>(code ^ low)));
}

FP8OPT_LANE Bits exponent_distance(Bits magnitude) {
  const Bits field = shift_right<23>(magnitude);
  return max_bits(field - splat_bits(127), splat_bits(127) - field);
}

// The distance between HiF8's values around a magnitude, in units of that float's last place.
FP8OPT_LANE Bits hif8_step(Bits magnitude) {
  const Bits distance = exponent_distance(magnitude);
  Bits step = if_over(distance, 3, splat_bits(1U << 21), splat_bits(1U << 20));
  step = if_over(distance, 7, splat_bits(1U << 22), step);
  return if_over(distance, 15, splat_bits(1U << 23), step);
}

// The code of a magnitude that HiF8 holds exactly. Each sum undoes one of the forms in decode_hif8.
FP8OPT_LANE Bits hif8_code(Bits magnitude) {
  const Bits distance = exponent_distance(magnitude);
  const Bits fields = shift_left<23>(distance) | (magnitude & splat_bits(0x7FFFFF));
  const Bits prefix = if_above(to_bits(splat(1)), magnitude, splat_bits(0x20), splat_bits(0x10));
  Bits code = shift_right<20>(fields) + if_over(distance, 1, prefix, shift_right<1>(prefix));
  code = if_over(distance, 3, shift_right<21>(fields) + prefix + splat_bits(0x20), code);
  code = if_over(distance, 7, shift_right<22>(fields) + prefix + splat_bits(0x40), code);
  return if_over(distance, 15, max_bits(splat_bits(23) - distance, splat_bits(0)), code);
}

// To nearest with ties away from zero, or without bias.
template <bool Stochastic>
FP8OPT_LANE Bits round_to_hif8(Bits magnitude, Bits noise) {
  const Bits smallest = to_bits(splat(kHif8Smallest));
  const Bits step = hif8_step(magnitude);
  const Bits fraction = shift_right<9>(noise);
  const Bits increment = Stochastic ? fraction & (step - splat_bits(1)) : shift_right<1>(step);
  const Bits rounded = (magnitude + increment) & (splat_bits(0) - step);  // -step masks the lower bits

  // Below the smallest value the step no longer shrinks.
  const Bits lifted = to_bits(add(to_float(magnitude), to_float(smallest))) + fraction;
  const Bits threshold = to_bits(splat(Stochastic ? 2 * kHif8Smallest : kHif8Smallest / 2));
  const Bits tiny = if_above(threshold, Stochastic ? lifted : magnitude, splat_bits(0), smallest);
  return if_above(smallest, magnitude, tiny, rounded);
}

// Any format of 8 or 4 bits

template <DType Type>
FP8OPT_LANE Float decode_narrow(Half code) {
  if constexpr (Type == DType::hif8) {
    return decode_hif8(widen(code));
  } else if constexpr (Type == DType::e2m1) {
    // As FP16, whose bias is larger by 14: the sign moves from bit 3 to 15, and the mantissa from 0 to 9.
    const Half sign = shift_left<12>(Half(code & splat_half(8)));
    return mul(from_half(Half(sign | shift_left<9>(Half(code & splat_half(7))))), splat(0x1p14F));
  } else {
    return decode<Type>(code);
  }
}

// The code of x * scale. `noise` is noise_at the element's index. E2M1 has no code for Inf or NaN and
// saturates them, so the scale of its block records them.
template <DType Type, bool Stochastic>
FP8OPT_LANE Bits encode_narrow(Float x, Float scale, Bits noise) {
  const Float scaled = mul(x, scale);
  const Bits magnitude = saturated<Type>(scaled);
  if constexpr (Type == DType::hif8) {
    Bits code = hif8_code(round_to_hif8<Stochastic>(magnitude, scrambled(noise)));
    code = if_above(splat_bits(kInfinityBits), magnitude_bits(x), code, splat_bits(kHif8Infinity));
    return if_nan(scaled, kHif8Nan, if_over(code, 0, with_sign<Type>(code, scaled), code));
  } else if constexpr (Type == DType::e2m1) {
    const Bits code =
        Stochastic ? round_stochastic<Type>(magnitude, scrambled(noise)) : round_nearest<Type>(magnitude);
    return if_nan(scaled, 7, with_sign<Type>(code, scaled));
  } else if constexpr (Stochastic) {
    return encode_stochastic<Type>(x, scale, noise);
  } else {
    return encode_nearest<Type>(x, scale);
  }
}

// The scales of blocks, by Transformer Engine's rules

struct BlockScale {
  Bits stored;       // a float's bits, or a byte
  Float multiplier;  // brings the block's values into the format
};

// The largest power of two that keeps amax within the format, or 1 for an amax that is zero or not finite.
template <DType Type>
FP8OPT_LANE BlockScale blockwise_scale(Bits amax) {
  Bits code = max_bits(fitting_scale_code<Type>(amax), splat_bits(0));
  code = if_over(amax, kInfinityBits - 1, splat_bits(127), if_over(amax, 0, code, splat_bits(127)));
  return {to_bits(e8m0_value(code)), e8m0_inverse(code)};
}

// amax / max, rounded up to a power of two: any mantissa carries. Up to 2^-127, whose bits are 1 << 22, the
// code is 0. An amax that is not finite takes the largest finite scale.
template <DType Type>
FP8OPT_LANE BlockScale mxfp8_scale(Bits amax) {
  const Bits ratio = to_bits(mul(to_float(amax), splat(1 / Minifloat<Type>::kMax)));
  Bits code = if_over(ratio, 1U << 22, shift_right<23>(ratio + splat_bits(0x7FFFFF)), splat_bits(0));
  code = if_over(amax, kInfinityBits - 1, splat_bits(254), code);
  return {code, e8m0_value(splat_bits(254) - code)};
}

// The block's amax over E2M1's largest value, times the tensor's scale, as the nearest E4M3. The operations
// are in Transformer Engine's order; torchao's differs, and so now and then does a code. A block with Inf or
// NaN stores NaN, which nothing else in this format can hold.
FP8OPT_LANE BlockScale nvfp4_scale(Bits amax, float tensor_scale) {
  constexpr DType kScale = DType::e4m3;
  const Float wanted = mul(to_float(amax), splat(tensor_scale * (1 / Minifloat<DType::e2m1>::kMax)));
  const Bits code = round_nearest<kScale>(saturated<kScale>(wanted));
  const Float stored = mul(to_float(shift_left<20>(code)), splat(0x1p120F));  // moves the exponent's bias
  const Float multiplier = splat(1) / mul(stored, splat(1 / tensor_scale));
  return {if_over(amax, kInfinityBits - 1, splat_bits(Minifloat<kScale>::kNan), code),
          to_float(min_bits(to_bits(multiplier), splat_bits(kInfinityBits - 1)))};
}

FP8OPT_LANE BlockScale fit_block(Scaling scaling, DType dtype, Bits amax, float tensor_scale) {
  const bool is_e4m3 = dtype == DType::e4m3;
  if (is_nvfp4(scaling)) return nvfp4_scale(amax, tensor_scale);
  if (scaling == Scaling::mxfp8)
    return is_e4m3 ? mxfp8_scale<DType::e4m3>(amax) : mxfp8_scale<DType::e5m2>(amax);
  return is_e4m3 ? blockwise_scale<DType::e4m3>(amax) : blockwise_scale<DType::e5m2>(amax);
}

// The Hadamard transform

inline constexpr std::uint32_t kHadamardNegated = 0xD7E8;  // bit i: the fixed sign of input i is minus

// Multiplies a run by diag(signs) * H / 4, which is orthogonal.
FP8OPT_LANE void hadamard(Float (&run)[kHadamardRun]) {
  for (int i = 0; i < kHadamardRun; ++i) {
    run[i] = mul(run[i], splat((kHadamardNegated >> i & 1) != 0 ? -0.25F : 0.25F));
  }
  for (int stage = 0; stage < 4; ++stage) {
    const int stride = 1 << stage;
    for (int i = 0; i < kHadamardRun; ++i) {
      if ((i & stride) != 0) continue;
      const Float low = run[i];
      run[i] = add(low, run[i + stride]);
      run[i + stride] = sub(low, run[i + stride]);
    }
  }
}
