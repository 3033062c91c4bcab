// The fused kernel that rounds and stores a tile's state and weights. This text is part of fused.cpp.

// A value for each block of a tile. They are computed together, in the first lanes of a vector.
struct alignas(64) PerBlock {
  std::uint32_t of[std::max(kLanes, kTileBlocks)];

  HWY_INLINE void set(Bits bits) { hn::Store(bits, BitsTag(), of); }
  HWY_INLINE Bits bits(int block) const { return splat_bits(of[block]); }
  HWY_INLINE Float value(int block) const { return to_float(bits(block)); }
};

HWY_INLINE Bits amax_of(const FusedTile& tile, int array) {
  return hn::LoadDup128(BitsTag(), tile.amax[array]);
}

struct TwoPairs {
  Pair of[2];
};

struct RunNoise {
  Bits of[4];

  // NOLINTNEXTLINE(modernize-use-equals-default): an implicit one lacks the target's attribute
  HWY_INLINE RunNoise() {}
};

// One array of a tile, stored as encode_dithered defines it.
template <class F>
class ArrayWriter {
 public:
  HWY_INLINE ArrayWriter(const FusedTile& tile, int array)
      : values_(tile.arrays[array].values), codes_(tile.arrays[array].codes) {
    if constexpr (F::kScaled) {
      const Bits amax = amax_of(tile, array);
      scale_codes = block_scale_code<F::kCode>(amax);
      multipliers_.set(to_bits(mul(e8m0_inverse(scale_codes), splat(kHalfAlignment<F::kCode>))));
      // The least normal number, as FP16 in both halves of a lane.
      const Bits floor = splat_bits(0x04000400);
      if constexpr (kRaised) floors_.set(if_above(amax, splat_bits(0), floor, splat_bits(0)));
      std::uint8_t bytes[kLanes];
      store_bytes(scale_codes, bytes);
      if (HWY_LIKELY(tile.blocks == kTileBlocks)) {
        std::memcpy(tile.arrays[array].scales, bytes, kTileBlocks);
      } else {
        for (int block = 0; block < kTileBlocks - 1; ++block) {
          if (block < tile.blocks) tile.arrays[array].scales[block] = bytes[block];
        }
      }
    }
  }

  HWY_INLINE void begin(int block) {
    if constexpr (F::kScaled) {
      multiplier_ = multipliers_.value(block);
      if constexpr (kRaised) floor_ = floors_.bits(block);
    }
  }

  HWY_INLINE void prefetch(std::ptrdiff_t start) const {
    if constexpr (F::kScaled) prefetch_ahead<F::kCode>(codes_, start);
  }

  HWY_INLINE TwoPairs halves(std::ptrdiff_t index, const RunNoise& noise) const {
    if constexpr (!F::kScaled) return {};
    const auto half = [&](int i) HWY_ATTR {
      const Float scaled = mul(load_floats(values_ + index + i * kLanes), multiplier_);
      return to_half_toward_zero(dithered(scaled, dither_for<F::kCode>(noise.of[i])));
    };
    const Half four[] = {half(0), half(1), half(2), half(3)};
    return {raised(join(four[0], four[1])), raised(join(four[2], four[3]))};
  }

  HWY_INLINE void store(std::ptrdiff_t index, TwoPairs halves) const {
    if constexpr (F::kCode == f16) {
      store_pair(halves.of[0], codes_ + 2 * index);
      store_pair(halves.of[1], codes_ + 2 * (index + kPairLanes));
    } else if constexpr (F::kScaled) {
      store_two_pairs_bytes(bytes(halves.of[0]), bytes(halves.of[1]), codes_ + index);
    }
  }

  Bits scale_codes = splat_bits(0);

 private:
  static constexpr bool kRaised = F::kFloor == Floor::raised;

