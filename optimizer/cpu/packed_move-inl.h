// From the directions to the new words, masters and weights. This text is part of packed_kernels.cpp.
//
// A class for each storage of the master has begin(block), move(index, movements, noise), end(block) and
// finish().

template <class Master>
std::uint32_t move(PackedSpan& span, const UpdateScalars& scalars) {
  const PackedStep packed = scalars.packed;
  const int blocks = span.blocks;
  const BlockNumbers inverse_units =
      mapped(span.direction_codes, [](Bits code) HWY_ATTR { return to_bits(e8m0_inverse(code)); });
  const BlockNumbers paybacks =
      mapped(span.direction_codes, [&](Bits code) HWY_ATTR { return to_bits(payback_unit(packed, code)); });
  std::uint8_t* const words = span.words;
  Master master(span, scalars);
  TwinNoise noise(scalars.noise);
  for (int block = 0; block < blocks; ++block) {
    const std::ptrdiff_t start = block * kStateBlock;
    const Float inverse_unit = float_of(inverse_units, block);
    const Float payback = float_of(paybacks, block);
    noise.begin(span.whole_index[block]);
    master.begin(block);
#pragma GCC unroll 2
    for (std::ptrdiff_t i = start; i < start + kStateBlock; i += kTwinLanes, noise.advance()) {
      const Twins directions = load_twins(span.directions + i);
      const Twins counts{anchored_count(directions.even, inverse_unit, direction_dither(noise.even)),
                         anchored_count(directions.odd, inverse_unit, direction_dither(noise.odd))};
      store_bits(with_counts(load_bits(words + 2 * i), counts), words + 2 * i);
      master.move(i,
                  {packed_movement(packed, directions.even, counts.even, payback),
                   packed_movement(packed, directions.odd, counts.odd, payback)},
                  noise);
    }
    master.end(block);
    if (HWY_UNLIKELY(span.direction_codes.of[block] == kNanScaleCode))
      std::memset(words + 2 * start, 0xFF, std::size_t{2} * kStateBlock);
  }
  return master.finish();
}

class MasterBase {
 public:
  HWY_INLINE MasterBase(const PackedSpan& span, const UpdateScalars& scalars)
      : codes_(span.master), lr_(scalars.step.lr), weight_decay_(span.weight_decay) {}

  HWY_INLINE void end(int /*block*/) {}

 protected:
  HWY_INLINE Twins moved(Twins masters, Twins movements) const {
    return {move_master(masters.even, movements.even, lr_, weight_decay_),
            move_master(masters.odd, movements.odd, lr_, weight_decay_)};
  }

  std::uint8_t* codes_;

 private:
  float lr_;
  float weight_decay_;
};

// Its result says nothing, since floats hold whatever they are given.
class FloatMaster : public MasterBase {
 public:
  HWY_INLINE FloatMaster(const PackedSpan& span, const UpdateScalars& scalars) : MasterBase(span, scalars) {}

  HWY_INLINE void begin(int block) const { prefetch_ahead<DType::f32>(codes_, block * kStateBlock); }

  HWY_INLINE void move(std::ptrdiff_t index, Twins movements, const TwinNoise& /*noise*/) const {
    const Twins masters = moved(load_grads<DType::f32>(codes_, index), movements);
    store_interleaved(masters.even, masters.odd, codes_ + 4 * index);
  }

  static std::uint32_t finish() { return 0; }
};

#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0

HWY_INLINE Bits as_bits(Pair pair) { return hn::BitCast(BitsTag(), pair); }
HWY_INLINE Pair as_pair(Bits bits) { return hn::BitCast(PairTag(), bits); }

// The low halves of two lanes, side by side.
HWY_INLINE Bits low_halves(Bits low, Bits high) {
  return as_bits(hn::OddEven(as_pair(shift_left<16>(high)), as_pair(low)));
}

