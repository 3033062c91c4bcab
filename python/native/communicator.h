#pragma once

#include <memory>

#include "fp8opt/communicator.h"
#include "python/native/memory.h"

namespace fp8opt::python {

// Calls the methods of a fp8opt.torch._ranks.Transport, whose reductions work on PyTorch's current stream.
std::shared_ptr<Communicator> communicator_over(nb::object transport, Backend backend);

}  // namespace fp8opt::python
