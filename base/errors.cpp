#include "base/errors.h"

namespace fp8opt::detail {
namespace {

const DeviceError kOutOfMemory("out of host memory");

}  // namespace

const DeviceError& out_of_memory() { return kOutOfMemory; }

}  // namespace fp8opt::detail
