// From a gradient and the old words to the new words and the movements. This text is part of
// packed_kernels.cpp. Besides the maxima, what parts the stages is that a processor overlaps short chains of
// instructions best.

constexpr StorageSet kPackedGrads = kLanes > 1 ? kCommonStorages | kScaledGradients : set_of(DType::f32);

// Leaves m in the span's values, and the roots beside them. Returns the bits of each block's largest root.
template <class Grad>
HWY_INLINE BlockNumbers advance_moments(PackedSpan& span, const UpdateScalars& scalars) {
  const RuleStep<float> step = scalars.step;
  const PackedStep packed = scalars.packed;
  const BlockNumbers units = mapped(load_scales(span.direction_scales, span.blocks),
                                    [&](Bits code) HWY_ATTR { return to_bits(decayed_unit(step, code)); });
  const BlockNumbers leasts = mapped(load_scales(span.root_scales, span.blocks),
                                     [](Bits code) HWY_ATTR { return least_roots(code); });
  const std::uint8_t* const grad = span.grad;
  const std::uint8_t* const words = span.words;
  constexpr float kWidening = 1 / kHalfAlignment<Grad::kCode>;  // see has_foldable_scales
  const float scale_inv = span.grad_scale_inv * (Grad::kScaled ? 1 : kWidening);
  const Float factor = splat(span.grad_factor * (Grad::kScaled ? kWidening : 1));
  BlockNumbers scales;
  if constexpr (Grad::kScaled) {
    scales = mapped(load_scales(span.grad_scales, span.blocks),
                    [&](Bits code) HWY_ATTR { return to_bits(mul(e8m0_value(code), splat(scale_inv))); });
  }
  BlockMaxima maxima(span.blocks);
  for_each_block(span, [&](int block, std::ptrdiff_t start) HWY_ATTR {
    prefetch_next_span<Grad::kCode>(grad, start);
    const Float scale = Grad::kScaled ? float_of(scales, block) : splat(scale_inv);
    const Float unit = float_of(units, block);
    const Bits least = bits_of(leasts, block);
    Bits amax = splat_bits(0);
    const auto advance_at = [&](std::ptrdiff_t i, Float count, Float root, Float code) HWY_ATTR {
      const Float g = mul(Grad::kBytes == 1 || Grad::kScaled ? mul(code, scale) : code, factor);
      const Moments moments = advance_packed(step, packed, count, unit, root, g);
      store_floats(moments.m, span.values + i);
      store_floats(square_root(moments.v), span.roots + i);
      amax = max_bits(amax, to_bits(moments.v));  // a NaN shows in m too
    };
#pragma GCC unroll 2
    for (std::ptrdiff_t i = start; i < start + kStateBlock; i += kTwinLanes) {
      const Bits both = load_bits(words + 2 * i);
      const Twins counts = decode_counts(both);
      const Twins roots = decode_roots(both, least);
      const Twins grads = load_as_twins<Grad::kCode>(grad, i);
      advance_at(i, counts.even, roots.even, grads.even);
      advance_at(i + kLanes, counts.odd, roots.odd, grads.odd);
    }
    maxima.set(block, amax);
  });
  return mapped(maxima.reduced(), [](Bits v) HWY_ATTR { return to_bits(square_root(to_float(v))); });
}

// Turns the values into directions, and returns the codes of their scales.
HWY_INLINE BlockNumbers store_roots_and_divide(PackedSpan& span, const UpdateScalars& scalars,
                                               const BlockNumbers& root_amax) {
  const BlockNumbers codes = mapped(root_amax, [](Bits amax) HWY_ATTR { return root_scale_code(amax); });
  store_scales(codes, span.root_scales, span.blocks);
  const Float offset = splat(scalars.packed.offset);
  std::uint8_t* const words = span.words;
  TwinNoise<kRootNoiseShift> noise(scalars.noise);
  BlockMaxima maxima(span.blocks);
  for_each_block(span, [&](int block, std::ptrdiff_t start) HWY_ATTR {
    prefetch_next_span<DType::i16>(words, start);
    const Bits least = least_root(bits_of(codes, block));
    const Bits leasts = least_roots(bits_of(codes, block));
    noise.begin(span.whole_index[block]);
    Bits amax = splat_bits(0);
#pragma GCC unroll 2
    for (std::ptrdiff_t i = start; i < start + kStateBlock; i += kTwinLanes, noise.advance()) {
      const Twins exact = load_twins(span.roots + i);
      const Twins roots{rounded_root(exact.even, least, root_dither_of_shifted(noise.even)),
                        rounded_root(exact.odd, least, root_dither_of_shifted(noise.odd))};
      store_bits(root_fields(roots, leasts), words + 2 * i);
      const Twins m = load_twins(span.values + i);
      const Twins directions{m.even / add(roots.even, offset), m.odd / add(roots.odd, offset)};
      store_twins(directions, span.values + i);
      amax = max_bits(amax, twin_amax(directions));
    }
    maxima.set(block, amax);
  });
  const BlockNumbers amax = maxima.reduced();
  return for_all_blocks([&](int first) HWY_ATTR {
    return direction_scale_code(load_bits(amax.of + first), load_bits(root_amax.of + first));
  });
}

// Turns the values into movements.
HWY_INLINE void store_directions(PackedSpan& span, const UpdateScalars& scalars, const BlockNumbers& codes) {
  store_scales(codes, span.direction_scales, span.blocks);
  const PackedStep packed = scalars.packed;
  const BlockNumbers inverse_units =
      mapped(codes, [](Bits code) HWY_ATTR { return to_bits(e8m0_inverse(code)); });
  const BlockNumbers paybacks =
      mapped(codes, [&](Bits code) HWY_ATTR { return to_bits(payback_unit(packed, code)); });
  std::uint8_t* const words = span.words;
  DirectionDither dither(scalars.noise);
  for_each_block(span, [&](int block, std::ptrdiff_t start) HWY_ATTR {
    const Float inverse_unit = float_of(inverse_units, block);
    const Float payback = float_of(paybacks, block);
    dither.begin(span.whole_index[block]);
#pragma GCC unroll 2
    for (std::ptrdiff_t i = start; i < start + kStateBlock; i += kTwinLanes, dither.advance()) {
      const Twins directions = load_twins(span.values + i);
      const Twins counts{anchored_count(directions.even, inverse_unit, dither.even),
                         anchored_count(directions.odd, inverse_unit, dither.odd)};
      store_bits(with_counts(load_bits(words + 2 * i), counts), words + 2 * i);
      store_twins({packed_movement(packed, directions.even, counts.even, payback),
                   packed_movement(packed, directions.odd, counts.odd, payback)},
                  span.values + i);
    }
    if (HWY_UNLIKELY(codes.of[block] == kNanScaleCode)) {
      fill_with_ones(words + 2 * start);
      span.root_scales[block] = kNanScaleCode;
    }
  });
}

HWY_NOINLINE void store_moments(PackedSpan& span, const UpdateScalars& scalars,
                                const BlockNumbers& root_amax) {
  store_directions(span, scalars, store_roots_and_divide(span, scalars, root_amax));
}

template <class Grad>
void advance(PackedSpan& span, const UpdateScalars& scalars) {
  store_moments(span, scalars, advance_moments<Grad>(span, scalars));
}

PackedAdvance advance_for(Storage grad) {
  if (!is_among(grad, kPackedGrads)) return nullptr;
  return visit<kPackedGrads>(set_of(grad), [](auto form) { return &advance<decltype(form)>; });
}
