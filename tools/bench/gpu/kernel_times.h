#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <string>
#include <vector>

namespace fp8opt::tools {

struct KernelTime {
  std::string name;
  double seconds;
};

// Does the work `rounds` times, and gives the median time of each kernel that it launches, in order, and
// summed over its launches. The work has to be fit for a graph, and to launch nothing but kernels.
std::vector<KernelTime> kernel_times(cudaStream_t stream, int rounds, const std::function<void()>& work);

}  // namespace fp8opt::tools
