#include "optimizer/cpu/packed_kernels.h"

#include <cstring>

#include "optimizer/cpu/block_numbers.h"
#include "tensor/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimizer/cpu/packed_kernels.cpp"
#include <hwy/foreach_target.h>

#include "tensor/cpu/integers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {
namespace {

#define FP8OPT_LANE HWY_INLINE
#include "fp8opt/detail/optimizer/packed_adam-inl.h"
#undef FP8OPT_LANE

constexpr int kBlocks = kPackedBlocks;
#include "optimizer/cpu/block_numbers-inl.h"

// The elements of a vector of words. The lanes keep their twins, so that no shuffle is needed.
constexpr std::ptrdiff_t kTwinLanes = std::ptrdiff_t{2} * kLanes;

HWY_INLINE Twins load_twins(const float* from) { return {load_floats(from), load_floats(from + kLanes)}; }

HWY_INLINE void store_twins(Twins twins, float* to) {
  store_floats(twins.even, to);
  store_floats(twins.odd, to + kLanes);
}

HWY_INLINE Bits twin_amax(Twins twins) {
  return max_bits(magnitude_bits(twins.even), magnitude_bits(twins.odd));
}

// E4M3 has to be finite, and comes out kHalfAlignment too small.
template <DType Type>
HWY_INLINE Twins load_as_twins(const std::uint8_t* codes, std::ptrdiff_t index) {
  if constexpr (Type == DType::bf16) {
    return bf16_twins(load_bits(codes + 2 * index));
#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0
  } else if constexpr (kCodeBytes<Type> == 1) {
    // With a code in its high byte, a half is an E5M2. E4M3 moves down by a bit, but for its sign.
    const auto value = [](Half half) HWY_ATTR {
      if constexpr (Type == DType::e5m2) return from_half(half & splat_half(0xFF00));
      const auto moved = hn::ShiftRight<1>(hn::BitCast(hn::RebindToSigned<HalfTag>(), half));
      return from_half(hn::BitCast(HalfTag(), moved) & splat_half(0xBF80));
    };
    const Half both = load_halves(codes + index);
    return {value(shift_left<8>(both)), value(both)};
#endif
  } else {
    const Float low = load_values<Type>(codes, index);
    const Float high = load_values<Type>(codes, index + kLanes);
    return {even_lanes(low, high), odd_lanes(low, high)};
  }
}

// Calls body(block, the index of its first element).
template <class Body>
HWY_INLINE void for_each_block(const PackedSpan& span, const Body& body) {
  const int blocks = span.blocks;
  for (int block = 0; block < blocks; ++block) body(block, std::ptrdiff_t{block} * kStateBlock);
}

template <DType Type>
HWY_INLINE void prefetch_next_span(const std::uint8_t* codes, std::ptrdiff_t start) {
  prefetch_ahead<Type, kStateBlock, kPackedSpan>(codes, start);
}

// The 16-bit codes of a block that is not finite.
void fill_with_ones(std::uint8_t* codes) { std::memset(codes, 0xFF, std::size_t{2} * kStateBlock); }

// Without a carry between them.
HWY_INLINE Bits add_halves(Bits a, Bits b) {
#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0
  return hn::BitCast(BitsTag(), hn::BitCast(PairTag(), a) + hn::BitCast(PairTag(), b));
#else
  return ((a + b) & 0xFFFF) | ((a & 0xFFFF0000) + (b & 0xFFFF0000));
#endif
}

HWY_INLINE BlockNumbers load_scales(const std::uint8_t* scales, int blocks) {
  std::uint8_t bytes[kMostLanes] = {};
  std::memcpy(bytes, scales, blocks == kPackedBlocks ? kPackedBlocks : blocks);
  return for_all_blocks([&](int first) HWY_ATTR { return widen(load_bytes(bytes + first)); });
}

// The noise of a block's twins, shifted left. It is linear in the index, so one addition advances it.
template <int Shift = 0>
class TwinNoise {
 public:
  HWY_INLINE explicit TwinNoise(NoiseKey key)
      : multiplier_(key.multiplier << Shift),
        first_(shift_left<Shift>(noise_at(key, shift_left<1>(lane_numbers())))),
        stride_(splat_bits(kTwinLanes * multiplier_)) {}

  HWY_INLINE void begin(std::uint32_t whole_index) {
    even = first_ + splat_bits(whole_index * multiplier_);
    odd = even + splat_bits(multiplier_);
  }
  HWY_INLINE void advance() {
    even = even + stride_;
    odd = odd + stride_;
  }

  Bits even = splat_bits(0);
  Bits odd = splat_bits(0);

 protected:
  std::uint32_t multiplier_;
  Bits first_;
  Bits stride_;
};

// The same for direction_dither, whose high half stays as it is.
class DirectionDither : public TwinNoise<> {
 public:
  HWY_INLINE explicit DirectionDither(NoiseKey key) : TwinNoise(key) {
    stride_ = stride_ & splat_bits(0xFFFF);
  }

  HWY_INLINE void begin(std::uint32_t whole_index) {
    TwinNoise::begin(whole_index);
    even = direction_dither(even);
    odd = direction_dither(odd);
  }
  HWY_INLINE void advance() {
    even = add_halves(even, stride_);
    odd = add_halves(odd, stride_);
  }
};

#include "optimizer/cpu/packed_advance-inl.h"
#include "optimizer/cpu/packed_move-inl.h"

}  // namespace
}  // namespace fp8opt::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8opt::detail {

PackedAdvance packed_advance_for(InstructionSet instruction_set, Storage grad) {
  return FP8OPT_FOR_INSTRUCTION_SET(instruction_set, advance_for)(grad);
}

PackedMove packed_move_for(InstructionSet instruction_set, Storage master) {
  return FP8OPT_FOR_INSTRUCTION_SET(instruction_set, move_for)(master);
}

}  // namespace fp8opt::detail
#endif