  HWY_INLINE Pair raised(Pair halves) const {
    if constexpr (!kRaised) return halves;
    const hn::RebindToSigned<PairTag> tag;
    return hn::BitCast(PairTag(), hn::Max(hn::BitCast(tag, halves), hn::BitCast(tag, floor_)));
  }

  static HWY_INLINE Pair bytes(Pair halves) {
    return F::kCode == e4m3 ? e4m3_of_halves(halves) : hn::ShiftRight<7>(halves);
  }

  const float* values_;
  std::uint8_t* codes_;
  PerBlock multipliers_;
  PerBlock floors_;
  Float multiplier_ = splat(0);
  Bits floor_ = splat_bits(0);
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
template <class Master, bool WritesWeight>
HWY_INLINE bool is_ordinary(const FusedTile& tile, float weight_scale) {
  const Bits masters = amax_of(tile, 0);
  const Bits largest = hn::Max(masters, hn::Max(amax_of(tile, 1), amax_of(tile, 2)));
  auto unusual = hn::Gt(largest, to_bits(splat(0x1p100F)));
  if constexpr (Master::kScaled)
    unusual = hn::Or(unusual, hn::Lt(masters - splat_bits(1), to_bits(splat(0x1p-85F))));  // a zero wraps
  if constexpr (WritesWeight) {
    unusual =
        hn::Or(unusual, hn::Gt(to_bits(mul(to_float(masters), splat(weight_scale))), to_bits(splat(448))));
  }
  return hn::AllFalse(BitsTag(), unusual) && (!WritesWeight || weight_scale <= 0x1p90F);
}

template <class Master, class M, class V, bool WritesWeight>
bool commit(const FusedTile& tile, const UpdateScalars& scalars, LaneMaxima& master_amax) {
  if (!is_ordinary<Master, WritesWeight>(tile, scalars.weight_scale)) return false;
  ArrayWriter<Master> master(tile, 0);
  ArrayWriter<M> m(tile, 1);
  ArrayWriter<V> v(tile, 2);
  PerBlock master_scales;
  master_scales.set(shift_left<23>(master.scale_codes));
  PerBlock last_subnormals;
  const Bits exponent = encoding_exponent(splat(scalars.weight_scale));
  last_subnormals.set(last_subnormal_after(exponent - master.scale_codes));

  const NoiseKey key = scalars.noise;
  std::uint8_t* const weights = tile.weight;
  const std::uint8_t* const master_codes = tile.arrays[0].codes;
  Bits tile_amax = hn::Load(BitsTag(), master_amax.bits);

  for (int block = 0; block < tile.blocks; ++block) {
    const std::ptrdiff_t start = block * kStateBlock;
    master.prefetch(start);
    v.prefetch(start);
    if constexpr (WritesWeight) prefetch_ahead<e4m3>(weights, start);
    master.begin(block);
    m.begin(block);
    v.begin(block);
    NoiseSequence sequence(key, tile.whole_index[block]);
#pragma GCC unroll 1
    for (int offset = 0; offset < kStateBlock; offset += kRunLanes) {
      const std::ptrdiff_t index = start + offset;
      RunNoise noise;
#pragma GCC unroll 4
      for (Bits& lanes : noise.of) lanes = sequence.next();
      const TwoPairs masters = master.halves(index, noise);
      const TwoPairs momenta = m.halves(index, noise);
      const TwoPairs variances = v.halves(index, noise);
      master.store(index, masters);
      m.store(index, momenta);
      v.store(index, variances);
    }
    if constexpr (Master::kScaled) {
      const std::uint8_t* const stored = master_codes + 2 * start;
      const Float scale = master_scales.value(block);
      tile_amax = max_bits(tile_amax, to_bits(mul(folded_maxima(half_maxima<kStateBlock>(stored)), scale)));
      if constexpr (WritesWeight) {
        write_weights(stored, scale, last_subnormals.of[block], scalars.weight_scale, weights + start);
      }
    }
  }
  hn::Store(tile_amax, BitsTag(), master_amax.bits);
  return true;
}
