// Turns a thread's run of floats into codes, with the bits of TileOps::store. Neighbouring lanes hold a block
// between them, and the whole warp has to take part.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/cuda/load.h"

namespace fp8opt::detail::gpu {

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

  FP8OPT_DEVICE std::uint32_t noise_or_half(int i) const {
    return rounding_.stochastic ? noise(i) : scalar::kNoNoise;
  }

  template <class F, bool Finite>
  FP8OPT_DEVICE void encode_each(std::uint32_t* words) const {
    constexpr DType kType = F::kCode;
    if constexpr (F::kSplit) {
      encode_split<F, Finite>(words);
    } else if (rounding_.stochastic) {
      encode_stochastic<kType, Finite>(words);
    } else {
      encode_nearest<kType, Finite>(values_, rounding_.scale, words);
    }
  }

  template <class F, bool Finite>
  FP8OPT_DEVICE void encode_split(std::uint32_t* words) const {
    constexpr int kBytes = F::kRemainderBytes;
    if constexpr (F::kCode == DType::bf16) {
      const auto both = [&](int i) {
        return scalar::bf16_and_remainder<F, Finite>(values_[i], noise_or_half(i));
      };
      pack<2, N, 2>(words, both);
      pack<kBytes, N, 2 - kBytes>(words + N / 2, both);
    } else {
      const auto split = [&](int i) { return scalar::split_master<F, Finite>(values_[i], noise_or_half(i)); };
      pack<2, N>(words, [&](int i) { return split(i).code; });
      pack<kBytes, N>(words + N / 2, [&](int i) { return split(i).remainder; });
    }
  }

  // For finite values it is scalar::encode_stochastic, with a word's signs put in at once.
  template <DType Type, bool Finite>
  FP8OPT_DEVICE void encode_stochastic(std::uint32_t* words) const {
    constexpr int kBytes = PlainForm<Type>::kBytes;
    if constexpr (Finite && Type != DType::f32) {
      const auto scaled = [&](int i) { return scalar::mul(values_[i], rounding_.scale); };
      std::uint32_t tops[N * kBytes / 4];
      pack<kBytes, N, 4 - kBytes>(tops, [&](int i) { return scalar::to_bits(scaled(i)); });
      pack<kBytes, N>(words, [&](int i) {
        const float magnitude = ptx::min_magnitude(scalar::Minifloat<Type>::kMax, scaled(i));
        return scalar::round_stochastic<Type>(scalar::to_bits(magnitude), scalar::scrambled(noise(i)));
      });
#pragma unroll
      for (int word = 0; word < N * kBytes / 4; ++word) {
        words[word] |= tops[word] & (kBytes == 1 ? 0x80808080 : 0x80008000);
      }
    } else {
      pack<kBytes, N>(words, [&](int i) {
        return scalar::encode_stochastic<Type, Finite>(values_[i], rounding_.scale, noise(i));
      });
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
    constexpr bool kByHalves = F::kStorage == Storage::scaled_e4m3;
    const bool dithers = (scalar::kIsDithered<F> || kByHalves) && rounding_.stochastic;
    float multiplier = scalar::e8m0_inverse(codes.scale_code);
    if (kType == DType::e4m3 && dithers) multiplier = scalar::mul(multiplier, scalar::kHalfAlignment<kType>);
    if (kType == DType::i16) multiplier = scalar::mul(multiplier, scalar::kFixedPoint);
    float scaled[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scaled[i] = scalar::mul(values_[i], multiplier);
      if constexpr (F::kFloor == Floor::raised)
        scaled[i] = scalar::raised(scaled[i], scalar::block_floor<kType>(amax));
    }
    if constexpr (kType == DType::i16) {
      pack<2, N, 2>(codes.words,
                    [&](int i) { return scalar::dithered_integer(scaled[i], noise_or_half(i)); });
    } else if (dithers) {
      if constexpr (scalar::kIsDithered<F> || kByHalves)
        encode_dithered<kType, kByHalves>(scaled, codes.words);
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

  // scalar::encode_dithered, or encode_e4m3_by_halves, on two FP16 numbers in a word, for values that already
  // have kHalfAlignment.
  template <DType Type, bool ByHalves>
  FP8OPT_DEVICE void encode_dithered(const float (&scaled)[N], std::uint32_t* words) const {
    const auto halves = [&](int pair) {
      const auto dithered = [&](int i) {
        return scalar::dithered(scaled[i], scalar::dither_for < ByHalves ? DType::f16 : Type > (noise(i)));
      };
      const std::uint32_t both = ptx::halves_toward_zero(dithered(2 * pair), dithered(2 * pair + 1));
      if constexpr (!ByHalves) return both;
      const std::uint32_t low_halves = __byte_perm(noise(2 * pair), noise(2 * pair + 1), 0x5410);
      return both + (low_halves >> scalar::kSecondDitherShift & 0x007F007F);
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

}  // namespace fp8opt::detail::gpu
