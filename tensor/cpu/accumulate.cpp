#include "tensor/cpu/accumulate.h"

#include <algorithm>
#include <cstring>

#include "tensor/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/cpu/accumulate.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "tensor/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {
namespace {

#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0

constexpr int kAhead = 2048;  // elements

using Block = float[kStateBlock];

// encode_e4m3_by_halves, with the second rounding in pairs.
HWY_INLINE void encode_e4m3(const Block& values, Float multiplier, NoiseKey key, std::int64_t index,
                            std::uint8_t* codes) {
  NoiseSequence noise(key, index);
  const Float aligning = mul(multiplier, splat(kHalfAlignment<DType::e4m3>));
  const auto halves = [&](int i) HWY_ATTR {
    return encode_dithered<DType::f16>(mul(load_floats(values + i), aligning), noise.next());
  };
  Pair low_noise = hn::Iota(PairTag(), 0) * splat_pair(key.multiplier) +
                   splat_pair(scalar::noise_at(key, static_cast<std::uint32_t>(index)));
#pragma GCC unroll 16
  for (int i = 0; i < kStateBlock; i += kPairLanes) {
    const Half first = halves(i);
    const Pair sum = join(first, halves(i + kLanes)) + hn::ShiftRight<kSecondDitherShift>(low_noise);
    store_pair_bytes(e4m3_of_halves(sum), codes + i);
    low_noise = low_noise + splat_pair(kPairLanes * key.multiplier);
  }
}

// `index` is that of the block's first element in the whole tensor.
template <class Sum>
HWY_INLINE void encode_block(const Block& values, std::uint32_t scale_code, NoiseKey key, std::int64_t index,
                             std::uint8_t* codes) {
  const Float multiplier = splat(Sum::kScaled ? scalar::e8m0_inverse(scale_code) : 1);
  if (HWY_UNLIKELY(scale_code == kNanScaleCode)) {
    std::memset(codes, 0xFF, kStateBlock * Sum::kBytes);
  } else if constexpr (Sum::kCode == DType::e4m3) {
    encode_e4m3(values, multiplier, key, index, codes);
  } else {
    NoiseSequence noise(key, index);
#pragma GCC unroll 32
    for (int i = 0; i < kStateBlock; i += kLanes) {
      const Float value = load_floats(values + i);
      if constexpr (Sum::kScaled) {
        store_codes<Sum::kCode>(stochastic_in_block<Sum>(mul(value, multiplier), noise.next()), codes, i);
      } else {
        store_codes<Sum::kCode>(encode_stochastic<Sum::kCode>(value, multiplier, noise.next()), codes, i);
      }
    }
  }
}

// Fills in a block's new values, and replaces its scale.
template <DType Gradient, class Sum, bool Adds>
HWY_INLINE void add_block(const std::uint8_t* terms, const std::uint8_t* codes, std::uint8_t* scale,
                          Block& values) {
  prefetch_ahead<Gradient, kStateBlock, kAhead>(terms, 0);
  if constexpr (Adds) prefetch_ahead<Sum::kCode, kStateBlock, kAhead>(codes, 0);
  const Float old_scale = splat(Adds && Sum::kScaled ? scalar::e8m0_value(*scale) : 1);
  Bits amax = splat_bits(0);
#pragma GCC unroll 32
  for (int i = 0; i < kStateBlock; i += kLanes) {
    Float value = Gradient == DType::bf16 ? load_bf16(terms + i * kCodeBytes<Gradient>)
                                          : load_values<Gradient>(terms, i);
    if constexpr (Adds) value = add(value, mul(load_values<Sum::kCode, false>(codes, i), old_scale));
    store_floats(value, values + i);
    amax = max_bits(amax, magnitude_bits(value));
  }
  if constexpr (Sum::kScaled)
    *scale = scalar::block_scale_code<Sum::kCode>(first_lane(max_across_lanes(amax)));
}

// A new sum is not read until the step, so it goes past the caches, which would first fetch what it replaces.
template <class Sum>
HWY_INLINE void stream_block(const std::uint8_t* from, std::uint8_t* to) {
#pragma GCC unroll 32
  for (std::size_t i = 0; i < kStateBlock * Sum::kBytes; i += sizeof(Float)) {
    hn::Stream(load_floats(from + i), FloatTag(), reinterpret_cast<float*>(to + i));
  }
}

// Adding, encoding and streaming each lag a few blocks behind the last, so that none waits for its result.
template <DType Gradient, class Sum, bool Adds>
__attribute__((flatten)) void accumulate_blocks(const TensorRef& gradient, const TensorRef& sum, Range range,
                                                const TileRounding& rounding) {
  constexpr std::size_t kBlockBytes = kStateBlock * Sum::kBytes;
  constexpr std::size_t kLag = 4;
  const std::uint8_t* const terms = gradient.codes_at(range.begin);
  std::uint8_t* const codes = sum.codes_at(range.begin);
  std::uint8_t* const scales = Sum::kScaled ? sum.flat_scale_at(range.begin) : nullptr;
  const NoiseKey key = rounding.noise;
  const Placement placement = rounding.placement;
  const std::size_t blocks = range.size() / kStateBlock;
  alignas(64) Block values[kLag];
  alignas(64) std::uint8_t staged[kLag][kBlockBytes];
  for (std::size_t turn = 0; turn < blocks + 2 * kLag; ++turn) {
    const std::size_t place = turn % kLag;
    // Before its first turn a stage's block wraps around, to a number beyond the last.
    if (const std::size_t block = turn - 2 * kLag; !Adds && block < blocks) {
      stream_block<Sum>(staged[place], codes + block * kBlockBytes);
    }
    if (const std::size_t block = turn - kLag; block < blocks) {
      encode_block<Sum>(values[place], Sum::kScaled ? scales[block] : 0, key,
                        placement.whole_index(range.begin + static_cast<std::int64_t>(block) * kStateBlock),
                        Adds ? codes + block * kBlockBytes : staged[place]);
    }
    if (turn < blocks) {
      add_block<Gradient, Sum, Adds>(terms + turn * kStateBlock * kCodeBytes<Gradient>,
                                     codes + turn * kBlockBytes, Sum::kScaled ? scales + turn : nullptr,
                                     values[place]);
    }
  }
  if constexpr (!Adds) hwy::FlushStream();
}

template <DType Gradient, class Sum>
void accumulate(const TensorRef& gradient, const TensorRef& sum, Range range, bool adds,
                const TileRounding& rounding) {
  const auto kernel = adds ? accumulate_blocks<Gradient, Sum, true> : accumulate_blocks<Gradient, Sum, false>;
  kernel(gradient, sum, range, rounding);
}

Accumulate kernel_for(Storage gradient, Storage sum) {
  if (!is_among(gradient, kWideStorages)) return nullptr;
  return visit<kWideStorages>(set_of(gradient), [&](auto from) {
    return visit<kHeldStorages>(set_of(sum),
                                [](auto to) { return &accumulate<decltype(from)::kCode, decltype(to)>; });
  });
}

#else

Accumulate kernel_for(Storage /*gradient*/, Storage /*sum*/) { return nullptr; }

#endif

}  // namespace
}  // namespace fp8opt::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8opt::detail {

Accumulate accumulate_for(InstructionSet instruction_set, const TensorRef& gradient, Storage sum) {
  if (gradient.scale_inv != nullptr || has_blocks(gradient.scaling)) return nullptr;
  return FP8OPT_FOR_INSTRUCTION_SET(instruction_set, kernel_for)(gradient.storage(), sum);
}

}  // namespace fp8opt::detail
#endif
