// Adam's two moments in a 16-bit word, written once for every backend. A lane holds two neighbouring words.
// This text follows codec-inl.h in the same namespace.
//
// The high 11 bits are the root of v. Added to its block's scale code, they are a float's exponent field and
// the top six bits of its mantissa. The low 5 bits are the direction, a signed count of its block's E8M0
// unit:
//
//   m = count * unit * (root + offset)
//
// The offset is eps * sqrt(1 - beta2^t) at the step that stored the word. Each tensor keeps it, so that m
// keeps its value when eps or the betas change. A block with anything that is not finite has both scale codes
// 255, and words of all ones.

// The two neighbouring elements whose 16-bit codes share a 32-bit lane.
struct Twins {
  Float even;
  Float odd;
};

FP8OPT_LANE Twins bf16_twins(Bits both) {
  return {to_float(shift_left<16>(both)), to_float(both & splat_bits(0xFFFF0000))};
}

inline constexpr std::uint32_t kNanScaleCode = 255;

// Roots

inline constexpr std::uint32_t kRootDither = (1U << 17) - 1;

// A scale code is the exponent of its block's least root, 31 below the largest one's. At 2^-57 it stops, so
// that no v is an fp32 subnormal. Only a block of zeros has the code 0, which makes that least root zero.
FP8OPT_LANE Bits root_scale_code(Bits amax) {
  const Bits code = shift_right<23>(amax + splat_bits(kRootDither)) - splat_bits(31);
  return if_above(amax, splat_bits(0), max_bits(code, splat_bits(127 - 57)), splat_bits(0));
}

FP8OPT_LANE Bits least_root(Bits scale_code) { return shift_left<23>(scale_code); }

// That root as bf16, in both halves of a lane.
FP8OPT_LANE Bits least_roots(Bits scale_code) {
  return shift_left<23>(scale_code) | shift_left<7>(scale_code);
}

FP8OPT_LANE Twins decode_roots(Bits words, Bits least_roots) {
  return bf16_twins((shift_right<4>(words) & splat_bits(0x0FFE0FFE)) + least_roots);
}

// The master, the root and the direction take their dithers from the noise's bits 31, 23 and 15 downward.
// Each rounding changes the value that the next one rounds, so a shared top bit would be a bias.
inline constexpr int kRootNoiseShift = 8;
FP8OPT_LANE Bits root_dither_of_shifted(Bits noise) { return shift_right<15>(noise); }
FP8OPT_LANE Bits root_dither(Bits noise) {
  return root_dither_of_shifted(shift_left<kRootNoiseShift>(noise));
}

// The noise at which the root and the direction round to nearest.
inline constexpr std::uint32_t kNoRootNoise = kNoNoise >> kRootNoiseShift;
inline constexpr std::uint32_t kNoDirectionNoise = kNoNoise >> 16;

FP8OPT_LANE Float rounded_root(Float root, Bits least, Bits dither) {
  return to_float((max_bits(to_bits(root), least) + dither) & splat_bits(~kRootDither));
}

// Words with these rounded roots, and no directions.
FP8OPT_LANE Bits root_fields(Twins roots, Bits least_roots) {
  return shift_left<4>(high_halves(to_bits(roots.even), to_bits(roots.odd)) - least_roots);
}

// Directions

inline constexpr float kMaxDirectionCount = 15;

// From 128 to 256, a float's high half is an integer and its low half a fraction. This one's ends in five
// zeros.
inline constexpr float kDirectionAnchor = 192;

// Units stop at 2^-60, so that no m is an fp32 subnormal.
FP8OPT_LANE Bits direction_scale_code(Bits amax, Bits root_amax) {
  const Bits code = max_bits(fitting_scale_code(amax, kMaxDirectionCount), splat_bits(127 - 60));
  return if_above(splat_bits(kInfinityBits), max_bits(amax, root_amax), code, splat_bits(kNanScaleCode));
}

// Flipping a count's sign bit adds 16 to it.
FP8OPT_LANE Twins decode_counts(Bits words) {
  const Twins anchored = bf16_twins((words & splat_bits(0x001F001F)) ^ splat_bits(0x43504350));
  const Float anchor = splat(kDirectionAnchor + 16);
  return {sub(anchored.even, anchor), sub(anchored.odd, anchor)};
}

// The bits of that anchor plus a fraction.
FP8OPT_LANE Bits direction_dither(Bits noise) {
  return to_bits(splat(kDirectionAnchor)) | (noise & splat_bits(0xFFFF));
}

// The count that a direction is stored as, plus kDirectionAnchor.
FP8OPT_LANE Float anchored_count(Float direction, Float inverse_unit, Bits dither) {
  return to_float(to_bits(mul_add(direction, inverse_unit, to_float(dither))) & splat_bits(0xFFFF0000));
}

FP8OPT_LANE Bits with_counts(Bits root_fields, Twins anchored) {
  return root_fields | (high_halves(to_bits(anchored.even), to_bits(anchored.odd)) & splat_bits(0x001F001F));
}
