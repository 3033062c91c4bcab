#include "tensor/device.h"

#include <algorithm>

#include "base/text.h"

namespace fp8opt::detail {

void Device::check_pointers(const TensorRef& tensor, std::string_view what) {
  for (const void* pointer : {tensor.data, static_cast<void*>(tensor.scale_inv), tensor.block_scales}) {
    if (pointer != nullptr) check_pointer(pointer, what);
  }
}

std::shared_ptr<Device> make_device(const Context& context) {
  switch (context.backend) {
    case Backend::cpu: return make_cpu_device(context);
    case Backend::cuda: return make_cuda_device(context);
  }
  fail("Context::backend: {} is not a Backend", static_cast<int>(context.backend));
}

std::vector<float> download_floats(const std::shared_ptr<Device>& device, const TensorRef& tensor,
                                   Range range) {
  constexpr std::int64_t kStagingElements = std::int64_t{1} << 18;
  const Buffer<float> staging(device, std::min(range.size(), kStagingElements), "reading a tensor");
  std::vector<float> values(range.size());
  for (std::int64_t begin = range.begin; begin < range.end; begin += kStagingElements) {
    const Range piece{begin, std::min(begin + kStagingElements, range.end)};
    device->cast(tensor, float_ref(staging.data(), tensor, piece), piece, {});
    device->download(&values[begin - range.begin], staging.data(), piece.size() * sizeof(float));
  }
  return values;
}

}  // namespace fp8opt::detail
