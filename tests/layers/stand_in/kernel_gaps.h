// A real cuBLASLt lacks kernels for some products that its manual allows, and which ones depends on the
// version, the GPU and the shape. Tests choose them here.
#pragma once

#include <cublasLt.h>

#include <cstdint>
#include <functional>

namespace fp8opt::emulation {

struct Kernel {
  cudaDataType_t operands;
  cudaDataType_t result;
  bool adds_bias;
};

struct KernelGap {
  enum class Report : std::uint8_t { by_heuristic, by_empty_list, by_matmul };

  std::function<bool(const Kernel&)> contains;
  Report report = Report::by_heuristic;
};

inline KernelGap kernel_gap;

// Calls of the heuristic so far.
inline int kernel_searches = 0;

}  // namespace fp8opt::emulation
