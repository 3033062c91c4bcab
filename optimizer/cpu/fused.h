// Kernels for whole blocks in the common formats. They give the bits of the tile operations, but keep several
// arrays in registers at once.
#pragma once

#include <cstdint>

#include "fp8opt/detail/optimizer/decide.h"
#include "tensor/cpu/tiles.h"

namespace fp8opt::detail {

// The master, the momentum and the variance.
inline constexpr int kFusedArrays = 3;
inline constexpr int kTileBlocks = kTile / kStateBlock;

// A tile's part of one array, from its first element.
struct TileArray {
  std::uint8_t* codes;
  std::uint8_t* scales;  // null for fp32
  float* values;         // the new ones, between the two kernels; for fp32, may be the codes
};

struct FusedTile {
  TileArray arrays[kFusedArrays];
  const std::uint8_t* grad;
  std::uint8_t* weight;
  int blocks;
  std::uint32_t whole_index[kTileBlocks];          // of each block's first element
  alignas(64) std::uint32_t amax[4][kTileBlocks];  // bits, of each array's new values; one row is padding
};

// Float bits, still to be reduced.
struct alignas(64) LaneMaxima {
  std::uint32_t bits[16] = {};
};

// Decodes the gradient and the state, applies AdamW, and fills the new values and their amax.
using AdvanceKernel = void (*)(FusedTile& tile, const UpdateScalars& scalars);

// For any other rule: one decodes the arrays that are not fp32, and one fills the amax afterwards.
using TileKernel = void (*)(FusedTile& tile);

// Stores the arrays that are not fp32, and raises master_amax to the stored masters if they are among them.
// Returns false, having written nothing, if values are not finite or do not suit the weight's scale.
using CommitKernel = bool (*)(const FusedTile& tile, const UpdateScalars& scalars, LaneMaxima& master_amax);

// What the kernels decode and store by themselves, besides fp32.
inline constexpr StorageSet kFusedGrads = set_of(DType::f16, DType::bf16);
inline constexpr StorageSet kFusedState[kFusedArrays] = {set_of(Storage::scaled_f16),
                                                         set_of(Storage::momentum_8),
                                                         set_of(Storage::variance_16, Storage::variance_8)};

// An array that is absent, or that the caller decodes or stores, counts as fp32.
struct FusedFormats {
  Storage grad = Storage::f32;
  Storage state[kFusedArrays] = {Storage::f32, Storage::f32, Storage::f32};
  bool writes_weight = false;  // as E4M3 with a power-of-two scale, from a scaled master
  bool is_adamw = false;
};

// Each is null where the instruction set or the formats have none.
struct FusedKernels {
  AdvanceKernel advance = nullptr;
  TileKernel decode = nullptr;
  TileKernel maxima = nullptr;
  CommitKernel commit = nullptr;
};

FusedKernels fused_kernels(InstructionSet instruction_set, const FusedFormats& formats);

}  // namespace fp8opt::detail
