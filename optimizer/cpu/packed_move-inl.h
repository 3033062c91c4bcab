// From the movements to the new masters and weights. This text is part of packed_kernels.cpp.

class Mover {
 public:
  HWY_INLINE Mover(const PackedSpan& span, const UpdateScalars& scalars)
      : movements_(span.values), lr_(scalars.step.lr), weight_decay_(span.weight_decay) {}

  HWY_INLINE Twins operator()(std::ptrdiff_t index, Twins masters) const {
    const Twins movements = load_twins(movements_ + index);
    return {move_master(masters.even, movements.even, lr_, weight_decay_),
            move_master(masters.odd, movements.odd, lr_, weight_decay_)};
  }

 private:
  const float* movements_;
  float lr_;
  float weight_decay_;
};

// Its result says nothing, since floats hold whatever they are given.
std::uint32_t move_floats(PackedSpan& span, const UpdateScalars& scalars) {
  const Mover moved(span, scalars);
  std::uint8_t* const codes = span.master;
  for_each_block(span, [&](int /*block*/, std::ptrdiff_t start) HWY_ATTR {
    prefetch_next_span<DType::f32>(codes, start);
    for (std::ptrdiff_t i = start; i < start + kStateBlock; i += kTwinLanes) {
      const Twins masters = moved(i, load_as_twins<DType::f32>(codes, i));
      store_interleaved(masters.even, masters.odd, codes + 4 * i);
    }
  });
  return 0;
}

#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0

// The low halves of two lanes, side by side.
HWY_INLINE Bits low_halves(Bits low, Bits high) {
  return as_bits(hn::OddEven(as_pair(shift_left<16>(high)), as_pair(low)));
}

// As join_master and split_master, but a NaN keeps its payload.
std::uint32_t move_split_bf16(PackedSpan& span, const UpdateScalars& scalars) {
  const Mover moved(span, scalars);
  std::uint8_t* const codes = span.master;
  std::uint8_t* const remainders = span.master_extra;
  const Bits offset = splat_bits(0x8000);
  TwinNoise<> noise(scalars.noise);
  Pair largest = splat_pair(0);
  // Returns the new remainders.
  const auto move_twins = [&](std::ptrdiff_t i) HWY_ATTR {
    const Bits weights = load_bits(codes + 2 * i);
    const Pair bytes =
        hn::PromoteTo(PairTag(), hn::LoadU(hn::Rebind<std::uint8_t, PairTag>(), remainders + i));
    const auto is_zero = hn::Eq(as_pair(weights) + as_pair(weights), splat_pair(0));
    const Bits lows = as_bits(hn::Max(shift_left<8>(bytes), hn::IfThenElseZero(is_zero, splat_pair(0x8000))));
    const Twins masters = moved(
        i, {to_float(low_halves(lows, weights) - offset), to_float(high_halves(lows, weights) - offset)});
    const Bits even = to_bits(masters.even) + (shift_right<24>(noise.even) | offset);
    const Bits odd = to_bits(masters.odd) + (shift_right<24>(noise.odd) | offset);
    noise.advance();
    store_bits(high_halves(even, odd), codes + 2 * i);
    largest = hn::Max(largest, half_magnitudes(as_pair(high_halves(even, odd))));
    return hn::ShiftRight<8>(as_pair(low_halves(even, odd)));
  };
  for_each_block(span, [&](int block, std::ptrdiff_t start) HWY_ATTR {
    prefetch_next_span<DType::bf16>(codes, start);
    prefetch_next_span<DType::e4m3>(remainders, start);
    noise.begin(span.whole_index[block]);
#pragma GCC unroll 1
    for (std::ptrdiff_t i = start; i < start + kStateBlock; i += 2 * kTwinLanes) {
      const Pair first = move_twins(i);
      store_two_pairs_bytes(first, move_twins(i + kTwinLanes), remainders + i);
    }
  });
  return first_lane(max_across_lanes(larger_half(largest))) << 16;
}

