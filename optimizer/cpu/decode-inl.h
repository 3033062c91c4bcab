// How the fused kernels walk over a tile, read its arrays and find their amax. This text is part of
// fused.cpp.

// A lambda needs the target too, and one that is left as a call would spill every register.
#define FP8OPT_INLINED HWY_ATTR __attribute__((always_inline))

template <class Lanes>
struct Run {
  Lanes of[4];
};

template <class Make>
HWY_INLINE auto run_of(const Make& make) {
  return Run<decltype(make(0))>{{make(0), make(1), make(2), make(3)}};
}

HWY_INLINE void store_run(const Run<Float>& run, float* to) {
#pragma GCC unroll 4
  for (int k = 0; k < 4; ++k) store_floats(run.of[k], to + k * kLanes);
}

// Calls body(index) for the first element of each run of a block.
template <class Body>
HWY_INLINE void for_each_run(std::ptrdiff_t block, const Body& body) {
#pragma GCC unroll 1
  for (std::ptrdiff_t run = 0; run < kStateBlock; run += kRunLanes) body(block * kStateBlock + run);
}

// Half a line of bytes is a whole run on AVX2, but fetching it twice costs less than a branch.
template <class F>
HWY_INLINE void prefetch_run(const std::uint8_t* codes, std::ptrdiff_t index) {
  prefetch_ahead<F::kCode, kRunLanes>(codes, index);
}

// The bits of each E8M0 code's value, which a load then spreads over a vector for free. A code of 0 comes
// only with zeros.
constexpr auto kScaleBits = [] {
  std::array<std::uint32_t, 256> bits{};
  for (std::uint32_t code = 0; code < 255; ++code) bits[code] = code << 23;
  bits[255] = 0x7FC00000;
  return bits;
}();

// Room for a tile of one-byte codes as FP16.
template <class F>
struct alignas(64) Widened {
  std::uint8_t halves[F::kBytes == 1 ? 2 * kFusedTile : 1];
};

// A tile's array in memory. Only a weight's E4M3 codes may be NaN: a block with one has a NaN for its scale,
// and a gradient with one is never applied.
template <class F, bool MayBeNan = false>
class Reader {
 public:
  static constexpr bool kIsFloat = F::kStorage == Storage::f32;

  // Bytes are widened first, in pairs, which fill the registers.
  HWY_INLINE Reader(const TileArray& array, int blocks, Widened<F>& widened)
      : codes_(array.codes),
        halves_(widened.halves),
        scales_(array.scales),
        remainders_(array.remainders),
        scale_(splat(array.scale / kHalfAlignment<F::kCode>)) {
    if constexpr (F::kBytes == 1) {
      for (std::ptrdiff_t start = 0; start < blocks * kStateBlock; start += kStateBlock) {
#pragma GCC unroll 8
        for (int i = 0; i < kStateBlock; i += kPairLanes) {
          const Pair pair = load_byte_pair<F::kCode>(codes_ + start + i);
          store_pair(MayBeNan ? with_e4m3_nans(pair) : pair, widened.halves + 2 * (start + i));
        }
      }
    }
  }

  HWY_INLINE void begin(std::ptrdiff_t block) {
    if constexpr (F::kScaled) {
      scale_ = to_float(splat_bits(kScaleBits[scales_[block]]));
      if constexpr (F::kCode == e4m3) scale_ = mul(scale_, splat(1 / kHalfAlignment<e4m3>));
    }
  }

  // The commit kernel fetches an array with block scales.
  HWY_INLINE void prefetch(std::ptrdiff_t index) const {
    if constexpr (!F::kScaled) prefetch_run<F>(codes_, index);
    if constexpr (F::kSplit)
      prefetch_run<PlainForm<F::kRemainderBytes == 2 ? bf16 : e4m3>>(remainders_, index);
  }

  HWY_INLINE Float unscaled(std::ptrdiff_t index) const {
    if constexpr (F::kBytes == 1) {
      return load_values<f16>(halves_, index);
    } else if constexpr (F::kCode != bf16) {
      return load_values<F::kCode>(codes_, index);
    } else if constexpr (F::kSplit) {
      const Half remainders =
          F::kRemainderBytes == 2 ? load_halves(remainders_ + 2 * index) : load_bytes(remainders_ + index);
      return join_master<F>(load_bf16(codes_ + 2 * index), widen(remainders));
    } else {
      return load_bf16(codes_ + 2 * index);
    }
  }

  HWY_INLINE Float times_scale(Float x) const { return F::kScaled || F::kBytes == 1 ? mul(x, scale_) : x; }
  HWY_INLINE Float value(std::ptrdiff_t index) const { return times_scale(unscaled(index)); }

 protected:
  const std::uint8_t* codes_;
  const std::uint8_t* halves_;
  const std::uint8_t* scales_;
  const std::uint8_t* remainders_;
  Float scale_;
};

// Its values are unscaled and clipped. Block scales go as has_foldable_scales says.
template <class F>
class GradientReader : Reader<F> {
 public:
  HWY_INLINE GradientReader(const FusedTile& tile, Widened<F>& widened)
      : Reader<F>(tile.grad, tile.blocks, widened),
        scale_inv_(splat(tile.grad.scale)),
        factor_(splat(tile.scalars.grad_factor / (F::kScaled ? kHalfAlignment<F::kCode> : 1))) {}

  HWY_INLINE void begin(std::ptrdiff_t block) {
    if constexpr (F::kScaled)
      this->scale_ = mul(to_float(splat_bits(kScaleBits[this->scales_[block]])), scale_inv_);
  }
  HWY_INLINE void prefetch(std::ptrdiff_t index) const { prefetch_run<F>(this->codes_, index); }
  HWY_INLINE Float value(std::ptrdiff_t index) const { return mul(Reader<F>::value(index), factor_); }

 private:
  Float scale_inv_;
  Float factor_;
};

void measure(const FusedTile& tile, TileArray& array) {
  BlockMaxima maxima(tile.blocks);
  for (int block = 0; block < tile.blocks; ++block) {
    maxima.set(block, amax_lanes(array.values + block * kStateBlock));
  }
  array.amax = maxima.reduced();
}

template <class F>
void decode_array(const FusedTile& tile, TileArray& array) {
  Widened<F> widened;
  Reader<F> reader(array, tile.blocks, widened);
  float* const values = array.values;
  for (int block = 0; block < tile.blocks; ++block) {
    reader.begin(block);
    for_each_run(block, [&](auto index) FP8OPT_INLINED {
      store_run(run_of([&](int k) FP8OPT_INLINED { return reader.value(index + k * kLanes); }),
                values + index);
    });
  }
}

template <class F>
void decode_gradient(FusedTile& tile) {
  Widened<F> widened;
  GradientReader<F> grad(tile, widened);
  float* const values = tile.grad.values;
  const int blocks = tile.blocks;
  for (int block = 0; block < blocks; ++block) {
    grad.begin(block);
    for_each_run(block, [&](auto index) FP8OPT_INLINED {
      grad.prefetch(index);
      store_run(run_of([&](int k) FP8OPT_INLINED { return grad.value(index + k * kLanes); }), values + index);
    });
  }
}
