// The small kernels between the passes.
#include "fp8opt/detail/optimizer/cuda/update_task.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "optimizer/parts.h"
#include "optimizer/release.h"

namespace fp8opt::detail {
namespace gpu {
namespace {

__global__ void decide_kernel(const __grid_constant__ PassArguments pass, bool veto,
                              std::uint32_t* fault_flag) {
  pass.clock->enter(Phase::update, ptx::nanoseconds());
  decide(pass.plan, veto);
  if (pass.plan.scalars->fault != 0) __stwb(fault_flag, 1U);
}

FP8OPT_DEVICE void prepare_scalars(const StepPlan& plan, int index, PreparedUpdate& prepared) {
  begin_update(plan, index);
  prepared.is_due = plan.states[index].change != Change::none;
  if (!prepared.is_due) return;
  const ParameterPlan& parameter = plan.parameters[index];
  prepared.scalars = update_scalars(plan, index);
  const bool has_other_blocks =
      has_blocks(parameter.grad.scaling) && !is_among(parameter.grad.storage(), kScaledGradients);
  prepared.grad_with_blocks = has_other_blocks ? &parameter.grad : nullptr;
  prepared.weight_amax = has_tensor_scale(parameter) ? plan.weight_amax + parameter.amax_slot : nullptr;
  prepared.average =
      parameter.average.empty() ? nullptr : reinterpret_cast<float*>(parameter.average.codes_at(0));
}

FP8OPT_DEVICE void prepare_array(const StepPlan& plan, int index, int which, PreparedUpdate& prepared) {
  const ParameterPlan& parameter = plan.parameters[index];
  const bool is_grad = which == PreparedUpdate::kGrad;
  const bool is_weight = which == PreparedUpdate::kWeight;
  const TensorRef& tensor = is_grad     ? parameter.grad
                            : is_weight ? parameter.weight
                            : which == PreparedUpdate::kMaster
                                ? parameter.master
                                : parameter.slots[which - PreparedUpdate::kFirstSlot];
  const bool is_touched =
      !tensor.empty() && (!is_weight || parameter.policy.weight == WeightWrite::with_master);
  // A gradient's other block scales are applied apart, through grad_with_blocks.
  prepared.arrays[which] =
      is_touched ? array_of(tensor, is_grad ? GradForms::kSet : ~StorageSet{0}) : Array{};
  const StorageSet storage = prepared.arrays[which].storage;
  const int extra_bytes = (storage & kWithScales) != 0 ? 1
                          : (storage & kSplitStorages) != 0
                              ? kStateBlock * traits_of(tensor.kept).remainder_bytes
                              : 0;
  prepared.block_bytes[which] = {
      static_cast<std::uint16_t>(is_touched ? code_bytes(tensor.dtype, kStateBlock) : 0),
      static_cast<std::uint16_t>(extra_bytes)};
  prepared.scale_invs[which] = is_weight                                   ? 1 / plan.states[index].next_scale
                               : is_touched && tensor.scale_inv != nullptr ? __ldca(tensor.scale_inv)
                                                                           : 1;
}

// A thread for each parameter, and a row of the grid for each array and one for the rest. Each is a chain of
// loads that wait for each other, so they run side by side.
__global__ void prepare_kernel(const __grid_constant__ PassArguments pass) {
  const StepPlan& plan = pass.plan;
  const int index = blockIdx.x * kWarp + threadIdx.x;
  if (blockIdx.y == 0 && index < plan.amax_count) plan.weight_amax[index] = 0;
  if (blockIdx.y == 1 && index < plan.tensor_sum_count) record_tensor_norm(plan, index);
  if (index >= plan.parameter_count) return;
  if (blockIdx.y == PreparedUpdate::kArrays) {
    prepare_scalars(plan, index, pass.updates[index]);
  } else {
    prepare_array(plan, index, blockIdx.y, pass.updates[index]);
  }
}

// Both of those for one released gradient, with a block for each row of that grid.
__global__ void decide_tensor_kernel(const __grid_constant__ PassArguments pass, int index) {
  if (blockIdx.x != PreparedUpdate::kArrays)
    return prepare_array(pass.plan, index, blockIdx.x, pass.updates[index]);
  decide_tensor(pass.plan, index);
  prepare_scalars(pass.plan, index, pass.updates[index]);
}

// A thread for each part, which puts the scratch among its parameter's arrays; see parts.h.
__global__ void prepare_parts_kernel(const __grid_constant__ PassArguments pass,
                                     const PreparedUpdate* of_parameters, const Part* parts, Range chosen,
                                     Stage stage) {
  const std::int64_t index = chosen.begin + std::int64_t{blockIdx.x} * kWarp + threadIdx.x;
  if (index >= chosen.end) return;
  const Part& part = parts[index];
  PreparedUpdate& prepared = pass.updates[index];
  prepared = of_parameters[part.parameter];
  const auto put = [&](int which, Array array, PreparedUpdate::BlockBytes bytes) {
    prepared.arrays[which] = array;
    prepared.block_bytes[which] = bytes;
    prepared.scale_invs[which] = 1;
  };
  const Array staged = part.staged == nullptr
                           ? prepared.arrays[PreparedUpdate::kMaster]
                           : Array{reinterpret_cast<std::uint8_t*>(part.staged - part.range.begin), nullptr,
                                   set_of(DType::f32)};
  constexpr PreparedUpdate::BlockBytes kStagedBytes{kStateBlock * sizeof(float), 0};
  constexpr int kFirstSlot = PreparedUpdate::kFirstSlot;
  if (advances_momentum(stage)) {
    put(PreparedUpdate::kMaster, prepared.arrays[kFirstSlot], prepared.block_bytes[kFirstSlot]);
    put(kFirstSlot, staged, kStagedBytes);
    put(PreparedUpdate::kWeight, {}, {});
    prepared.weight_amax = nullptr;
    prepared.average = nullptr;
    return;
  }
  put(PreparedUpdate::kGrad, staged, kStagedBytes);
  for (int slot = kFirstSlot; slot < PreparedUpdate::kArrays; ++slot) put(slot, {}, {});
  prepared.grad_with_blocks = nullptr;
  prepared.scalars.grad_factor = 1;
}

constexpr int kClosingThreads = 256;

__global__ void close_released_step_kernel(const __grid_constant__ PassArguments pass,
                                           std::uint32_t* fault_flag) {
  const StepPlan& plan = pass.plan;
  if (threadIdx.x == 0) {
    pass.clock->enter(Phase::update, ptx::nanoseconds());
    record_released_step(plan);
    if (plan.scalars->fault != 0) __stwb(fault_flag, 1U);
  }
  __syncthreads();  // the step is recorded
  for (int id = threadIdx.x; id < plan.tensor_sum_count; id += kClosingThreads) record_tensor_norm(plan, id);
  __syncthreads();  // the tally has been read
  for (int i = threadIdx.x; i < plan.tally_words(); i += kClosingThreads) plan.tally[i] = 0;
  for (int i = threadIdx.x; i < plan.parameter_count; i += kClosingThreads) forget_released(plan, i);
}

}  // namespace
}  // namespace gpu

std::size_t prepared_update_bytes() { return sizeof(PreparedUpdate); }

void launch_decide(const CudaUpdateLaunch& launch, bool veto, std::uint32_t* fault_flag) {
  const StepPlan& plan = launch.arguments.plan;
  const unsigned columns =
      std::max({plan.parameter_count, plan.amax_count, plan.tensor_sum_count}) / gpu::kWarp + 1;
  launch.run("deciding the step", gpu::decide_kernel, 1, 1, veto, fault_flag);
  launch.run("preparing the update", gpu::prepare_kernel, {columns, PreparedUpdate::kArrays + 1}, gpu::kWarp);
}

void launch_decide_tensor(const CudaUpdateLaunch& launch, int parameter) {
  launch.run("deciding on a gradient", gpu::decide_tensor_kernel, PreparedUpdate::kArrays + 1, 1, parameter);
}

void launch_prepare_parts(const CudaUpdateLaunch& launch, const PreparedUpdate* of_parameters,
                          const Part* parts, Range chosen, Stage stage) {
  launch.run("preparing a stage of the update", gpu::prepare_parts_kernel,
             static_cast<unsigned>(chosen.size() / gpu::kWarp + 1), gpu::kWarp, of_parameters, parts, chosen,
             stage);
}

void launch_close_released_step(const CudaUpdateLaunch& launch, std::uint32_t* fault_flag) {
  launch.run("closing the step", gpu::close_released_step_kernel, 1, gpu::kClosingThreads, fault_flag);
}

}  // namespace fp8opt::detail
