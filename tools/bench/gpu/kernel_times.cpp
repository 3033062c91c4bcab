// A graph tells which kernels the work launches. They are then launched by hand, with an event after each.
#include "tools/bench/gpu/kernel_times.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "fp8opt/detail/tensor/cuda/stream.h"
#include "tools/bench/paired_times.h"

namespace fp8opt::tools {
namespace {

void check(cudaError_t status) { detail::check_cuda(status, "timing the kernels"); }

// "update" for "void fp8opt::detail::gpu::update_kernel<...>(...)".
std::string short_name(const void* kernel) {
  const char* mangled = nullptr;
  check(cudaFuncGetName(&mangled, kernel));
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  std::string name = demangled ? demangled.get() : mangled;
  name.resize(std::min(name.size(), name.find("_kernel")));
  return name.substr(name.rfind(':') + 1);
}

// The launches' arguments belong to the graph.
std::vector<cudaKernelNodeParams> launches_of(cudaGraph_t graph) {
  std::vector<cudaKernelNodeParams> launches;
  cudaGraphNode_t node = nullptr;
  std::size_t count = 1;
  check(cudaGraphGetRootNodes(graph, &node, &count));
  while (count != 0) {
    check(cudaGraphKernelNodeGetParams(node, &launches.emplace_back()));
    cudaGraphEdgeData edge{};
#if CUDART_VERSION >= 13000
    check(cudaGraphNodeGetDependentNodes(node, &node, &edge, &count));
#else
    check(cudaGraphNodeGetDependentNodes_v2(node, &node, &edge, &count));
#endif
  }
  return launches;
}

}  // namespace

std::vector<KernelTime> kernel_times(cudaStream_t stream, int rounds, const std::function<void()>& work) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  work();
  check(cudaStreamEndCapture(stream, &graph));
  const std::vector<cudaKernelNodeParams> launches = launches_of(graph);

  // All rounds are queued at once, so that no kernel waits for the host.
  std::vector<cudaEvent_t> events(rounds * launches.size() + 1);
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event));
  check(cudaEventRecord(events[0], stream));
  for (std::size_t i = 1; i < events.size(); ++i) {
    const cudaKernelNodeParams& launch = launches[(i - 1) % launches.size()];
    check(cudaLaunchKernel(launch.func, launch.gridDim, launch.blockDim, launch.kernelParams,
                           launch.sharedMemBytes, stream));
    check(cudaEventRecord(events[i], stream));
  }
  check(cudaStreamSynchronize(stream));

  std::vector<KernelTime> times;
  for (std::size_t kernel = 0; kernel < launches.size(); ++kernel) {
    std::vector<double> seconds;
    for (std::size_t i = kernel; i + 1 < events.size(); i += launches.size()) {
      float elapsed_ms = 0;
      check(cudaEventElapsedTime(&elapsed_ms, events[i], events[i + 1]));
      seconds.push_back(1e-3 * elapsed_ms);
    }
    const std::string name = short_name(launches[kernel].func);
    auto same = std::ranges::find(times, name, &KernelTime::name);
    if (same == times.end()) same = times.insert(same, {name, 0});
    same->seconds += median(seconds);
  }
  for (cudaEvent_t event : events) check(cudaEventDestroy(event));
  check(cudaGraphDestroy(graph));
  return times;
}

}  // namespace fp8opt::tools
