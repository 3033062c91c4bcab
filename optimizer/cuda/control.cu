// The optional passes over gradients, and the kernel that only reads the clock.
#include "fp8opt/detail/optimizer/cuda/chunks.h"
#include "fp8opt/detail/tensor/cuda/store.h"

namespace fp8opt::detail {
namespace gpu {
namespace {

__global__ void __launch_bounds__(kSparseThreads, kResidentSparseBlocks)
    unscale_kernel(const __grid_constant__ PassArguments pass, float* const* destinations) {
  const auto is_marked = [&](int index) { return pass.plan.states[index].change != Change::none; };
  for_each_wanted_chunk(pass.chunks, is_marked, [&](int index, std::int64_t chunk) {
    const TensorRef destination{.data = destinations[index]};
    for_each_run(elements_of(pass, index, chunk, chunk + 1), 0, 1, [&](Run run) {
      RunValues values;
      load<ViewForms>(pass.plan.parameters[index].grad, run, values);
      store<FormsOf<DType::f32>>(destination, run, {pass.plan.scalars->grad_factor}, values);
    });
  });
}

// By one warp. Counting from an aligned address leaves only the first and the last run to go byte by byte.
FP8OPT_DEVICE void zero_bytes(void* memory, Range bytes) {
  std::uint8_t* start = static_cast<std::uint8_t*>(memory) + bytes.begin;
  const auto skew = static_cast<int>(reinterpret_cast<std::uintptr_t>(start) % kVectorBytes);
  for_each_run({-skew, bytes.size()}, 0, 1, [&](Run run) {
    const std::uint32_t zeros[kRunLength / 4] = {};
    if (run.begin < 0) run = {0, run.count > skew ? run.count - skew : 0};
    store_words<1>(start, run, zeros);
  });
}

// Block scales go too, or one that records an overflow would outlive it.
__global__ void __launch_bounds__(kSparseThreads, kResidentSparseBlocks)
    zero_gradients_kernel(const __grid_constant__ PassArguments pass, Chunks chunks) {
  const auto has_grad = [&](int index) { return !pass.plan.parameters[index].grad.empty(); };
  for_each_wanted_chunk(chunks, has_grad, [&](int index, std::int64_t chunk) {
    const TensorRef& grad = pass.plan.parameters[index].grad;
    zero_bytes(grad.data, share_of(chunks, index, chunk, code_bytes(grad.dtype, grad.size())));
    if (grad.block_scales == nullptr) return;
    zero_bytes(grad.block_scales,
               share_of(chunks, index, chunk, block_scale_bytes(grad.scaling, grad.rows, grad.cols)));
  });
}

__global__ void enter_phase_kernel(const __grid_constant__ PassArguments pass, Phase phase) {
  pass.clock->enter(phase, ptx::nanoseconds());
}

}  // namespace
}  // namespace gpu

std::int64_t chunk_elements() { return gpu::kChunk; }

void launch_unscale_gradients(const CudaUpdateLaunch& launch, float* const* destinations) {
  launch.run("unscaling the gradients", gpu::unscale_kernel,
             gpu::sparse_grid(launch.stream, launch.arguments.chunks), gpu::kSparseThreads, destinations);
}

void launch_zero_gradients(const CudaUpdateLaunch& launch, const Chunks& whole_tensors) {
  launch.run("zeroing the gradients", gpu::zero_gradients_kernel,
             gpu::sparse_grid(launch.stream, whole_tensors), gpu::kSparseThreads, whole_tensors);
}

void launch_enter_phase(const CudaUpdateLaunch& launch, Phase phase) {
  launch.run("timing a phase", gpu::enter_phase_kernel, 1, 1, phase);
}

}  // namespace fp8opt::detail
