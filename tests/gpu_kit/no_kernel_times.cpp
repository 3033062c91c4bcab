// The emulation's graphs cannot be read, and its kernels' times would mean nothing.
#include "tools/bench/gpu/kernel_times.h"

namespace fp8opt::tools {

std::vector<KernelTime> kernel_times(cudaStream_t /*stream*/, int /*rounds*/,
                                     const std::function<void()>& /*work*/) {
  return {};
}

}  // namespace fp8opt::tools
