// All that the update of one chunk needs, which a block of threads works out once and keeps in shared memory.
#pragma once

#include <cstdint>

#include "fp8opt/detail/optimizer/cuda/chunks.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "fp8opt/detail/tensor/cuda/forms.h"
#include "fp8opt/detail/tensor/cuda/shared.h"

namespace fp8opt::detail::gpu {

inline constexpr int kUpdateThreads = FP8OPT_TUNE_THREADS;
static_assert(kUpdateThreads % kWarp == 0 && kUpdateThreads > kWarp, "see UpdateTask::fill");

// It has no constructor, as none may run in shared memory.
struct UpdateTask {
  static constexpr int kGrad = 0;
  static constexpr int kMaster = 1;
  static constexpr int kWeight = 2;
  static constexpr int kFirstSlot = 3;
  static constexpr int kArrays = kFirstSlot + kMaxSlots;

  // Counted from the chunk's first element. One that the update does not touch has no storage.
  Array arrays[kArrays];
  float scale_invs[kArrays];
  Shared<UpdateScalars> scalars;
  std::uint32_t whole_index[kChunk / kStateBlock];  // of each block's first element, in the whole tensor

  const TensorRef* grad_with_blocks;  // null unless the gradient has block scales
  std::int64_t begin;
  int count;
  bool is_aligned;  // in every array
  WeightWrite weight_write;

  // The whole block takes part, and a barrier has to follow.
  FP8OPT_DEVICE void fill(const PassArguments& pass, int index, std::int64_t chunk) {
    const ParameterPlan& parameter = pass.plan.parameters[index];
    const Range range = elements_of(pass, index, chunk, chunk + 1);
    if (threadIdx.x < kWarp) {
      fill_arrays(parameter, range);
      return;
    }
    const int helper = static_cast<int>(threadIdx.x) - kWarp;
    scalars.copy(pass.updates[index], helper, kUpdateThreads - kWarp);
    for (int block = helper; block < kChunk / kStateBlock; block += kUpdateThreads - kWarp) {
      const std::int64_t first = range.begin + block * kStateBlock;
      whole_index[block] = static_cast<std::uint32_t>(parameter.placement.whole_index(first));
    }
  }

 private:
  // By one warp, with a lane for each array.
  FP8OPT_DEVICE void fill_arrays(const ParameterPlan& parameter, Range range) {
    const int lane = static_cast<int>(threadIdx.x);
    Array array{};
    float scale_inv = 1;
    if (lane < kArrays && (lane != kWeight || parameter.policy.weight == WeightWrite::with_master)) {
      const TensorRef& tensor = lane == kGrad     ? parameter.grad
                                : lane == kMaster ? parameter.master
                                : lane == kWeight ? parameter.weight
                                                  : parameter.slots[lane - kFirstSlot];
      // A gradient's block scales are applied apart, through grad_with_blocks.
      const Storage storage = tensor.kept != Storage::none ? tensor.kept : plain_storage(tensor.dtype);
      if (!tensor.empty()) array = array_as(storage, tensor, range.begin);
      if (lane != kWeight && tensor.scale_inv != nullptr) scale_inv = __ldca(tensor.scale_inv);
    }
    const bool misaligned = __any_sync(kAllLanes, !gpu::is_aligned(array.codes));
    if (lane >= kArrays) return;
    arrays[lane] = array;
    scale_invs[lane] = scale_inv;
    if (lane != 0) return;
    grad_with_blocks = has_blocks(parameter.grad.scaling) ? &parameter.grad : nullptr;
    begin = range.begin;
    count = static_cast<int>(range.size());
    is_aligned = !misaligned;
    weight_write = parameter.policy.weight;
  }
};

}  // namespace fp8opt::detail::gpu
