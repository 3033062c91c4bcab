// What follows the update: the weights' scales, and the casts that the update could not make.
#include "fp8opt/detail/optimizer/cuda/chunks.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "tensor/cuda/panels.h"

namespace fp8opt::detail {
namespace gpu {
namespace {

__global__ void settle_kernel(const __grid_constant__ PassArguments pass) {
  const int index = blockIdx.x * kWarp + threadIdx.x;
  // A chunk need not hold whole blocks of a matrix, so WeightWrite::after_range is left to the recast.
  if (index < pass.plan.parameter_count) settle_weight(pass.plan, index, WeightWrite::with_master);
}

// It is a step's last launch, so the block that finishes last stops the clock.
__global__ void __launch_bounds__(kSparseThreads, kResidentSparseBlocks)
    recast_kernel(const __grid_constant__ PassArguments pass, unsigned* finished_blocks) {
  const auto is_marked = [&](int index) {
    return (pass.plan.states[index].recast & kRecastWeight) != 0 &&
           !needs_panels(pass.plan.parameters[index].weight);
  };
  for_each_wanted_chunk(pass.chunks, is_marked, [&](int index, std::int64_t chunk) {
    const ParameterPlan& parameter = pass.plan.parameters[index];
    const float scale = pass.plan.states[index].scale;
    using Masters = FormSet<set_of(DType::f32) | (kMasterStorages & kScaledStorages)>;
    const Array master = array_of(parameter.master, Masters::kSet);
    const Array weight = array_of(parameter.weight, kCommonStorages);
    for_each_run(elements_of(pass, index, chunk, chunk + 1), 0, 1, [&](Run run) {
      RunValues values;
      decode<Masters>(master, fetch<Masters>(master, run), values);
      clear_tail(values, run);
      store<CommonForms>(weight, run, {scale}, values);
    });
  });
  __syncthreads();  // this block has finished
  if (threadIdx.x == 0 && atomicAdd(finished_blocks, 1U) == gridDim.x - 1) {
    *finished_blocks = 0;
    pass.clock->enter(Phase::idle, ptx::nanoseconds());
  }
}

// Which of the marked casts go by panels.
FP8OPT_DEVICE std::uint32_t panel_casts(const StepPlan& plan, int index) {
  const std::uint32_t recast = plan.states[index].recast;
  return needs_panels(plan.parameters[index].weight) ? recast : recast & kRecastTransposed;
}

// A block of threads for each of `shares`, which share out their parameter's panels.
__global__ void __launch_bounds__(kPanelThreads, kResidentPanels)
    recast_panels_kernel(const __grid_constant__ PassArguments pass, Chunks shares) {
  __shared__ PanelMemory memory;
  __shared__ Shared<Range> own_panels;
  const int index = shares.owners[blockIdx.x];
#pragma unroll 1
  for (std::uint32_t casts = panel_casts(pass.plan, index); casts != 0; casts &= casts - 1) {
    const PanelCast& cast = memory.cast.make([&] {
      const ParameterPlan& parameter = pass.plan.parameters[index];
      const bool transposed = (casts & kRecastWeight) == 0;
      return PanelCast(source_of_transposed(parameter), transposed ? parameter.transposed : parameter.weight,
                       parameter.owned, transposed ? transposing_into(parameter.transposed) : Arrangement{},
                       {pass.plan.states[index].scale});
    });
    const Range& panels =
        own_panels.make([&] { return share_of(shares, index, blockIdx.x, cast.panels.count()); });
    for (int i = 0; i < panels.size(); ++i) cast_panel(cast, panels.begin + i, memory);
  }
}

}  // namespace
}  // namespace gpu

bool has_panel_casts(const ParameterPlan& parameter) {
  return gpu::needs_panels(parameter.weight) || !parameter.transposed.empty();
}

void launch_finish_weights(const CudaUpdateLaunch& launch, const Chunks& panel_shares,
                           unsigned* finished_blocks) {
  const unsigned blocks = launch.arguments.plan.parameter_count / gpu::kWarp + 1;
  launch.run("settling the weights' scales", gpu::settle_kernel, blocks, gpu::kWarp);
  if (!panel_shares.numbers.empty()) {
    launch.run("casting the weights' blocks", gpu::recast_panels_kernel, panel_shares.numbers.end,
               gpu::kPanelThreads, panel_shares);
  }
  launch.run("casting the weights", gpu::recast_kernel,
             gpu::sparse_grid(launch.stream, launch.arguments.chunks), gpu::kSparseThreads, finished_blocks);
}

}  // namespace fp8opt::detail
