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

constexpr int kVectors = kStateBlock / kLanes;
constexpr int kAhead = 2048;  // elements

// encode_e4m3_by_halves, with the second rounding in pairs.
HWY_INLINE void encode_e4m3(const Float (&values)[kVectors], Float multiplier, NoiseKey key,
                            std::int64_t index, std::uint8_t* codes) {
  NoiseSequence noise(key, index);
  const Float aligning = mul(multiplier, splat(kHalfAlignment<DType::e4m3>));
  const auto halves = [&](int i) HWY_ATTR {
    return encode_dithered<DType::f16>(mul(values[i], aligning), noise.next());
  };
  Pair low_noise = hn::Iota(PairTag(), 0) * splat_pair(key.multiplier) +
                   splat_pair(scalar::noise_at(key, static_cast<std::uint32_t>(index)));
#pragma GCC unroll 16
  for (int i = 0; i < kVectors; i += 2) {
    const Half first = halves(i);
    const Pair sum = join(first, halves(i + 1)) + hn::ShiftRight<kSecondDitherShift>(low_noise);
    store_pair_bytes(e4m3_of_halves(sum), codes + i * kLanes);
    low_noise = low_noise + splat_pair(kPairLanes * key.multiplier);
  }
}

// `index` is that of the block's first element in the whole tensor.
template <class Sum>
HWY_INLINE void encode_block(const Float (&values)[kVectors], NoiseKey key, std::int64_t index,
                             std::uint8_t* codes, [[maybe_unused]] std::uint8_t* scale) {
  NoiseSequence noise(key, index);
  if constexpr (Sum::kScaled) {
    Bits amax = magnitude_bits(values[0]);
#pragma GCC unroll 32
    for (int i = 1; i < kVectors; ++i) amax = max_bits(amax, magnitude_bits(values[i]));
    const Bits scale_code = block_scale_code<Sum::kCode>(max_across_lanes(amax));
    *scale = static_cast<std::uint8_t>(first_lane(scale_code));
    const Float multiplier = e8m0_inverse(scale_code);
    if constexpr (Sum::kCode == DType::e4m3) {
      encode_e4m3(values, multiplier, key, index, codes);
    } else {
#pragma GCC unroll 32
      for (int i = 0; i < kVectors; ++i) {
        store_codes<Sum::kCode>(stochastic_in_block<Sum>(mul(values[i], multiplier), noise.next()), codes,
                                i * kLanes);
      }
    }
    if (HWY_UNLIKELY(first_lane(scale_code) == kNanScaleCode))
      std::memset(codes, 0xFF, kStateBlock * Sum::kBytes);
  } else {
#pragma GCC unroll 32
    for (int i = 0; i < kVectors; ++i) {
      store_codes<Sum::kCode>(encode_stochastic<Sum::kCode>(values[i], splat(1), noise.next()), codes,
                              i * kLanes);
    }
  }
}

// A new sum is not read until the step, so it goes past the caches, which would first fetch what it replaces.
template <class Sum>
HWY_INLINE void stream_block(const std::uint8_t* from, std::uint8_t* to) {
#pragma GCC unroll 32
  for (std::size_t i = 0; i < kStateBlock * Sum::kBytes; i += sizeof(Float)) {
    hn::Stream(load_floats(from + i), FloatTag(), reinterpret_cast<float*>(to + i));
  }
}

template <DType Gradient, class Sum, bool Adds>
__attribute__((flatten)) void accumulate_blocks(const TensorRef& gradient, const TensorRef& sum, Range range,
                                                const TileRounding& rounding) {
  constexpr std::ptrdiff_t kBlockBytes = kStateBlock * Sum::kBytes;
  const std::uint8_t* const terms = gradient.codes_at(range.begin);
  std::uint8_t* const codes = sum.codes_at(range.begin);
  std::uint8_t* const scales = Sum::kScaled ? sum.flat_scale_at(range.begin) : nullptr;
  const NoiseKey key = rounding.noise;
  const Placement placement = rounding.placement;
  const std::ptrdiff_t blocks = range.size() / kStateBlock;
  // A block is streamed while a later one is encoded, when its narrow stores have reached the cache.
  constexpr std::ptrdiff_t kStaged = 4;
  alignas(64) std::uint8_t staged[kStaged][kBlockBytes];
  for (std::ptrdiff_t block = 0; block < blocks; ++block) {
    const std::ptrdiff_t start = block * kStateBlock;
    prefetch_ahead<Gradient, kStateBlock, kAhead>(terms, start);
    if constexpr (Adds) prefetch_ahead<Sum::kCode, kStateBlock, kAhead>(codes, start);
    const Float scale = splat(Adds && Sum::kScaled ? scalar::e8m0_value(scales[block]) : 1);
    Float values[kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < kVectors; ++i) {
      const std::ptrdiff_t index = start + i * kLanes;
      values[i] =
          Gradient == DType::bf16 ? load_bf16(terms + 2 * index) : load_values<Gradient>(terms, index);
      if constexpr (Adds)
        values[i] = add(values[i], mul(load_values<Sum::kCode, false>(codes, index), scale));
    }
    if (!Adds && block >= kStaged)
      stream_block<Sum>(staged[block % kStaged], codes + (block - kStaged) * kBlockBytes);
    encode_block<Sum>(values, key, placement.whole_index(range.begin + start),
                      Adds ? codes + block * kBlockBytes : staged[block % kStaged],
                      Sum::kScaled ? scales + block : nullptr);
  }
  if constexpr (Adds) return;
  for (std::ptrdiff_t block = std::max<std::ptrdiff_t>(blocks - kStaged, 0); block < blocks; ++block) {
    stream_block<Sum>(staged[block % kStaged], codes + block * kBlockBytes);
  }
  hwy::FlushStream();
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
