#include <thrust/binary_search.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/system/cuda/execution_policy.h>

#include "base/log.h"
#include "fp8opt/detail/optimizer/cuda/passes.h"
#include "fp8opt/error.h"

namespace fp8opt::detail {

void fill_chunk_owners(const CudaStream& stream, const std::int64_t* first, std::int32_t parameter_count,
                       std::int32_t* owners, std::int64_t chunk_count) {
  const DeviceGuard guard(stream.device());
  // Thrust would take an error that the caller's thread still holds for its own. A lasting one comes again.
  if (const cudaError_t earlier = cudaGetLastError(); earlier != cudaSuccess) {
    log_info(std::string("cleared ") + cudaGetErrorName(earlier) + ", which an earlier CUDA call had left");
  }
  const thrust::counting_iterator<std::int64_t> chunks(0);
  try {
    // A chunk belongs to the first parameter that ends after it.
    thrust::upper_bound(thrust::cuda::par_nosync.on(stream.get()), first + 1, first + 1 + parameter_count,
                        chunks, chunks + chunk_count, owners);
  } catch (const std::runtime_error& error) {
    throw DeviceError(std::string("CUDA failed while setting up the optimizer: ") + error.what());
  }
}

}  // namespace fp8opt::detail
