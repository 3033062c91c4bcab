// Stands in for the whole CUDA backend in a build without the CUDA Toolkit.
#include "comm/reduce/courier.h"
#include "comm/reduce/job_runner.h"
#include "fp8opt/error.h"
#include "optimizer/engine.h"

namespace fp8opt::detail {

constexpr const char* kNoCuda =
    "the context asks for CUDA, but fp8opt was built without the CUDA Toolkit; build it again with nvcc on "
    "the PATH and -DFP8OPT_CUDA=ON";

std::shared_ptr<Device> make_cuda_device(const Context& /*context*/) { throw DeviceError(kNoCuda); }
std::shared_ptr<JobRunner> make_cuda_job_runner(const Context& /*context*/) { throw DeviceError(kNoCuda); }
std::unique_ptr<Courier> make_cuda_courier(const Link& /*link*/, const Context& /*context*/) {
  throw DeviceError(kNoCuda);
}
std::unique_ptr<Engine> make_cuda_engine(const EngineSetup& /*setup*/) { throw DeviceError(kNoCuda); }

}  // namespace fp8opt::detail
