// Adam on packed moments, for whole blocks. One kernel is compiled for each format of the gradient and one
// for each of the master, so any two can follow each other.
#pragma once

#include <cstdint>

#include "fp8opt/detail/optimizer/decide.h"
#include "tensor/cpu/tiles.h"

namespace fp8opt::detail {

// Each stage waits for the maxima of the last, and this many blocks share that wait.
inline constexpr int kPackedBlocks = 16;
inline constexpr int kPackedSpan = kPackedBlocks * kStateBlock;

// The arrays, from the span's first element.
struct PackedSpan {
  int blocks;
  std::uint32_t whole_index[kPackedBlocks];  // of each block's first element

  const std::uint8_t* grad;
  const std::uint8_t* grad_scales;
  float grad_scale_inv;  // only for codes of one byte, or with those
  float grad_factor;

  std::uint8_t* words;
  std::uint8_t* direction_scales;
  std::uint8_t* root_scales;

  std::uint8_t* master;
  std::uint8_t* master_extra;  // its remainders or scales
  std::uint8_t* weight;        // null unless the kernel is to write it
  float weight_decay;

  // Between the stages. A vector of even elements is followed by one of their odd neighbours.
  alignas(64) float values[kPackedSpan];  // m, then the directions, the movements and the masters
  alignas(64) float roots[kPackedSpan];
};

// Advances and stores the moments, and leaves the masters' movements in the span.
using PackedAdvance = void (*)(PackedSpan& span, const UpdateScalars& scalars);

// Moves and stores the masters. For a scaled master it returns the bits of their amax, for a split one at
// least kInfinityBits if any is not finite, and for floats 0.
using PackedMove = std::uint32_t (*)(PackedSpan& span, const UpdateScalars& scalars);

// Null where the instruction set has no kernel for the storage. There always is one for fp32.
PackedAdvance packed_advance_for(InstructionSet instruction_set, Storage grad);
PackedMove packed_move_for(InstructionSet instruction_set, Storage master);

}  // namespace fp8opt::detail
