// Stands in for the CUDA kernels of reductions in a build without the CUDA Toolkit.
#include "comm/reduce/job_runner.h"
#include "fp8opt/error.h"

namespace fp8opt::detail {

std::shared_ptr<JobRunner> make_cuda_job_runner(const Context& /*context*/) {
  throw DeviceError("ranks on CUDA need a build of fp8opt with the CUDA Toolkit");
}

}  // namespace fp8opt::detail
