// A master as a 16-bit weight and a remainder, written once for every backend. A remainder is offset by half
// of its range. This text follows codec-inl.h in the same namespace, and F is a split Form.

struct SplitMaster {
  Bits code;
  Bits remainder;  // in the low bits; the others are unspecified
};

// The exponent field of a 16-bit remainder's unit: 2^-15 of the FP16 weight's last place, which is 2^-10 of
// it.
FP8OPT_LANE Bits remainder_unit_code(Float weight) {
  return max_bits(shift_right<23>(magnitude_bits(weight)), splat_bits(127 - 14)) - splat_bits(25);
}

// Exact down to 2^-16; below, the anchor rounds to steps of 2^-39.
template <bool Finite>
FP8OPT_LANE SplitMaster split_f16_exactly(Float x) {
  const Float small = splat(0x1p-16F);
  const Float anchor = to_float(to_bits(small) | (to_bits(x) & splat_bits(0x80000000)));
  const Float kept =
      to_float(if_above(to_bits(small), magnitude_bits(x), to_bits(sub(add(x, anchor), anchor)), to_bits(x)));
  const Half code = to_half(kept);
  const Float weight = from_half(code);
  const Float units =
      mul_add(sub(kept, weight), e8m0_inverse(remainder_unit_code(weight)), splat(kOffsetAnchor));
  // An infinite weight leaves a NaN too, whose bits differ between processors.
  return {if_nan<Finite>(x, 0x7FFF, widen(code)), if_nan<Finite>(units, 0x8000, to_bits(units))};
}

// FP16's exponent bias and its infinity, with eight more mantissa bits.
inline constexpr std::uint32_t kHalfBias = (127 - 15) << 23;
inline constexpr std::uint32_t kLongHalfInfinity = 0x7C0000;

// As an FP16 of 24 bits. Subnormals are laid out as in round_stochastic.
template <bool Finite>
FP8OPT_LANE SplitMaster split_f16_with_byte(Float x, Bits noise) {
  const Bits magnitude = min_bits(magnitude_bits(x), to_bits(splat(0x1p16F)));
  const Float averaged = mul_add(to_float(magnitude), splat(0.5F), splat(0x1p-15F));
  const Bits long_half = max_bits(magnitude, to_bits(averaged)) - splat_bits(kHalfBias);
  const Bits rounded = shift_right<5>(long_half + shift_right<27>(noise)) + splat_bits(0x80);
  const Bits finite =
      if_above(splat_bits(kLongHalfInfinity), rounded, rounded, splat_bits(kLongHalfInfinity + 0x80));
  return {if_nan<Finite>(x, 0x7FFF, with_sign<DType::f16>(shift_right<8>(finite), x)), finite};
}

// A bf16 weight in the high half, and its remainder just below.
template <class F, bool Finite>
FP8OPT_LANE Bits bf16_and_remainder(Float x, [[maybe_unused]] Bits noise) {
  const Bits kept = F::kRemainderBytes == 2 ? to_bits(x) : to_bits(x) + shift_right<24>(noise);
  return if_nan<Finite>(x, 0x7FFF8000, kept + splat_bits(0x8000));
}

// Two bytes hold all of a master, and one takes the noise. The weight is the nearest to what is kept, and
// rounds ties away from zero, but for FP16 beside two bytes.
template <class F, bool Finite = false>
FP8OPT_LANE SplitMaster split_master(Float x, [[maybe_unused]] Bits noise = splat_bits(kNoNoise)) {
  if constexpr (F::kStorage == Storage::split_f16) {
    return split_f16_exactly<Finite>(x);
  } else if constexpr (F::kStorage == Storage::split_f16_8) {
    return split_f16_with_byte<Finite>(x, noise);
  } else {
    static_assert(F::kCode == DType::bf16);
    const Bits both = bf16_and_remainder<F, Finite>(x, noise);
    return {shift_right<16>(both), F::kRemainderBytes == 2 ? both : shift_right<8>(both)};
  }
}

// The remainder has no bits but its own.
template <class F>
FP8OPT_LANE Float join_master(Float weight, Bits remainder) {
  if constexpr (F::kCode == DType::bf16) {
    const Bits low_half = F::kRemainderBytes == 2 ? remainder : shift_left<8>(remainder);
    // A loop may write a zero beside an old remainder, and a borrow from that would make a NaN.
    const Bits magnitude = max_bits(magnitude_bits(weight) + low_half - splat_bits(0x8000), splat_bits(0));
    return to_float(magnitude | (to_bits(weight) & splat_bits(0x80000000)));
  } else if constexpr (F::kStorage == Storage::split_f16) {
    const Float units = sub(to_float(to_bits(splat(0x1p23F)) | remainder), splat(kOffsetAnchor));
    return mul_add(units, to_float(shift_left<23>(remainder_unit_code(weight))), weight);
  } else {
    static_assert(F::kStorage == Storage::split_f16_8);
    // A negative remainder counts in the units of the weight just below, which differ at a power of two.
    const Float units = sub(to_float(to_bits(splat(0x1p23F)) | remainder), splat(0x1p23F + 0x80));
    const Bits below = max_bits(magnitude_bits(weight) - shift_right<31>(to_bits(units)), splat_bits(0));
    const Float unit = to_float(shift_left<23>(remainder_unit_code(to_float(below)) + splat_bits(7)));
    const Float magnitude = mul_add(units, unit, to_float(magnitude_bits(weight)));
    return to_float(to_bits(magnitude) ^ (to_bits(weight) & splat_bits(0x80000000)));
  }
}