// As split_master and join_master, but a NaN keeps its payload.
class SplitBf16Master : public MasterBase {
 public:
  HWY_INLINE SplitBf16Master(const PackedSpan& span, const UpdateScalars& scalars)
      : MasterBase(span, scalars), remainders_(span.master_extra) {}

  HWY_INLINE void begin(int block) const {
    prefetch_ahead<DType::bf16>(codes_, block * kStateBlock);
    prefetch_ahead<DType::e4m3>(remainders_, block * kStateBlock);
  }

  HWY_INLINE void move(std::ptrdiff_t index, Twins movements, const TwinNoise& noise) {
    const Bits offset = splat_bits(0x8000);
    const Bits weights = load_bits(codes_ + 2 * index);
    const Pair bytes =
        hn::PromoteTo(PairTag(), hn::LoadU(hn::Rebind<std::uint8_t, PairTag>(), remainders_ + index));
    const Bits remainders = as_bits(shift_left<8>(bytes));
    const Twins masters = moved({to_float(low_halves(remainders, weights) - offset),
                                 to_float(high_halves(remainders, weights) - offset)},
                                movements);
    const Bits even = to_bits(masters.even) + (shift_right<24>(noise.even) | offset);
    const Bits odd = to_bits(masters.odd) + (shift_right<24>(noise.odd) | offset);
    const Bits new_weights = high_halves(even, odd);
    store_bits(new_weights, codes_ + 2 * index);
    store_pair_bytes(hn::ShiftRight<8>(as_pair(low_halves(even, odd))), remainders_ + index);
    largest_ = hn::Max(largest_, half_magnitudes(as_pair(new_weights)));
  }

  HWY_INLINE std::uint32_t finish() const {
    return first_lane(max_across_lanes(max_bits(as_bits(largest_), shift_left<16>(as_bits(largest_)))));
  }

 private:
  std::uint8_t* remainders_;
  Pair largest_ = splat_pair(0);
};

HWY_INLINE Float from_integer(Bits integer) { return hn::ConvertTo(FloatTag(), to_signed(integer)); }

// The E4M3 codes of i16 codes times `factor`, which is at most 2^20. Adding 2^20 times its binade rounds a
// value, as in round_nearest, and the sum's exponent then tells that binade.
HWY_INLINE Pair e4m3_of_integers(Pair integers, Pair magnitudes, Float factor) {
  const auto code = [&](Bits magnitude) HWY_ATTR {
    const Float value = mul(from_integer(magnitude), factor);
    const Bits binade = max_bits(to_bits(value) & splat_bits(kInfinityBits), to_bits(splat(0x1p-6F)));
    const Bits sum = to_bits(mul_add(to_float(binade), splat(0x1p20F), value));
    return sum + shift_right<20>(sum);
  };
  const Bits both = as_bits(magnitudes);
  const Pair biased = as_pair(low_halves(code(both & splat_bits(0xFFFF)), code(shift_right<16>(both))));
  const Pair saturated = hn::Min(biased - splat_pair((127 - 6 + 20) << 3), splat_pair(0x7E));
  return saturated | (hn::ShiftRight<8>(integers) & splat_pair(0x80));
}

// The new masters wait in the span's scratch for their scales.
class IntegerMaster : public MasterBase {
 public:
  HWY_INLINE IntegerMaster(PackedSpan& span, const UpdateScalars& scalars)
      : MasterBase(span, scalars),
        span_(span),
        scalars_(scalars),
        units_(mapped(load_scales(span.master_extra, span.blocks),
                      [](Bits code)
                          HWY_ATTR { return to_bits(mul(e8m0_value(code), splat(1 / kFixedPoint))); })),
        maxima_(span.blocks) {}

  HWY_INLINE void begin(int block) {
    prefetch_ahead<DType::i16>(codes_, block * kStateBlock);
    unit_ = float_of(units_, block);
    amax_ = splat_bits(0);
  }

