// The fused kernels that decode a tile, apply AdamW and find the new amax. This text is part of fused.cpp.

// Vectors still to be reduced, in the order of FusedTile::amax. Reducing all together keeps each one full.
struct BlockMaxima {
  Bits lanes[4 * kTileBlocks];

  // NOLINTNEXTLINE(modernize-use-equals-default): an implicit one lacks the target's attribute
  HWY_INLINE BlockMaxima() {}

  template <int Count>
  HWY_INLINE Bits reduced(int first) const {
    if constexpr (Count == 1) {
      return lanes[first];
    } else {
      const Bits low = reduced<Count / 2>(first);
      const bool high_is_padding = first + Count / 2 >= kFusedArrays * kTileBlocks;
      return max_of_neighbours(low, high_is_padding ? low : reduced<Count / 2>(first + Count / 2));
    }
  }

  HWY_INLINE void finish(FusedTile& tile) {
    for (int block = tile.blocks; block < kTileBlocks; ++block) {
      for (int array = 0; array < kFusedArrays; ++array) lanes[array * kTileBlocks + block] = splat_bits(0);
    }
#pragma GCC unroll 4
    for (int first = 0; first < kFusedArrays * kTileBlocks; first += kLanes) {
      hn::StoreU(reduced<kLanes>(first), BitsTag(), &tile.amax[0][0] + first);
    }
  }
};

void maxima(FusedTile& tile) {
  BlockMaxima all;
  for (int block = 0; block < tile.blocks; ++block) {
    for (int array = 0; array < kFusedArrays; ++array) {
      const TileArray& from = tile.arrays[array];
      all.lanes[array * kTileBlocks + block] =
          from.scales != nullptr ? amax_lanes(from.values + block * kStateBlock) : splat_bits(0);
    }
  }
  all.finish(tile);
}

// A bare register, because Real's members are compiled for no target and so cannot construct Highway's class.
struct RuleLanes {
  using Vector = decltype(Float::raw);
  using In = const Vector&;
  static void splat(Vector& out, float a) { out = hn::Set(FloatTag(), a).raw; }
  static void mul(Vector& out, In a, In b) { out = hn::Mul(Float{a}, Float{b}).raw; }
  static void div(Vector& out, In a, In b) { out = hn::Div(Float{a}, Float{b}).raw; }
  static void sqrt(Vector& out, In a) { out = hn::Sqrt(Float{a}).raw; }
  static void add_product(Vector& sum, In a, In b) { sum = hn::MulAdd(Float{a}, Float{b}, Float{sum}).raw; }
};

using Number = Real<RuleLanes>;

HWY_INLINE Number number(Float lanes) {
  Number result;
  result.lanes = lanes.raw;
  return result;
}

HWY_INLINE Float floats(const Number& number) { return Float{number.lanes}; }

// One block of an array. Bytes are first widened to FP16 all together, which fills the registers.
template <class F>
class BlockReader {
 public:
  HWY_INLINE BlockReader(const TileArray& array, int block)
      : codes_(array.codes + block * kStateBlock * kCodeBytes<F::kCode>) {
    if constexpr (F::kScaled) {
      // A code of 0 comes only with zeros. Only 255 carries into bit 8, and so sets the mantissa of a NaN.
      const std::uint32_t code = array.scales[block];
      scale = scalar::to_float(code << 23 | (code + 1) >> 8 << 22) / kHalfAlignment<F::kCode>;
    }
    if constexpr (kWidened) {
#pragma GCC unroll 16
      for (int i = 0; i < kStateBlock; i += kPairLanes) {
        store_pair(load_byte_pair<F::kCode>(codes_ + i), halves_ + 2 * i);
      }
      asm("" : "+m"(halves_));  // loads are cheaper than the shuffles that the compiler would make of them
    }
  }

  HWY_INLINE Float unscaled(std::ptrdiff_t offset) const {
    return kWidened ? load_values<f16>(halves_, offset) : load_values<F::kCode>(codes_, offset);
  }
  HWY_INLINE Float value(std::ptrdiff_t offset) const {
    return F::kScaled ? mul(unscaled(offset), splat(scale)) : unscaled(offset);
  }

  float scale = 1;

 private:
  static constexpr bool kWidened = F::kBytes == 1;

  const std::uint8_t* codes_;
  alignas(64) std::uint8_t halves_[kWidened ? 2 * kStateBlock : 1];
};

