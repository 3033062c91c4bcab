// The fused kernel that rounds and stores the arrays with block scales. This text is part of fused.cpp.

template <DType Code>
HWY_INLINE BlockNumbers scale_codes(const TileArray& array) {
  return mapped(array.amax, [](Bits amax) FP8OPT_INLINED { return block_scale_code<Code>(amax); });
}

// What an array's blocks need besides their values.
template <class F>
struct BlockFactors {
  // Such a code is never subnormal, so it is the top of the float itself, less a bias.
  static constexpr bool kIsShortFloat = F::kFloor == Floor::raised && F::kBytes == 1;

  BlockNumbers scaling;  // a multiplier, or that bias in both halves of a lane
  BlockNumbers floors;   // the least normal number, likewise

  HWY_INLINE explicit BlockFactors(const TileArray& array) {
    if constexpr (!F::kScaled) return;
    scaling = mapped(array.amax, [](Bits amax) FP8OPT_INLINED {
      const Bits code = block_scale_code<F::kCode>(amax);
      constexpr float kAlignment = F::kCode == i16 ? kFixedPoint : kHalfAlignment<F::kCode>;
      if constexpr (!kIsShortFloat) return to_bits(mul(e8m0_inverse(code), splat(kAlignment)));
      const Bits bias = shift_left<3>(code - splat_bits(15));
      return bias | shift_left<16>(bias);
    });
    if constexpr (F::kFloor != Floor::raised) return;
    floors = mapped(array.amax, [](Bits amax) FP8OPT_INLINED {
      return if_above(amax, splat_bits(0), splat_bits(kIsShortFloat ? 0x00080008 : 0x04000400),
                      splat_bits(0));
    });
  }
};

// One array of a tile, stored as stochastic_in_block defines it. For fp32 it does nothing.
template <class F>
class ArrayWriter {
 public:
  HWY_INLINE ArrayWriter(const TileArray& array, int blocks, const BlockFactors<F>& factors)
      : values_(array.values),
        codes_(array.codes),
        factors_(factors),
        scaling_(splat_bits(0)),
        floor_(splat_pair(0)) {
    if constexpr (F::kScaled) store_scales(scale_codes<F::kCode>(array), array.scales, blocks);
  }

  HWY_INLINE void begin(int block) {
    if constexpr (F::kScaled) {
      prefetch_ahead<F::kCode>(codes_, block * kStateBlock);
      scaling_ = bits_of(factors_.scaling, block);
    }
    if constexpr (F::kFloor == Floor::raised) floor_ = as_pair(bits_of(factors_.floors, block));
  }

  HWY_INLINE void store(std::ptrdiff_t index, const Run<Bits>& noise) const requires(F::kCode == i16) {
    const auto integer = [&](int k) FP8OPT_INLINED {
      return dithered_integer(mul(load_floats(values_ + index + k * kLanes), to_float(scaling_)),
                              noise.of[k]);
    };
    store_upper_halves(run_of(integer), codes_, index);
  }

  HWY_INLINE void store(std::ptrdiff_t index, const Run<Bits>& noise) const requires(F::kCode != i16) {
    const auto value = [&](int k) FP8OPT_INLINED {
      const Float x = load_floats(values_ + index + k * kLanes);
      return dithered(kIsShortFloat ? x : mul(x, to_float(scaling_)), dither_for<F::kCode>(noise.of[k]));
    };
    const auto halves = [&](int k) FP8OPT_INLINED {
      const Half first = to_half_toward_zero(value(k));
      const Pair pair = join(first, to_half_toward_zero(value(k + 1)));
      return F::kFloor == Floor::raised ? signed_max(pair, floor_) : pair;
    };
    if constexpr (kIsShortFloat) {
      const auto code = [&](Pair floats)
                            FP8OPT_INLINED { return signed_max(floats - as_pair(scaling_), floor_); };
      store_short_floats(run_of([&](int k) FP8OPT_INLINED { return to_bits(value(k)); }).of, code,
                         codes_ + index);
    } else if constexpr (F::kCode == e4m3) {
      const Pair first = e4m3_of_halves(halves(0));
      store_two_pairs_bytes(first, e4m3_of_halves(halves(2)), codes_ + index);
    } else {
      store_pair(halves(0), codes_ + 2 * index);
      store_pair(halves(2), codes_ + 2 * (index + kPairLanes));
    }
  }

 private:
  static constexpr bool kIsShortFloat = BlockFactors<F>::kIsShortFloat;

  const float* values_;
  std::uint8_t* codes_;
  const BlockFactors<F>& factors_;
  Bits scaling_;
  Pair floor_;
};

// The weights of a block of stored masters.
HWY_INLINE void write_weights(const std::uint8_t* masters, Float master_scale, std::uint32_t last_subnormal,
                              float weight_scale, std::uint8_t* weights) {
  cast_halves_to_e4m3<kStateBlock>(masters, last_subnormal, weights, [&](int begin, int end) HWY_ATTR {
    for (int i = begin; i < end; i += kLanes) {
      const Float scaled = mul(mul(load_values<f16>(masters, i), master_scale), splat(weight_scale));
      store_bytes(with_sign<e4m3>(round_nearest<e4m3>(magnitude_bits(scaled)), scaled), weights + i);
    }
  });
}