  HWY_INLINE void move(std::ptrdiff_t index, Twins movements, const TwinNoise& /*noise*/) {
    const Twins fixed = bf16_twins(load_bits(codes_ + 2 * index));
    const auto value = [&](Float bits) HWY_ATTR { return mul(from_integer(to_bits(bits)), unit_); };
    const Twins masters = moved({value(fixed.even), value(fixed.odd)}, movements);
    store_twins(masters, span_.scratch + index);
    amax_ = max_bits(amax_, max_bits(magnitude_bits(masters.even), magnitude_bits(masters.odd)));
  }

  HWY_INLINE void end(int block) { maxima_.lanes[block] = amax_; }

  HWY_INLINE std::uint32_t finish() const { return span_.weight != nullptr ? store<true>() : store<false>(); }

 private:
  template <bool WritesWeight>
  HWY_INLINE std::uint32_t store() const {
    const BlockNumbers scale_codes = for_all_blocks(
        [&](int first) HWY_ATTR { return block_scale_code<DType::i16>(maxima_.reduced(first)); });
    store_scales(scale_codes, span_.master_extra, span_.blocks);
    const BlockNumbers multipliers = mapped(
        scale_codes, [](Bits code) HWY_ATTR { return to_bits(mul(e8m0_inverse(code), splat(kFixedPoint))); });
    const BlockNumbers units =
        mapped(scale_codes, [](Bits code) HWY_ATTR { return to_bits(e8m0_value(code)); });
    const BlockNumbers factors = mapped(units, [&](Bits unit) HWY_ATTR {
      return min_bits(to_bits(mul(to_float(unit), splat(scalars_.weight_scale))), to_bits(splat(0x1p20F)));
    });
    const float* const masters = span_.scratch;
    std::uint8_t* const weights = span_.weight;
    TwinNoise noise(scalars_.noise);
    Bits amax = splat_bits(0);
    for (int block = 0; block < span_.blocks; ++block) {
      const std::ptrdiff_t start = block * kStateBlock;
      if constexpr (WritesWeight) prefetch_ahead<DType::e4m3>(weights, start);
      const Float multiplier = float_of(multipliers, block);
      const Float factor = float_of(factors, block);
      noise.begin(span_.whole_index[block]);
      Pair largest = splat_pair(0);
#pragma GCC unroll 2
      for (std::ptrdiff_t i = start; i < start + kStateBlock; i += kTwinLanes, noise.advance()) {
        const Twins values = load_twins(masters + i);
        const Pair integers = as_pair(high_halves(dithered_integer(mul(values.even, multiplier), noise.even),
                                                  dithered_integer(mul(values.odd, multiplier), noise.odd)));
        store_pair(integers, codes_ + 2 * i);
        const Pair magnitudes =
            hn::BitCast(PairTag(), hn::Abs(hn::BitCast(hn::RebindToSigned<PairTag>(), integers)));
        largest = hn::Max(largest, magnitudes);
        if constexpr (WritesWeight)
          store_pair_bytes(e4m3_of_integers(integers, magnitudes, factor), weights + i);
      }
      if (HWY_UNLIKELY(scale_codes.of[block] == kNanScaleCode))
        std::memset(codes_ + 2 * start, 0xFF, std::size_t{2} * kStateBlock);
      const Bits both = as_bits(largest);
      const Float folded = from_integer(max_bits(both & splat_bits(0xFFFF), shift_right<16>(both)));
      amax = max_bits(amax, to_bits(mul(folded, float_of(units, block))));
    }
    return first_lane(max_across_lanes(amax));
  }

  PackedSpan& span_;
  const UpdateScalars& scalars_;
  BlockNumbers units_;  // of the old codes, in their fixed point
  BlockMaxima maxima_;
  Float unit_ = splat(0);
  Bits amax_ = splat_bits(0);
};

#endif

PackedMove move_for(Storage master) {
#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0
  if (master == Storage::split_bf16_8) return move<SplitBf16Master>;
  if (master == Storage::scaled_i16) return move<IntegerMaster>;
#endif
  return master == Storage::f32 ? move<FloatMaster> : nullptr;
}
