#include "tensor/device.h"

#include "base/text.h"

namespace fp8opt::detail {

std::shared_ptr<Device> make_device(const Context& context) {
  switch (context.backend) {
    case Backend::cpu: return make_cpu_device(context);
    case Backend::cuda: return make_cuda_device(context);
  }
  fail("Context::backend: {} is not a Backend", static_cast<int>(context.backend));
}

}  // namespace fp8opt::detail
