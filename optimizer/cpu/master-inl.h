// What becomes of the new masters, straight from the registers. This text is part of fused.cpp.
//
// A writer has begin(block), store(index, run), end(block) and finish(). A run with an unusual value
// goes through the codecs, so no writer declines a tile.

// The loop stays rolled, since it is seldom taken.
template <class Body>
HWY_INLINE void one_at_a_time(const Run<Float>& run, std::ptrdiff_t index, const Body& body) {
  alignas(64) float values[kRunLanes];
  store_run(run, values);
#pragma GCC unroll 1
  for (int lane = 0; lane < kRunLanes; lane += kLanes) body(load_floats(values + lane), index + lane);
}

// Infinities of both signs also make a sum NaN, which does no harm.
HWY_INLINE bool may_have_nan(const Run<Float>& run) {
  return !hn::AllFalse(FloatTag(), hn::IsNaN(add(add(run.of[0], run.of[1]), add(run.of[2], run.of[3]))));
}

HWY_INLINE void store_upper_halves(const Run<Bits>& run, std::uint8_t* codes, std::ptrdiff_t index) {
  store_pair(join_upper(run.of[0], run.of[1]), codes + 2 * index);
  store_pair(join_upper(run.of[2], run.of[3]), codes + 2 * (index + kPairLanes));
}

struct NoHooks {
  HWY_INLINE void begin(int /*block*/) {}
  HWY_INLINE void end(int /*block*/) {}
  HWY_INLINE void finish() {}
};

// Keeps values that have block scales, and finds their amax, for the commit kernel.
class Pending {
 public:
  HWY_INLINE Pending(TileArray& array, BlockMaxima& maxima)
      : array_(array), maxima_(maxima), values_(array.values), amax_(splat_bits(0)) {}

  HWY_INLINE void begin(int /*block*/) { amax_ = splat_bits(0); }
  HWY_INLINE void keep(std::ptrdiff_t index, Float value) {
    store_floats(value, values_ + index);
    amax_ = max_bits(amax_, magnitude_bits(value));
  }
  HWY_INLINE void end(int block) { maxima_.set(block, amax_); }
  HWY_INLINE void finish() { array_.amax = maxima_.reduced(); }

 private:
  TileArray& array_;
  BlockMaxima& maxima_;
  float* values_;
  Bits amax_;
};

class ScaledWriter : public Pending {
 public:
  HWY_INLINE ScaledWriter(FusedTile& tile, BlockMaxima& maxima) : Pending(tile.arrays[kMaster], maxima) {}

  HWY_INLINE void store(std::ptrdiff_t index, const Run<Float>& run) {
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) keep(index + k * kLanes, run.of[k]);
  }
};

// An fp32 master, or the values of one that a later stage stores.
class FloatWriter : public NoHooks {
 public:
  HWY_INLINE FloatWriter(FusedTile& tile, BlockMaxima& /*maxima*/) : values_(tile.arrays[kMaster].values) {}

  HWY_INLINE void store(std::ptrdiff_t index, const Run<Float>& run) const {
    store_run(run, values_ + index);
  }

 private:
  float* values_;
};

// An fp32 master, and the nearest bf16 weight.
class FloatAndWeightWriter : public FloatWriter {
 public:
  HWY_INLINE FloatAndWeightWriter(FusedTile& tile, BlockMaxima& maxima)
      : FloatWriter(tile, maxima), weights_(tile.weight) {}

  HWY_INLINE void store(std::ptrdiff_t index, const Run<Float>& run) const {
    FloatWriter::store(index, run);
    prefetch_run<PlainForm<bf16>>(weights_, index);
    if (HWY_UNLIKELY(may_have_nan(run))) {
      one_at_a_time(run, index, [&](Float x, std::ptrdiff_t i) FP8OPT_INLINED {
        store_codes<bf16>(encode_nearest<bf16>(x, splat(1)), weights_, i);
      });
      return;
    }
    const auto rounded = [&](int k) FP8OPT_INLINED {
      const Bits bits = to_bits(run.of[k]);
      return bits + splat_bits(0x7FFF) + (shift_right<16>(bits) & splat_bits(1));  // as in encode_nearest
    };
    store_upper_halves(run_of(rounded), weights_, index);
  }

 private:
  std::uint8_t* weights_;
};

// A bf16 weight and its remainder.
template <class F>
class SplitWriter : public NoHooks {
 public:
  HWY_INLINE SplitWriter(FusedTile& tile, BlockMaxima& /*maxima*/)
      : tile_(tile),
        codes_(tile.arrays[kMaster].codes),
        remainders_(tile.arrays[kMaster].remainders),
        key_(tile.scalars.noise),
        noise_(key_, 0) {}

  HWY_INLINE void begin(int block) { noise_ = {key_, tile_.whole_index[block]}; }

  HWY_INLINE void store(std::ptrdiff_t index, const Run<Float>& run) {
    const Run<Bits> both =
        run_of([&](int k) FP8OPT_INLINED { return bf16_and_remainder<F, true>(run.of[k], noise_.next()); });
    if (HWY_UNLIKELY(may_have_nan(run))) return store_slowly(index, run);
    store_upper_halves(both, codes_, index);
    const Pair first = join_lower(both.of[0], both.of[1]);
    const Pair second = join_lower(both.of[2], both.of[3]);
    if constexpr (F::kRemainderBytes == 2) {
      store_pair(first, remainders_ + 2 * index);
      store_pair(second, remainders_ + 2 * (index + kPairLanes));
    } else {
      store_two_pairs_bytes(hn::ShiftRight<8>(first), hn::ShiftRight<8>(second), remainders_ + index);
    }
  }

 private:
  HWY_INLINE void store_slowly(std::ptrdiff_t index, const Run<Float>& run) const {
    NoiseSequence noise(key_, tile_.whole_index[index / kStateBlock] + index % kStateBlock);
    one_at_a_time(run, index, [&](Float x, std::ptrdiff_t i) FP8OPT_INLINED {
      const SplitMaster split = split_master<F>(x, noise.next());
      store_codes<bf16>(split.code, codes_, i);
      store_codes<F::kRemainderBytes == 2 ? bf16 : e4m3>(split.remainder, remainders_, i);
    });
  }

  const FusedTile& tile_;
  std::uint8_t* codes_;
  std::uint8_t* remainders_;
  NoiseKey key_;
  NoiseSequence noise_;
};
