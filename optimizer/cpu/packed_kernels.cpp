#include "optimizer/cpu/packed_kernels.h"

#include <algorithm>
#include <cstring>

#include "tensor/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimizer/cpu/packed_kernels.cpp"
#include <hwy/foreach_target.h>

#include "tensor/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {
namespace {

#define FP8OPT_LANE HWY_INLINE
#include "fp8opt/detail/optimizer/packed_adam-inl.h"
#undef FP8OPT_LANE

// The elements of a vector of words. The lanes keep their twins, so that no shuffle is needed.
constexpr std::ptrdiff_t kTwinLanes = std::ptrdiff_t{2} * kLanes;

HWY_INLINE Bits load_bits(const void* from) { return to_bits(load_floats(from)); }
HWY_INLINE void store_bits(Bits bits, void* to) { store_floats(to_float(bits), to); }
HWY_INLINE Twins load_twins(const float* from) { return {load_floats(from), load_floats(from + kLanes)}; }

HWY_INLINE void store_twins(Twins twins, float* to) {
  store_floats(twins.even, to);
  store_floats(twins.odd, to + kLanes);
}

// A number for each block, from make(first), which gives those of the blocks from `first` on.
template <class Make>
HWY_INLINE BlockNumbers for_all_blocks(const Make& make) {
  BlockNumbers numbers;
#pragma GCC unroll 8
  for (int first = 0; first < kPackedBlocks; first += kLanes) store_bits(make(first), numbers.of + first);
  return numbers;
}

template <class Function>
HWY_INLINE BlockNumbers mapped(const BlockNumbers& numbers, const Function& function) {
  return for_all_blocks([&](int first) HWY_ATTR { return function(load_bits(numbers.of + first)); });
}

HWY_INLINE Bits bits_of(const BlockNumbers& numbers, int block) { return splat_bits(numbers.of[block]); }
HWY_INLINE Float float_of(const BlockNumbers& numbers, int block) {
  return to_float(bits_of(numbers, block));
}

HWY_INLINE BlockNumbers load_scales(const std::uint8_t* scales, int blocks) {
  std::uint8_t bytes[std::size(BlockNumbers{}.of)] = {};
  std::memcpy(bytes, scales, blocks == kPackedBlocks ? kPackedBlocks : blocks);
  return for_all_blocks([&](int first) HWY_ATTR { return widen(load_bytes(bytes + first)); });
}

HWY_INLINE void store_scales(const BlockNumbers& codes, std::uint8_t* scales, int blocks) {
  for (int block = 0; block < blocks; ++block) scales[block] = static_cast<std::uint8_t>(codes.of[block]);
}

// A vector for each block. Reducing all together keeps each one full.
class BlockMaxima {
 public:
  HWY_INLINE explicit BlockMaxima(int blocks) {
    for (int block = blocks; block < kPackedBlocks; ++block) lanes[block] = splat_bits(0);
  }

  template <int Count = kLanes>
  HWY_INLINE Bits reduced(int first) const {
    if constexpr (Count == 1) {
      return lanes[first];
    } else if constexpr (Count > kPackedBlocks) {
      const Bits all = reduced<Count / 2>(first);
      return max_of_neighbours(all, all);
    } else {
      return max_of_neighbours(reduced<Count / 2>(first), reduced<Count / 2>(first + Count / 2));
    }
  }

  Bits lanes[kPackedBlocks];
};

// The noise of a block's twins.
class TwinNoise {
 public:
  HWY_INLINE explicit TwinNoise(NoiseKey key)
      : key_(key),
        first_(noise_at(key, shift_left<1>(lane_numbers()))),
        next_(splat_bits(key.multiplier)),
        stride_(splat_bits(kTwinLanes * key.multiplier)),
        even(first_),
        odd(first_) {}

  HWY_INLINE void begin(std::uint32_t whole_index) {
    even = first_ + splat_bits(whole_index * key_.multiplier);
    odd = even + next_;
  }
  HWY_INLINE void advance() {
    even = even + stride_;
    odd = odd + stride_;
  }

 private:
  NoiseKey key_;
  Bits first_;
  Bits next_;
  Bits stride_;

 public:
  Bits even;
  Bits odd;
};

#include "optimizer/cpu/packed_advance-inl.h"
#include "optimizer/cpu/packed_move-inl.h"

PackedAdvance advance_for(Storage grad) {
  if (!is_among(grad, kPackedGrads)) return nullptr;
  return visit<kPackedGrads>(set_of(grad), [](auto form) { return &advance<decltype(form)::kCode>; });
}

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