HWY_INLINE void write_weights(const PackedSpan& span, const BlockNumbers& scale_codes, float weight_scale) {
  const BlockNumbers fields = mapped(scale_codes, [&](Bits code) HWY_ATTR {
    return least_normal_field(encoding_exponent(splat(weight_scale)) - code);
  });
  const std::uint8_t* const integers = span.master;
  std::uint8_t* const weights = span.weight;
  for_each_block(span, [&](int block, std::ptrdiff_t start) HWY_ATTR {
    prefetch_next_span<DType::e4m3>(weights, start);
    write_integers_weights(integers + 2 * start, scale_codes.of[block], fields.of[block], weight_scale,
                           weights + start);
  });
}

// Takes the new masters from the span's values, and returns the bits of their amax as stored.
HWY_INLINE std::uint32_t store_integers(const PackedSpan& span, NoiseKey key,
                                        const BlockNumbers& scale_codes) {
  const BlockNumbers multipliers = mapped(
      scale_codes, [](Bits code) HWY_ATTR { return to_bits(mul(e8m0_inverse(code), splat(kFixedPoint))); });
  const BlockNumbers units =
      mapped(scale_codes, [](Bits code) HWY_ATTR { return to_bits(e8m0_value(code)); });
  std::uint8_t* const codes = span.master;
  TwinNoise<> noise(key);
  Bits amax = splat_bits(0);
  for_each_block(span, [&](int block, std::ptrdiff_t start) HWY_ATTR {
    const Float multiplier = float_of(multipliers, block);
    noise.begin(span.whole_index[block]);
    Pair largest = splat_pair(0);
#pragma GCC unroll 2
    for (std::ptrdiff_t i = start; i < start + kStateBlock; i += kTwinLanes, noise.advance()) {
      const Twins masters = load_twins(span.values + i);
      const Pair integers = as_pair(high_halves(dithered_integer(mul(masters.even, multiplier), noise.even),
                                                dithered_integer(mul(masters.odd, multiplier), noise.odd)));
      store_pair(integers, codes + 2 * i);
      largest = hn::Max(largest, integer_magnitudes(integers));
    }
    amax = max_bits(amax, to_bits(mul(from_integer(larger_half(largest)), float_of(units, block))));
    if (HWY_UNLIKELY(scale_codes.of[block] == kNanScaleCode)) fill_with_ones(codes + 2 * start);
  });
  return first_lane(max_across_lanes(amax));
}

std::uint32_t move_integers(PackedSpan& span, const UpdateScalars& scalars) {
  const Mover moved(span, scalars);
  const BlockNumbers units = mapped(load_scales(span.master_extra, span.blocks), [](Bits code) HWY_ATTR {
    return to_bits(mul(e8m0_value(code), splat(1 / kFixedPoint)));
  });
  const std::uint8_t* const codes = span.master;
  BlockMaxima maxima(span.blocks);
  for_each_block(span, [&](int block, std::ptrdiff_t start) HWY_ATTR {
    prefetch_next_span<DType::i16>(codes, start);
    const Float unit = float_of(units, block);
    const auto value = [&](Float fixed_point)
                           HWY_ATTR { return mul(from_integer(to_bits(fixed_point)), unit); };
    Bits amax = splat_bits(0);
#pragma GCC unroll 2
    for (std::ptrdiff_t i = start; i < start + kStateBlock; i += kTwinLanes) {
      const Twins old = bf16_twins(load_bits(codes + 2 * i));
      const Twins masters = moved(i, {value(old.even), value(old.odd)});
      store_twins(masters, span.values + i);
      amax = max_bits(amax, twin_amax(masters));
    }
    maxima.set(block, amax);
  });
  const BlockNumbers scale_codes =
      mapped(maxima.reduced(), [](Bits amax) HWY_ATTR { return block_scale_code<DType::i16>(amax); });
  store_scales(scale_codes, span.master_extra, span.blocks);
  const std::uint32_t amax = store_integers(span, scalars.noise, scale_codes);
  if (span.weight != nullptr) write_weights(span, scale_codes, scalars.weight_scale);
  return amax;
}

#endif

PackedMove move_for(Storage master) {
#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0
  if (master == Storage::split_bf16_8) return move_split_bf16;
  if (master == Storage::scaled_i16) return move_integers;
#endif
  return master == Storage::f32 ? move_floats : nullptr;
}
