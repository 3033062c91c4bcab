// From a gradient and the old words to the new roots and directions. This text is part of packed_kernels.cpp.

constexpr StorageSet kPackedGrads = kLanes > 1 ? kCommonStorages : set_of(DType::f32);

// Of a gradient, which is finite. E4M3 comes out kHalfAlignment too small.
template <DType Type>
HWY_INLINE Twins load_grads(const std::uint8_t* codes, std::ptrdiff_t index) {
  if constexpr (Type == DType::bf16) {
    return bf16_twins(load_bits(codes + 2 * index));
#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0
  } else if constexpr (kCodeBytes<Type> == 1) {
    // With a code in its high byte, a half is an E5M2. E4M3 moves down by a bit, but for its sign.
    const auto value = [](Half half) HWY_ATTR {
      if constexpr (Type == DType::e5m2) return from_half(half & splat_half(0xFF00));
      const auto moved = hn::ShiftRight<1>(hn::BitCast(hn::RebindToSigned<HalfTag>(), half));
      return from_half(hn::BitCast(HalfTag(), moved) & splat_half(0xBF80));
    };
    const Half both = load_halves(codes + index);
    return {value(shift_left<8>(both)), value(both)};
#endif
  } else {
    const Float low = load_values<Type>(codes, index);
    const Float high = load_values<Type>(codes, index + kLanes);
    return {even_lanes(low, high), odd_lanes(low, high)};
  }
}

// Takes the new m from `directions` and the roots from `scratch`.
HWY_NOINLINE void store_roots_and_divide(PackedSpan& span, const UpdateScalars& scalars,
                                         const BlockMaxima& root_maxima) {
  const int blocks = span.blocks;
  const BlockNumbers root_amax =
      for_all_blocks([&](int first) HWY_ATTR { return root_maxima.reduced(first); });
  BlockNumbers root_codes = mapped(root_amax, [](Bits amax) HWY_ATTR { return root_scale_code(amax); });
  const Float offset = splat(scalars.packed.offset);
  std::uint8_t* const words = span.words;
  TwinNoise noise(scalars.noise);
  BlockMaxima maxima(blocks);
  for (int block = 0; block < blocks; ++block) {
    const std::ptrdiff_t start = block * kStateBlock;
    prefetch_ahead<DType::i16>(words, start);
    const Bits least = least_root(bits_of(root_codes, block));
    const Bits leasts = least_roots(bits_of(root_codes, block));
    noise.begin(span.whole_index[block]);
    Bits amax = splat_bits(0);
#pragma GCC unroll 2
    for (std::ptrdiff_t i = start; i < start + kStateBlock; i += kTwinLanes, noise.advance()) {
      const Twins exact = load_twins(span.scratch + i);
      const Twins roots{rounded_root(exact.even, least, root_dither(noise.even)),
                        rounded_root(exact.odd, least, root_dither(noise.odd))};
      store_bits(root_fields(roots, leasts), words + 2 * i);
      const Twins m = load_twins(span.directions + i);
      const Twins directions{m.even / add(roots.even, offset), m.odd / add(roots.odd, offset)};
      store_twins(directions, span.directions + i);
      amax = max_bits(amax, max_bits(magnitude_bits(directions.even), magnitude_bits(directions.odd)));
    }
    maxima.lanes[block] = amax;
  }
  span.direction_codes = for_all_blocks([&](int first) HWY_ATTR {
    return direction_scale_code(maxima.reduced(first), load_bits(root_amax.of + first));
  });
  for (int block = 0; block < blocks; ++block) {
    if (span.direction_codes.of[block] == kNanScaleCode) root_codes.of[block] = kNanScaleCode;
  }
  store_scales(root_codes, span.root_scales, blocks);
  store_scales(span.direction_codes, span.direction_scales, blocks);
}

template <DType Grad>
void advance(PackedSpan& span, const UpdateScalars& scalars) {
  const RuleStep<float> step = scalars.step;
  const PackedStep packed = scalars.packed;
  const int blocks = span.blocks;
  const BlockNumbers units = mapped(load_scales(span.direction_scales, blocks),
                                    [&](Bits code) HWY_ATTR { return to_bits(decayed_unit(step, code)); });
  const BlockNumbers leasts =
      mapped(load_scales(span.root_scales, blocks), [](Bits code) HWY_ATTR { return least_roots(code); });
  const std::uint8_t* const grad = span.grad;
  const std::uint8_t* const words = span.words;
  const Float scale_inv = splat(span.grad_scale_inv / kHalfAlignment<Grad>);
  const Float factor = splat(span.grad_factor);
  BlockMaxima maxima(blocks);
  for (int block = 0; block < blocks; ++block) {
    const std::ptrdiff_t start = block * kStateBlock;
    prefetch_ahead<Grad>(grad, start);
    const Float unit = float_of(units, block);
    const Bits least = bits_of(leasts, block);
    Bits amax = splat_bits(0);
    const auto advance_at = [&](std::ptrdiff_t i, Float count, Float root, Float code) HWY_ATTR {
      const Float g = mul(kCodeBytes<Grad> == 1 ? mul(code, scale_inv) : code, factor);
      const Moments moments = advance_packed(step, packed, count, unit, root, g);
      const Float new_root = square_root(moments.v);
      store_floats(moments.m, span.directions + i);
      store_floats(new_root, span.scratch + i);
      amax = max_bits(amax, to_bits(new_root));  // a NaN shows in m too
    };
#pragma GCC unroll 2
    for (std::ptrdiff_t i = start; i < start + kStateBlock; i += kTwinLanes) {
      const Bits both = load_bits(words + 2 * i);
      const Twins counts = decode_counts(both);
      const Twins roots = decode_roots(both, least);
      const Twins grads = load_grads<Grad>(grad, i);
      advance_at(i, counts.even, roots.even, grads.even);
      advance_at(i + kLanes, counts.odd, roots.odd, grads.odd);
    }
    maxima.lanes[block] = amax;
  }
  store_roots_and_divide(span, scalars, maxima);
}
