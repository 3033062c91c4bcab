// Writes floats to tensors, with the bits of TileOps::store. Neighbouring lanes hold a block between them,
// and the whole warp has to take part.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/cuda/load.h"

namespace fp8opt::detail::gpu {

// Casts give each thread a run of consecutive elements.
inline constexpr int kRunLength = 16;
inline constexpr int kBlockLanes = kStateBlock / kRunLength;
inline constexpr int kWarpElements = kWarp * kRunLength;

using RunValues = float[kRunLength];
using Run = RunOf<kRunLength>;

// Calls body(run) with this thread's runs of the range, which `warps` warps share. All lanes of a warp make
// the same number of calls.
template <class Body>
FP8OPT_DEVICE void for_each_run(Range range, std::int64_t warp, std::int64_t warps, const Body& body) {
#pragma unroll 1
  for (std::int64_t begin = range.begin + warp * kWarpElements; begin < range.end;
       begin += warps * kWarpElements) {
    body(run_before<kRunLength>(begin + threadIdx.x % kWarp * kRunLength, range.end));
  }
}

// The same, with the warps of a row of the grid, whose blocks have this many threads.
template <int Threads, class Body>
FP8OPT_DEVICE void for_each_run_of_grid(Range range, const Body& body) {
  for_each_run(range, blockIdx.x * (Threads / kWarp) + threadIdx.x / kWarp, gridDim.x * (Threads / kWarp),
               body);
}

struct Rounding {
  float scale = 1;  // of a tensor without block scales
  bool stochastic = false;
  NoiseKey key{};

  FP8OPT_DEVICE std::uint32_t noise_at(std::uint32_t element) const { return scalar::noise_at(key, element); }

  // The same, with elements counted from this one. The noise is linear in the index.
  FP8OPT_DEVICE Rounding from(std::int64_t element) const {
    return {scale, stochastic, {key.multiplier, noise_at(static_cast<std::uint32_t>(element))}};
  }
};

// NaN if any value is.
template <int N>
FP8OPT_DEVICE float amax_of(const float (&values)[N]) {
  float amax = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) amax = ptx::max_magnitude(amax, values[i]);
  return amax;
}

// The largest of the bits that `Lanes` neighbouring lanes hold.
template <int Lanes>
FP8OPT_DEVICE std::uint32_t max_across(std::uint32_t bits) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    bits = scalar::max_bits(bits, __shfl_xor_sync(kAllLanes, bits, distance));
  }
  return bits;
}

FP8OPT_DEVICE void raise_from_warp(std::uint32_t* amax_bits, std::uint32_t bits) {
  bits = __reduce_max_sync(kAllLanes, bits);
  if (threadIdx.x % kWarp == 0 && bits != 0) atomicMax(amax_bits, bits);
}

// A run's values on their way to codes.
template <int N, int Piece>
class Encoder {
 public:
  FP8OPT_DEVICE Encoder(const float (&values)[N], float amax, const Rounding& rounding)
      : values_(values), amax_(amax), rounding_(rounding) {}

  template <class F>
  FP8OPT_DEVICE void encode(Codes<N>& codes) const {
    if constexpr (F::kScaled) {
      encode_scaled<F>(codes);
    } else if (F::kCode == DType::f32 || __builtin_expect(is_finite(), true)) {
      encode_each<F, true>(codes.words);
    } else {
      encode_each<F, false>(codes.words);
    }
  }

 private:
  FP8OPT_DEVICE bool is_finite() const {
    return scalar::magnitude_bits(scalar::mul(amax_, rounding_.scale)) < scalar::kInfinityBits;
  }

  FP8OPT_DEVICE std::uint32_t noise(int i) const { return rounding_.noise_at(RunOf<N, Piece>::offset(i)); }

  template <class F, bool Finite>
  FP8OPT_DEVICE void encode_each(std::uint32_t* words) const {
    constexpr DType kType = F::kCode;
    if constexpr (F::kSplit) {
      const auto split = [&](int i) { return scalar::split_master<F, Finite>(values_[i]); };
      pack<2, N>(words, [&](int i) { return split(i).code; });
      pack<2, N>(words + N / 2, [&](int i) { return split(i).remainder; });
    } else if (rounding_.stochastic) {
      pack<F::kBytes, N>(words, [&](int i) {
        return scalar::encode_stochastic<kType, Finite>(values_[i], rounding_.scale, noise(i));
      });
    } else {
      encode_nearest<kType, Finite>(values_, rounding_.scale, words);
    }
  }

