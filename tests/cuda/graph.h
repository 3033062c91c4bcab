#pragma once

#include <functional>

#include "fp8opt/detail/tensor/cuda/stream.h"
#include "tests/support/backend.h"

namespace fp8opt::test {

// Captures what the work queues on the tests' stream.
class Graph {
 public:
  explicit Graph(const std::function<void()>& work) {
    detail::check_cuda(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "capturing");
    work();
    detail::check_cuda(cudaStreamEndCapture(stream_, &graph_), "capturing");
    detail::check_cuda(cudaGraphInstantiate(&executable_, graph_), "instantiating");
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() {
    cudaGraphExecDestroy(executable_);
    cudaGraphDestroy(graph_);
  }

  void replay() const { detail::check_cuda(cudaGraphLaunch(executable_, stream_), "replaying"); }

 private:
  cudaStream_t stream_ = static_cast<cudaStream_t>(test_context().stream);
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace fp8opt::test
