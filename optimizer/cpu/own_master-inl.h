// The fused kernel that stores a weight which is its own master. This text is part of fused.cpp.

// Rounds as encode_stochastic defines it. The weight's scale is a power of two far from fp32's limits, so a
// normal number can be rounded without being scaled.
template <DType Type>
class WeightRounder {
 public:
  HWY_INLINE explicit WeightRounder(const FusedTile& tile)
      : tile_(tile),
        codes_(tile.arrays[kMaster].codes),
        values_(tile.arrays[kMaster].values),
        key_(tile.scalars.noise),
        noise_(key_, 0),
        scale_(tile.scalars.weight_scale),
        least_(to_bits(splat(kLeastNormal / scale_))),
        most_(to_bits(splat(Code::kMax / scale_))),
        bias_(
            splat_pair((scalar::to_bits(kLeastNormal / scale_) >> Code::kDropped) - (1 << Code::kMantissa))),
        amax_(hn::Load(BitsTag(), tile.master_amax)) {}

  HWY_INLINE void begin(int block) { noise_ = {key_, tile_.whole_index[block]}; }

  // Returns what was stored.
  HWY_INLINE Run<Float> store(std::ptrdiff_t index) {
    const Run<Float> run =
        run_of([&](int k) FP8OPT_INLINED { return load_floats(values_ + index + k * kLanes); });
    const bool is_normal = measure(run);
    const Run<Bits> sums = run_of([&](int k) FP8OPT_INLINED {
      return to_bits(run.of[k]) + shift_right<32 - Code::kDropped>(scrambled(noise_.next()));
    });
    if (HWY_UNLIKELY(!is_normal)) return store_slowly(index);
    if constexpr (Type == bf16) {
      store_upper_halves(sums, codes_, index);
    } else {
      // The minimum moves a negative number's five sign bits to bit 7, as in e4m3_of_halves.
      const auto code = [&](Pair floats) FP8OPT_INLINED {
        return hn::Min(floats - bias_, (floats - bias_) ^ splat_pair(0xF880));
      };
      store_short_floats(sums.of, code, codes_ + index);
    }
    return run_of([&](int k)
                      FP8OPT_INLINED { return to_float(sums.of[k] & splat_bits(~0U << Code::kDropped)); });
  }

  HWY_INLINE Bits amax() const { return amax_; }

 private:
  using Code = Minifloat<Type>;
  static_assert(Type == bf16 || Type == e4m3);
  static constexpr float kLeastNormal = Type == bf16 ? 0x1p-126F : 0x1p-6F;

  // Raises the amax, and returns whether all of a run are normal numbers of the format. bf16 has no scale to
  // follow the amax, and its subnormals are fp32's.
  HWY_INLINE bool measure(const Run<Float>& run) {
    const Run<Bits> sizes = run_of([&](int k) FP8OPT_INLINED { return magnitude_bits(run.of[k]); });
    const Bits largest = max_bits(max_bits(sizes.of[0], sizes.of[1]), max_bits(sizes.of[2], sizes.of[3]));
    auto outside = hn::Gt(to_signed(largest), to_signed(most_));
    if constexpr (Type != bf16) {
      amax_ = max_bits(amax_, largest);
      const Bits smallest = min_bits(min_bits(sizes.of[0], sizes.of[1]), min_bits(sizes.of[2], sizes.of[3]));
      outside = hn::Or(outside, hn::Lt(to_signed(smallest), to_signed(least_)));
    }
    return hn::AllFalse(SignedTag(), outside);
  }

  HWY_INLINE Run<Float> store_slowly(std::ptrdiff_t index) const {
    alignas(64) float stored[kRunLanes];
    NoiseSequence noise(key_, tile_.whole_index[index / kStateBlock] + index % kStateBlock);
#pragma GCC unroll 1
    for (std::ptrdiff_t i = index; i < index + kRunLanes; i += kLanes) {
      store_codes<Type>(encode_stochastic<Type>(load_floats(values_ + i), splat(scale_), noise.next()),
                        codes_, i);
      store_floats(mul(load_values<Type>(codes_, i), splat(1 / scale_)), stored + (i - index));
    }
    return run_of([&](int k) FP8OPT_INLINED { return load_floats(stored + k * kLanes); });
  }

  const FusedTile& tile_;
  std::uint8_t* codes_;
  const float* values_;
  NoiseKey key_;
  NoiseSequence noise_;
  float scale_;
  Bits least_;
  Bits most_;
  Pair bias_;
  Bits amax_;
};

// The feedback takes the roots that advance_moments left.
template <DType Type, bool FeedsBack>
__attribute__((flatten)) void store_own_master(FusedTile& tile) {
  const int blocks = tile.blocks;
  const RuleStep<Number> step = step_in_lanes<Number>(tile.scalars.step);
  const ErrorFeedback feedback{tile.scalars.feedback_gain};
  const float* const ideal = tile.arrays[kMaster].values;
  const float* const m = tile.arrays[1].values;
  const float* const roots = tile.roots;
  BlockMaxima maxima(blocks);
  Pending momenta(tile.arrays[1], maxima);
  WeightRounder<Type> rounder(tile);
  for (int block = 0; block < blocks; ++block) {
    rounder.begin(block);
    momenta.begin(block);
    for_each_run(block, [&](auto index) FP8OPT_INLINED {
      const Run<Float> stored = rounder.store(index);
#pragma GCC unroll 4
      for (int k = 0; FeedsBack && k < 4; ++k) {
        const std::ptrdiff_t i = index + k * kLanes;
        Number momentum = number_at(m + i);
        feedback.pay_back(step, number(sub(load_floats(ideal + i), stored.of[k])), number_at(roots + i),
                          momentum);
        momenta.keep(i, floats(momentum));
      }
    });
    momenta.end(block);
  }
  if constexpr (FeedsBack) momenta.finish();
  hn::Store(rounder.amax(), BitsTag(), tile.master_amax);
}