// Huge and non-finite values need the general code. So do masters that would saturate their weights, and
// those so small that their block's scale does not lift them out of FP16's subnormals.
template <class Master, class M, class V, bool WritesWeight>
HWY_INLINE bool is_ordinary(const FusedTile& tile) {
  const float weight_scale = tile.scalars.weight_scale;
  for (int first = 0; first < kTileBlocks; first += kLanes) {
    const auto amax_of = [&](int array, bool is_stored) FP8OPT_INLINED {
      return is_stored ? load_bits(tile.arrays[array].amax.of + first) : splat_bits(0);
    };
    const Bits masters = amax_of(kMaster, Master::kScaled);
    const Bits moments = hn::Max(amax_of(tile.momentum, M::kScaled), amax_of(tile.variance, V::kScaled));
    auto unusual = hn::Gt(hn::Max(masters, moments), to_bits(splat(0x1p100F)));
    if constexpr (Master::kScaled)
      unusual = hn::Or(unusual, hn::Lt(masters - splat_bits(1), to_bits(splat(0x1p-85F))));  // a zero wraps
    if constexpr (WritesWeight) {
      unusual =
          hn::Or(unusual, hn::Gt(to_bits(mul(to_float(masters), splat(weight_scale))), to_bits(splat(448))));
    }
    if (!hn::AllFalse(BitsTag(), unusual)) return false;
  }
  return !WritesWeight || weight_scale <= 0x1p90F;
}

// One loop for all arrays shares their noise, and keeps more of a processor's ports busy.
template <class Master, class M, class V, bool WritesWeight>
bool commit(FusedTile& tile) {
  if (!is_ordinary<Master, M, V, WritesWeight>(tile)) return false;
  const int blocks = tile.blocks;
  const TileArray& masters = tile.arrays[kMaster];
  const BlockFactors<V> v_factors(tile.arrays[tile.variance]);
  const BlockFactors<M> m_factors(tile.arrays[tile.momentum]);
  const BlockFactors<Master> master_factors(masters);
  ArrayWriter<V> v(tile.arrays[tile.variance], blocks, v_factors);
  ArrayWriter<M> m(tile.arrays[tile.momentum], blocks, m_factors);
  ArrayWriter<Master> master(masters, blocks, master_factors);

  const float weight_scale = tile.scalars.weight_scale;
  constexpr bool kIsInteger = Master::kCode == i16;
  BlockNumbers master_scales;
  BlockNumbers subnormal_limits;
  if constexpr (Master::kScaled) {
    const BlockNumbers codes = scale_codes<Master::kCode>(masters);
    master_scales = mapped(codes, [](Bits code) FP8OPT_INLINED { return shift_left<23>(code); });
    subnormal_limits = mapped(codes, [&](Bits code) FP8OPT_INLINED {
      const Bits binades = encoding_exponent(splat(weight_scale)) - code;
      return kIsInteger ? least_normal_field(binades) : last_subnormal_after(binades);
    });
  }

  const NoiseKey key = tile.scalars.noise;
  const std::uint8_t* const master_codes = masters.codes;
  std::uint8_t* const weights = tile.weight;
  Bits amax = hn::Load(BitsTag(), tile.master_amax);
  for (int block = 0; block < blocks; ++block) {
    master.begin(block);
    m.begin(block);
    v.begin(block);
    NoiseSequence sequence(key, tile.whole_index[block]);
    for_each_run(block, [&](auto index) FP8OPT_INLINED {
      const Run<Bits> noise = run_of([&](int /*k*/) FP8OPT_INLINED { return sequence.next(); });
      if constexpr (Master::kScaled) master.store(index, noise);
      if constexpr (V::kScaled) v.store(index, noise);
      if constexpr (M::kScaled) m.store(index, noise);
    });
    if constexpr (Master::kScaled) {
      const std::ptrdiff_t start = block * kStateBlock;
      const std::uint8_t* const stored = master_codes + 2 * start;
      const Float scale = float_of(master_scales, block);
      const Float largest = kIsInteger ? from_integer(larger_half(integer_maxima<kStateBlock>(stored)))
                                       : folded_maxima(half_maxima<kStateBlock>(stored));
      amax = max_bits(amax, to_bits(mul(largest, scale)));
      if constexpr (WritesWeight) prefetch_ahead<e4m3>(weights, start);
      if constexpr (WritesWeight && kIsInteger) {
        write_integers_weights(stored, master_scales.of[block] >> 23, subnormal_limits.of[block],
                               weight_scale, weights + start);
      } else if constexpr (WritesWeight) {
        write_weights(stored, scale, subnormal_limits.of[block], weight_scale, weights + start);
      }
    }
  }
  hn::Store(amax, BitsTag(), tile.master_amax);
  return true;
}