template <class Grad, class Master, class M, class V>
__attribute__((flatten)) void advance(FusedTile& tile, const UpdateScalars& scalars) {
  using AdamW = AdamRule<true>;
  const auto [master, m, v] = tile.arrays;
  const std::uint8_t* const grad = tile.grad;
  const Float grad_factor = splat(scalars.grad_factor);
  RuleStep<Number> step = step_in_lanes<Number>(scalars.step);
  const float beta1 = scalars.step.beta1;
  const float beta2 = scalars.step.beta2;
  BlockMaxima all;
  for (int block = 0; block < tile.blocks; ++block) {
    const std::ptrdiff_t start = block * kStateBlock;

    const BlockReader<Master> masters(master, block);
    const BlockReader<M> momenta(m, block);
    const BlockReader<V> variances(v, block);
    // The rule only ever multiplies a moment by its beta, so a power-of-two scale can go in there for free.
    step.beta1 = beta1 * momenta.scale;
    step.beta2 = beta2 * variances.scale;
    Bits amax[kFusedArrays] = {splat_bits(0), splat_bits(0), splat_bits(0)};

    // In one loop, the root and the division make a chain too long for a processor to overlap.
    alignas(64) float roots[kStateBlock];
#pragma GCC unroll 1
    for (std::ptrdiff_t run = 0; run < kStateBlock; run += kRunLanes) {
      prefetch_ahead<Grad::kCode, kRunLanes>(grad, start + run);
      if constexpr (!V::kScaled) prefetch_ahead<V::kCode, kRunLanes>(v.codes, start + run);
#pragma GCC unroll 4
      for (int lane = 0; lane < kRunLanes; lane += kLanes) {
        const std::ptrdiff_t i = run + lane;
        Number state[] = {number(momenta.unscaled(i)), number(variances.unscaled(i))};
        AdamW::advance_moments(step, number(mul(load_values<Grad::kCode>(grad, start + i), grad_factor)),
                               state);
        store_floats(floats(state[0]), m.values + start + i);
        store_floats(floats(state[1]), v.values + start + i);
        store_floats(floats(sqrt(state[1])), roots + i);
        // Whatever is not finite in a moment shows in the master, and that maximum keeps a NaN.
        amax[1] = raise_amax(amax[1], floats(state[0]));
        amax[2] = max_bits(amax[2], to_bits(floats(state[1])));
      }
    }
    if constexpr (M::kScaled) prefetch_ahead<M::kCode>(m.codes, start);
#pragma GCC unroll 1
    for (std::ptrdiff_t run = 0; run < kStateBlock; run += kRunLanes) {
      if constexpr (!Master::kScaled) prefetch_ahead<Master::kCode, kRunLanes>(master.codes, start + run);
      if constexpr (!M::kScaled) prefetch_ahead<M::kCode, kRunLanes>(m.codes, start + run);
#pragma GCC unroll 4
      for (int lane = 0; lane < kRunLanes; lane += kLanes) {
        const std::ptrdiff_t i = run + lane;
        Number weight = number(masters.value(i));
        AdamW::advance_weight(step, weight, number(load_floats(m.values + start + i)),
                              number(load_floats(roots + i)));
        store_floats(floats(weight), master.values + start + i);
        amax[0] = max_bits(amax[0], magnitude_bits(floats(weight)));
      }
    }
    for (int array = 0; array < kFusedArrays; ++array) all.lanes[array * kTileBlocks + block] = amax[array];
  }
  if constexpr (Master::kScaled || M::kScaled) all.finish(tile);
}

template <class F>
HWY_INLINE void decode_block(const TileArray& array, int block) {
  if constexpr (F::kScaled) {
    const BlockReader<F> reader(array, block);
    float* const values = array.values + block * kStateBlock;
#pragma GCC unroll 16
    for (int i = 0; i < kStateBlock; i += kLanes) store_floats(reader.value(i), values + i);
  }
}

template <class Master, class M, class V>
void decode_state(FusedTile& tile) {
  for (int block = 0; block < tile.blocks; ++block) {
    decode_block<V>(tile.arrays[2], block);
    if constexpr (M::kScaled) prefetch_ahead<M::kCode>(tile.arrays[1].codes, block * kStateBlock);
    decode_block<M>(tile.arrays[1], block);
    decode_block<Master>(tile.arrays[0], block);
  }
}
