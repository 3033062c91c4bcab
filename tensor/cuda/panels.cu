#include "tensor/cuda/panels.h"

#include "tensor/cuda/kernels.h"

namespace fp8opt::detail {
namespace gpu {
namespace {

__global__ void __launch_bounds__(kPanelThreads, kResidentPanels)
    cast_panels_kernel(const __grid_constant__ TensorRef source,
                       const __grid_constant__ TensorRef destination, Range range, CastSettings settings) {
  __shared__ PanelMemory memory;
  const PanelCast& cast = memory.cast.make(
      [&] { return PanelCast(source, destination, range, settings.arrangement, rounding_of(settings)); });
  for (std::int64_t index = blockIdx.x; index < cast.panels.count(); index += gridDim.x) {
    cast_panel(cast, index, memory);
  }
}

__global__ void __launch_bounds__(kPanelThreads, kResidentPanels)
    amax_of_panels_kernel(const __grid_constant__ TensorRef source, Arrangement arrangement,
                          std::uint32_t* amax_bits) {
  __shared__ PanelMemory memory;
  const PanelCast& cast =
      memory.cast.make([&] { return PanelCast(source, source, source.all(), arrangement, {}); });
  std::uint32_t amax = 0;
  for (std::int64_t index = blockIdx.x; index < cast.panels.count(); index += gridDim.x) {
    const Panel& panel = memory.panel.make([&] { return Panel(cast.panels, index); });
#pragma unroll 1
    for (int first_row = 0; first_row < panel.to.rows; first_row += kSlabRows) {
      const SlabRun own = load_slab(cast, panel, first_row, memory);
      amax = scalar::max_bits(amax, scalar::to_bits(amax_of(own.values)));
    }
  }
  raise_from_warp(amax_bits, amax);
}

}  // namespace
}  // namespace gpu

void preload_panel_kernels(const CudaStream& stream) {
  stream.preload(gpu::cast_panels_kernel);
  stream.preload(gpu::amax_of_panels_kernel);
}

void launch_panel_amax(const CudaStream& stream, const TensorRef& source, Arrangement arrangement,
                       std::uint32_t* amax_bits) {
  const gpu::Panels panels(source, source, source.all(), arrangement);
  stream.launch("taking an amax", gpu::amax_of_panels_kernel,
                stream.grid_for(panels.count(), gpu::kResidentPanels), gpu::kPanelThreads, source,
                arrangement, amax_bits);
}

void launch_panel_cast(const CudaStream& stream, const TensorRef& source, const TensorRef& destination,
                       Range range, const CastSettings& settings) {
  const gpu::Panels panels(source, destination, range, settings.arrangement);
  stream.launch("casting a tensor", gpu::cast_panels_kernel,
                stream.grid_for(panels.count(), gpu::kResidentPanels), gpu::kPanelThreads, source,
                destination, range, settings);
}

}  // namespace fp8opt::detail
