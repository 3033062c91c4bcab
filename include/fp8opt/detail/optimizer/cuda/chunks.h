// How kernels find their share of the parameters.
#pragma once

#include <cstdint>

#include "fp8opt/detail/optimizer/cuda/passes.h"
#include "fp8opt/detail/optimizer/cuda/tuning.h"
#include "fp8opt/detail/tensor/cuda/ptx.h"
#include "fp8opt/detail/tensor/cuda/words.h"

namespace fp8opt::detail::gpu {

inline constexpr int kChunk = FP8OPT_TUNE_CHUNK;
static_assert(kChunk % kStateBlock == 0);

// The elements of a parameter in the chunks from `first`, which is its own, up to `last`.
FP8OPT_DEVICE Range elements_of(const PassArguments& pass, int parameter, std::int64_t first,
                                std::int64_t last) {
  const Range owned = pass.plan.parameters[parameter].owned;
  const std::int64_t begin = owned.begin + (first - pass.chunks.first[parameter]) * kChunk;
  const std::int64_t end = begin + (last - first) * kChunk;
  return {begin, end < owned.end ? end : owned.end};
}

// The part of a parameter's `total` things that falls to one of its chunks.
FP8OPT_DEVICE Range share_of(const Chunks& chunks, int parameter, std::int64_t chunk, std::int64_t total) {
  const std::int64_t count = chunks.first[parameter + 1] - chunks.first[parameter];
  const std::int64_t own = chunk - chunks.first[parameter];
  return {total * own / count, total * (own + 1) / count};
}

// The launch of a pass that gives a warp to each chunk.
inline constexpr int kSparseThreads = 128;
inline constexpr int kResidentSparseBlocks = 5;

inline unsigned sparse_grid(const CudaStream& stream, const Chunks& chunks) {
  return stream.grid_for(ceil_div(chunks.numbers.size(), kSparseThreads / kWarp), kResidentSparseBlocks);
}

// Calls body(parameter, chunk) for this warp's chunks of the parameters that are `wanted`. Each lane looks at
// another chunk, so that a pass with little or nothing to do is soon over.
template <class Wanted, class Body>
FP8OPT_DEVICE void for_each_wanted_chunk(const Chunks& chunks, const Wanted& wanted, const Body& body) {
  const std::int64_t warps = gridDim.x * (blockDim.x / kWarp);
  for (std::int64_t first = chunks.numbers.begin + blockIdx.x + threadIdx.x / kWarp * gridDim.x;
       first < chunks.numbers.end; first += warps * kWarp) {
    const std::int64_t candidate = first + threadIdx.x % kWarp * warps;
    const bool is_wanted = candidate < chunks.numbers.end && wanted(chunks.owners[candidate]);
    for (unsigned lanes = __ballot_sync(kAllLanes, is_wanted); lanes != 0; lanes &= lanes - 1) {
      const std::int64_t chunk = first + (__ffs(static_cast<int>(lanes)) - 1) * warps;
      body(chunks.owners[chunk], chunk);
    }
  }
}

}  // namespace fp8opt::detail::gpu
