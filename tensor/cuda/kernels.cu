#include "tensor/cuda/kernels.h"

#include <cstring>

#include "fp8opt/detail/tensor/scales.h"
#include "tensor/cuda/panels.h"
#include "tensor/written_weight.h"

namespace fp8opt::detail {
namespace gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 5;
constexpr int kResidentFollowers = 12;  // each of their threads has only one element in flight

struct SmallBytes {
  std::uint8_t values[Device::kSmallUpload];
};

__global__ void small_upload_kernel(std::uint8_t* destination, const __grid_constant__ SmallBytes bytes) {
  __stwb(destination + threadIdx.x, bytes.values[threadIdx.x]);
}

__global__ void scale_task_kernel(const __grid_constant__ ScaleTask task) { run_scale_task(task); }

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    amax_kernel(const __grid_constant__ TensorRef source, Range range, std::uint32_t* amax_bits) {
  std::uint32_t amax = 0;
  for_each_run_of_grid<kThreads>(range, [&](Run run) {
    RunValues values;
    load<SourceForms>(source, run, values);
    amax = scalar::max_bits(amax, scalar::to_bits(amax_of(values)));
  });
  raise_from_warp(amax_bits, amax);
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    cast_kernel(const __grid_constant__ TensorRef source, const __grid_constant__ TensorRef destination,
                Range range, CastSettings settings) {
  const Rounding rounding = rounding_of(settings);
  for_each_run_of_grid<kThreads>(range, [&](Run run) {
    RunValues values;
    load<SourceForms>(source, run, values);
    store<FormSet<kWritableStorages>>(destination, run, rounding.from(run.begin), values);
  });
}

__global__ void __launch_bounds__(kThreads, kResidentFollowers)
    follow_weight_kernel(const __grid_constant__ TensorRef weight, const __grid_constant__ TensorRef master,
                         Range range) {
  const std::int64_t stride = std::int64_t{gridDim.x} * kThreads;
  const std::int64_t first = range.begin + std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  for (std::int64_t element = first; element < range.end; element += stride)
    follow_element(weight, master, element);
}

unsigned grid_for(const CudaStream& stream, Range range) {
  return stream.grid_for(ceil_div(range.size(), kThreads * kRunLength), kResidentBlocks);
}

}  // namespace
}  // namespace gpu

void preload_tensor_kernels(const CudaStream& stream) {
  stream.preload(gpu::small_upload_kernel);
  stream.preload(gpu::amax_kernel);
  stream.preload(gpu::cast_kernel);
  stream.preload(gpu::follow_weight_kernel);
  stream.preload(gpu::scale_task_kernel);
  preload_panel_kernels(stream);
}

void launch_small_upload(const CudaStream& stream, void* destination, const void* host, std::size_t bytes) {
  FP8OPT_CHECK(bytes <= Device::kSmallUpload);
  gpu::SmallBytes copy{};
  std::memcpy(copy.values, host, bytes);
  stream.launch("writing to device memory", gpu::small_upload_kernel, 1, bytes,
                static_cast<std::uint8_t*>(destination), copy);
}

void launch_scale_task(const CudaStream& stream, const ScaleTask& task) {
  stream.launch("choosing a scale", gpu::scale_task_kernel, 1, 1, task);
}

void launch_amax(const CudaStream& stream, const TensorRef& source, Range range, std::uint32_t* amax_bits) {
  stream.launch("taking an amax", gpu::amax_kernel, gpu::grid_for(stream, range), gpu::kThreads, source,
                range, amax_bits);
}

void launch_follow_weight(const CudaStream& stream, const TensorRef& weight, const TensorRef& master,
                          Range range) {
  const unsigned grid = stream.grid_for(ceil_div(range.size(), gpu::kThreads), gpu::kResidentFollowers);
  stream.launch("updating a master from its changed weight", gpu::follow_weight_kernel, grid, gpu::kThreads,
                weight, master, range);
}

void launch_cast(const CudaStream& stream, const TensorRef& source, const TensorRef& destination, Range range,
                 const CastSettings& settings) {
  if (settings.arrangement.any() || gpu::needs_panels(destination)) {
    launch_panel_cast(stream, source, destination, range, settings);
    return;
  }
  stream.launch("casting a tensor", gpu::cast_kernel, gpu::grid_for(stream, range), gpu::kThreads, source,
                destination, range, settings);
}

}  // namespace fp8opt::detail
