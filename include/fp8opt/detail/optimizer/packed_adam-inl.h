// Adam's arithmetic on packed moments, written once for every backend.
//
// Five bits are enough for the direction, m / (root + offset), for two reasons. A block's directions are of
// one size, however far apart its gradients are. And a rounding is paid for at once: its error would move the
// weight by beta1 / (1 - beta1) steps as m fades, so the same step moves the master as far the other way. The
// errors then cancel and do not add up, at the price of a jitter in each step that grows as 1 / (1 - beta1).
// The step divides by the root as it is stored, so that a raised root cannot inflate m.
//
// This text is included after the codecs, in their namespace, with FP8OPT_LANE defined. For each block:
//
//   advance_packed -> the root of v -> its scale -> rounded_root -> direction = m / (root + offset)
//     -> its scale -> anchored_count -> packed_movement -> move_master

struct Moments {
  Float m;
  Float v;
};

// What a block's old counts are multiplied by. It is NaN for a block that is.
FP8OPT_LANE Float decayed_unit(const RuleStep<float>& step, Bits scale_code) {
  return mul(splat(step.beta1), e8m0_value(scale_code));
}

FP8OPT_LANE Moments advance_packed(const RuleStep<float>& step, const PackedStep& packed, Float count,
                                   Float decayed_unit, Float root, Float grad) {
  const Float denominator = mul_add(root, decayed_unit, mul(splat(packed.last_offset), decayed_unit));
  return {mul_add(count, denominator, mul(splat(step.one_minus_beta1), grad)),
          mul_add(mul(splat(step.one_minus_beta2), grad), grad, mul(splat(step.beta2), mul(root, root)))};
}

// What a block's new counts are multiplied by.
FP8OPT_LANE Float payback_unit(const PackedStep& packed, Bits scale_code) {
  return mul(splat(-packed.payback), e8m0_value(scale_code));
}

// Adam's step, less what the direction's rounding error will add to later ones. It is still to meet the rate.
FP8OPT_LANE Float packed_movement(const PackedStep& packed, Float direction, Float anchored_count,
                                  Float payback_unit) {
  const Float count = sub(anchored_count, splat(kDirectionAnchor));
  return mul_add(count, payback_unit, mul(direction, splat(packed.gain)));
}

// Plain Adam, whose decay is in the gradient, passes none.
FP8OPT_LANE Float move_master(Float master, Float movement, float lr, float weight_decay) {
  return mul_add(splat(-lr), mul_add(splat(weight_decay), master, movement), master);
}