  // The FP8 instructions would turn an infinity into a finite code.
  template <DType Type, bool Finite>
  FP8OPT_DEVICE static void encode_nearest(const float (&values)[N], float scale, std::uint32_t* words) {
    constexpr int kBytes = PlainForm<Type>::kBytes;
    if constexpr (Type != DType::f32 && is_among(plain_storage(Type), kCommonStorages)) {
      if (kBytes == 2 || (Finite && ptx::has_fp8_conversion())) {
        pack<2 * kBytes, N / 2>(words, [&](int pair) {
          return ptx::encode_pair<Type>(scalar::mul(values[2 * pair], scale),
                                        scalar::mul(values[2 * pair + 1], scale));
        });
        return;
      }
    }
    pack<kBytes, N>(words, [&](int i) { return scalar::encode_nearest<Type, Finite>(values[i], scale); });
  }

  template <class F>
  FP8OPT_DEVICE void encode_scaled(Codes<N>& codes) const {
    constexpr DType kType = F::kCode;
    const std::uint32_t amax = max_across<kStateBlock / N>(scalar::to_bits(amax_));
    codes.scale_code = scalar::block_scale_code<kType>(amax);
    const bool dithers = scalar::kIsDithered<F> && rounding_.stochastic;
    float multiplier = scalar::e8m0_inverse(codes.scale_code);
    if (kType == DType::e4m3 && dithers) multiplier = scalar::mul(multiplier, scalar::kHalfAlignment<kType>);
    float scaled[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scaled[i] = scalar::mul(values_[i], multiplier);
      if constexpr (F::kFloor == Floor::raised)
        scaled[i] = scalar::raised(scaled[i], scalar::block_floor<kType>(amax));
    }
    if (dithers) {
      if constexpr (scalar::kIsDithered<F>) encode_dithered<kType>(scaled, codes.words);
    } else if (rounding_.stochastic) {
      pack<F::kBytes, N>(codes.words,
                         [&](int i) { return scalar::stochastic_in_block<F>(scaled[i], noise(i)); });
    } else if constexpr (F::kFloor != Floor::none) {
      pack<F::kBytes, N>(codes.words, [&](int i) { return scalar::nearest_in_block<F>(scaled[i]); });
    } else {
      encode_nearest<kType, true>(scaled, 1, codes.words);
    }
#pragma unroll
    for (int word = 0; word < N * F::kBytes / 4; ++word) {
      if (amax >= scalar::kInfinityBits) codes.words[word] = 0xFFFFFFFF;  // see block_scale_code
    }
  }

  // scalar::encode_dithered on two FP16 numbers in a word, for values that already have kHalfAlignment.
  template <DType Type>
  FP8OPT_DEVICE void encode_dithered(const float (&scaled)[N], std::uint32_t* words) const {
    const auto halves = [&](int pair) {
      const auto dithered = [&](int i) {
        return scalar::dithered(scaled[i], scalar::dither_for<Type>(noise(i)));
      };
      return ptx::halves_toward_zero(dithered(2 * pair), dithered(2 * pair + 1));
    };
    // Each code in a half's high byte, which 0x7531 picks. Doubling moves the first sign into a dropped byte.
    const auto high_bytes = [&](int pair) {
      const std::uint32_t doubled = 2 * halves(pair);
      return Type == DType::e4m3 ? doubled | (halves(pair) & 0x80008000) : doubled;
    };
#pragma unroll
    for (int word = 0; word < N * PlainForm<Type>::kBytes / 4; ++word) {
      words[word] = Type == DType::f16 ? halves(word)
                                       : __byte_perm(high_bytes(2 * word), high_bytes(2 * word + 1), 0x7531);
    }
  }

  const float (&values_)[N];
  float amax_;
  Rounding rounding_;
};

// Values past a tail have to be zero, and `amax` is amax_of them. Returns what was stored.
template <class Set, int N, int Piece>
FP8OPT_DEVICE Codes<N> store(const Array& array, RunOf<N, Piece> run, const Rounding& rounding,
                             const float (&values)[N], float amax) {
  Codes<N> codes{};
  const Encoder<N, Piece> encoder(values, amax, rounding);
  Set::visit(array, [&](auto form) { encoder.template encode<decltype(form)>(codes); });
  if (Set::template has_width<2>(array)) {
    store_words<2>(array.codes, run, codes.words);
    if (Set::is_split(array)) store_words<2>(array.extra, run, codes.words + N / 2);
  } else if (Set::template has_width<4>(array)) {
    store_words<4>(array.codes, run, codes.words);
  } else {
    store_words<1>(array.codes, run, codes.words);
  }
  if (Set::is_scaled(array) && threadIdx.x % (kStateBlock / N) == 0 && run.has(0)) {
    __stwb(array.extra + run.begin / kStateBlock, static_cast<std::uint8_t>(codes.scale_code));
  }
  return codes;
}

template <class Set>
FP8OPT_DEVICE void store(const TensorRef& tensor, Run run, const Rounding& rounding,
                         const RunValues& values) {
  store<Set>(array_of(tensor), run, rounding, values, amax_of(values));
}

}  // namespace fp8opt::detail::gpu
