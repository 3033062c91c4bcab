// Kernels for whole blocks in the common formats. They give the bits of the tile operations, with fewer
// passes over a tile. Each is compiled for the storages of its own stage, so their numbers add up and do
// not multiply. Short loops are also quicker than a long one, whose instructions a processor cannot overlap.
#pragma once

#include <cstdint>

#include "fp8opt/detail/optimizer/decide.h"
#include "optimizer/cpu/block_numbers.h"
#include "tensor/cpu/tiles.h"

namespace fp8opt::detail {

// What a kernel does once for each tile, such as finding its blocks' scales, is shared by this many elements.
inline constexpr int kFusedTile = 2 * kTile;
inline constexpr int kTileBlocks = kFusedTile / kStateBlock;

// The master is array 0, and the slots follow it.
inline constexpr int kMaster = 0;
inline constexpr int kArrays = 1 + kMaxSlots;

// A tile's part of one array, from its first element.
struct TileArray {
  std::uint8_t* codes;  // for an array that the tile operations decode, its values
  std::uint8_t* scales;
  std::uint8_t* remainders;
  float* values;      // between the stages
  bool is_in_place;   // the values are the codes
  float scale;        // of the whole tensor's codes
  BlockNumbers amax;  // bits, of each block's new values
};

struct FusedTile {
  TileArray arrays[kArrays];
  TileArray grad;
  alignas(64) std::uint32_t master_amax[kMostLanes];  // bits, so far in the range, still to be reduced
  std::uint8_t* weight;
  float* roots;  // of AdamW's new variances; a run before them may be overwritten
  int momentum;  // which array the commit kernel takes for it, if any
  int variance;
  int blocks;
  std::uint32_t whole_index[kTileBlocks];  // of each block's first element
  UpdateScalars scalars;
  const void* functor;
};

// The rules that have kernels of their own.
enum class FusedRule : std::uint8_t { none, adamw, sgd, momentum, lion };

using TileKernel = void (*)(FusedTile& tile);
using ArrayKernel = void (*)(const FusedTile& tile, TileArray& array);

// Returns false, having written nothing, if the values are extreme or do not suit the weight's scale.
using CommitKernel = bool (*)(FusedTile& tile);

// The stages of a tile, in their order. Each function returns null for storages that have no kernel.
struct FusedKernels {
  // Fills the gradient's values, unscaled and clipped.
  TileKernel (*decode_gradient)(Storage grad);

  // Or, for AdamW, fills the roots, and the moments' values and amax.
  TileKernel (*advance_moments)(Storage grad, Storage m, Storage v);

  // The rest of the rule. It stores an fp32 or split master, and leaves the values of any other array, with
  // their amax if it has block scales. `weight` is a bf16 weight to write beside an fp32 master, or else
  // none.
  TileKernel (*advance_master)(FusedRule rule, Storage master, Storage weight);

  // Or, around any other rule, these fill the values of an array with block scales, and then their amax.
  ArrayKernel (*decode)(Storage storage);
  ArrayKernel measure;

  // Rounds a weight that is its own master. Only after advance_moments can it feed the error back.
  TileKernel (*store_own_master)(Storage master, bool feeds_back);

  // Stores the arrays with block scales, where fp32 stands for any that it is to leave alone. `weight` is an
  // E4M3 weight to write beside its master, or else none.
  CommitKernel (*commit)(Storage master, Storage m, Storage v, Storage weight);
};

// Null for an instruction set without vectors.
const FusedKernels* fused_kernels(InstructionSet instruction_set);

}  // namespace fp8opt::detail
