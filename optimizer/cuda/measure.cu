// The first pass.
#include "optimizer/cuda/squares.h"

namespace fp8opt::detail {
namespace gpu {
namespace {

FP8OPT_DEVICE ExactSum* total_of(const StepPlan& plan, bool experts) {
  Tally& tally = *reinterpret_cast<Tally*>(plan.tally);
  return experts ? &tally.expert : &tally.dense;
}

// Each block of threads takes an equal share of consecutive chunks, and here those of one kind of parameter.
FP8OPT_DEVICE void add_share(const PassArguments& pass, bool experts, TeamSums& sums) {
  const StepPlan& plan = pass.plan;
  const Range all = pass.chunks.numbers;
  const std::int64_t last = all.begin + all.size() * (blockIdx.x + 1) / gridDim.x;
  for (std::int64_t chunk = all.begin + all.size() * blockIdx.x / gridDim.x; chunk < last;) {
    const int index = pass.chunks.owners[chunk];
    const ParameterPlan& parameter = plan.parameters[index];
    if (parameter.is_expert == experts && !parameter.grad.empty()) {
      if (!add_squares(parameter.grad, elements_of(pass, index, chunk, last), plan.counts(parameter), sums)) {
        plan.states[index].nonfinite = 1;
        atomicMax(reinterpret_cast<Word*>(plan.tally + kTallyHeaderWords + plan.rank), Word{~parameter.id});
        if (plan.tensor_sums != nullptr) plan.tensor_sums[parameter.id].is_nonfinite = 1;
      }
      if (plan.tensor_sums != nullptr) {
        TensorSum& own = plan.tensor_sums[parameter.id];
        if (threadIdx.x == 0) own.is_measured = 1;
        hand_in(sums, total_of(plan, experts), parameter.counts_in_norm ? &own.squares : nullptr);
      }
    }
    chunk = pass.chunks.first[index + 1];
  }
  hand_in(sums, total_of(plan, experts));
}

__global__ void __launch_bounds__(kNormThreads, kResidentNormBlocks)
    measure_kernel(const __grid_constant__ PassArguments pass) {
  __shared__ TeamSums sums;
  clear_sums(sums);
#pragma unroll 1
  for (int experts = 0; experts < 2; ++experts) add_share(pass, experts != 0, sums);
}

__global__ void clear_tally_kernel(const __grid_constant__ PassArguments pass) {
  const StepPlan& plan = pass.plan;
  if (threadIdx.x == 0) pass.clock->enter(Phase::measure, ptx::nanoseconds());
  for (int i = threadIdx.x; i < plan.tally_words(); i += kNormThreads) plan.tally[i] = 0;
  for (int i = threadIdx.x; i < plan.parameter_count; i += kNormThreads) plan.states[i].nonfinite = 0;
}

}  // namespace
}  // namespace gpu

void launch_clear_tally(const CudaUpdateLaunch& launch) {
  launch.run("clearing the gradient norm", gpu::clear_tally_kernel, 1, gpu::kNormThreads);
}

void launch_measure(const CudaUpdateLaunch& launch) {
  launch.run("measuring the gradients", gpu::measure_kernel,
             launch.stream.grid_for(launch.arguments.chunks.numbers.size(), gpu::kResidentNormBlocks),
             gpu::kNormThreads);
}

}  // namespace fp8opt::detail
