// What the update needs, worked out once for each parameter, and kept in shared memory for each chunk.
#pragma once

#include <cstdint>

#include "fp8opt/detail/optimizer/cuda/chunks.h"
#include "fp8opt/detail/tensor/cuda/forms.h"
#include "fp8opt/detail/tensor/cuda/shared.h"

namespace fp8opt::detail {

// The launch after decide writes it.
struct PreparedUpdate {
  static constexpr int kGrad = 0;
  static constexpr int kWeight = 1;
  static constexpr int kMaster = 2;  // the state's arrays start here
  static constexpr int kFirstSlot = 3;
  static constexpr int kArrays = kFirstSlot + kMaxSlots;

  struct BlockBytes {
    std::uint16_t codes;
    std::uint16_t extra;
  };

  gpu::Array arrays[kArrays];  // one that the update does not touch has no storage
  BlockBytes block_bytes[kArrays];
  float scale_invs[kArrays];  // the weight's is that of its new codes
  UpdateScalars scalars;
  const TensorRef* grad_with_blocks;  // null unless the gradient has block scales that GradForms lacks
  std::uint32_t* weight_amax;         // null unless the weight has a scale
  float* average;                     // the address of its element 0, if there is one
  bool is_due;                        // without it, nothing else is set
};

namespace gpu {

using GradForms = FormSet<kPlainStorages | kScaledGradients>;

inline constexpr int kUpdateThreads = FP8OPT_TUNE_THREADS;
static_assert(kUpdateThreads % kWarp == 0);

// It has no constructor, as none may run in shared memory.
struct UpdateTask {
  static constexpr int kBlocks = kChunk / kStateBlock;

  alignas(kVectorBytes) Shared<PreparedUpdate> prepared;
  alignas(kVectorBytes) Array arrays[PreparedUpdate::kArrays];  // counted from the chunk's first element
  std::uint32_t whole_index[kBlocks];  // of each block's first element, in the whole tensor

  // A warp finds only four at a time, so they wait here until they fill sectors.
  std::uint8_t new_scales[PreparedUpdate::kArrays][kBlocks];

  std::int64_t begin;
  int count;

  // The whole block takes part, and a barrier has to follow.
  FP8OPT_DEVICE void fill(const PassArguments& pass, std::int64_t chunk) {
    const int index = pass.chunks.owners[chunk];
    const Range range = elements_of(pass, index, chunk, chunk + 1);
    prepared.copy<kUpdateThreads>(pass.updates[index]);
    for_each_share<kBlocks, kUpdateThreads>(threadIdx.x, [&](unsigned block) {
      const Placement& placement = pass.plan.parameters[index].placement;
      whole_index[block] =
          static_cast<std::uint32_t>(placement.whole_index(range.begin + block * kStateBlock));
    });
    if (threadIdx.x >= PreparedUpdate::kArrays) return;
    FP8OPT_CHECK(range.begin % kStateBlock == 0);
    const std::uint64_t blocks = static_cast<std::uint64_t>(range.begin) / kStateBlock;
    const Array& whole = pass.updates[index].arrays[threadIdx.x];
    const PreparedUpdate::BlockBytes bytes = pass.updates[index].block_bytes[threadIdx.x];
    arrays[threadIdx.x] = {whole.codes + blocks * bytes.codes, whole.extra + blocks * bytes.extra,
                           whole.storage};
    if (threadIdx.x != 0) return;
    begin = range.begin;
    count = static_cast<int>(range.size());
  }

  FP8OPT_DEVICE const Array& array(int index) const { return arrays[index]; }
  FP8OPT_DEVICE const UpdateScalars& scalars() const { return prepared->scalars; }

  // The state's arrays always are, unless a master is the weight or the first slot is a Part's scratch.
  FP8OPT_DEVICE bool is_aligned() const {
    const auto address = [&](int index) { return reinterpret_cast<std::uintptr_t>(array(index).codes); };
    return (address(PreparedUpdate::kGrad) | address(PreparedUpdate::kWeight) |
            address(PreparedUpdate::kMaster) | address(PreparedUpdate::kFirstSlot)) %
               kVectorBytes ==
           0;
  }

  // The whole block takes part, after a barrier, with a warp for each array.
  FP8OPT_DEVICE void store_scales() const {
    constexpr int kOfState = PreparedUpdate::kArrays - PreparedUpdate::kMaster;
    for_each_share<kOfState, kUpdateThreads / kWarp>(threadIdx.x / kWarp, [&](unsigned place) {
      const int index = PreparedUpdate::kMaster + static_cast<int>(place);
      if ((array(index).storage & kWithScales) == 0) return;
      for_each_share<kBlocks, kWarp>(threadIdx.x % kWarp, [&](unsigned block) {
        if (static_cast<int>(block) * kStateBlock >= count) return;
        __stwb(array(index).extra + block, new_scales[index][block]);
      });
    });
  }
};

}  // namespace gpu
}  // namespace fp8opt::detail
