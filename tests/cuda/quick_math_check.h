// Kernels that compare the quick roots and quotients with the instructions that IEEE 754 defines.
#pragma once

#include <cstdint>

#include "fp8opt/detail/tensor/cuda/stream.h"

namespace fp8opt::test {

// Each sets *wrong, which is device memory, if a result differs.

// For the floats whose bits are multiples of `stride`.
void check_roots(const detail::CudaStream& stream, std::uint32_t stride, std::uint32_t* wrong);

// For divisors whose bits are multiples of `stride`, each under several dividends.
void check_quotients(const detail::CudaStream& stream, std::uint32_t stride, std::uint32_t* wrong);

}  // namespace fp8opt::test
