// The launches behind the CUDA Device. None of them waits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fp8opt/detail/tensor/cuda/stream.h"
#include "tensor/device.h"

namespace fp8opt::detail {

void preload_tensor_kernels(const CudaStream& stream);

// The bytes travel as the kernel's argument, so a graph captures their value. At most Device::kSmallUpload.
void launch_small_upload(const CudaStream& stream, void* destination, const void* host, std::size_t bytes);

void launch_scale_task(const CudaStream& stream, const ScaleTask& task);

// Ranges are not empty, here and below.
void launch_amax(const CudaStream& stream, const TensorRef& source, Range range, std::uint32_t* amax_bits);

void launch_cast(const CudaStream& stream, const TensorRef& source, const TensorRef& destination, Range range,
                 const CastSettings& settings);

void launch_follow_weight(const CudaStream& stream, const TensorRef& weight, const TensorRef& master,
                          Range range);

// The kernels of panels.h. preload_tensor_kernels and launch_cast turn to them by themselves.
void preload_panel_kernels(const CudaStream& stream);
void launch_panel_amax(const CudaStream& stream, const TensorRef& source, Arrangement arrangement,
                       std::uint32_t* amax_bits);
void launch_panel_cast(const CudaStream& stream, const TensorRef& source, const TensorRef& destination,
                       Range range, const CastSettings& settings);

}  // namespace fp8opt::detail
