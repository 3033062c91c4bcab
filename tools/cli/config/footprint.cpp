#include "tools/cli/config/footprint.h"

#include "fp8opt/detail/tensor/format.h"
#include "optimizer/algorithm.h"
#include "optimizer/state_layout.h"

namespace fp8opt::cli {
namespace {

std::int64_t stored_bytes(const WeightDescription& weight, const TensorFormat& format) {
  const std::int64_t codes = detail::code_bytes(format.dtype, weight.size());
  if (detail::format_of(format.dtype).bits >= 16) return codes;
  const bool has_tensor_scale = !detail::has_blocks(format.scaling) || format.dtype == DType::e2m1;
  return codes + detail::block_scale_bytes(format.scaling, weight.shape.front(), weight.shape.back()) +
         (has_tensor_scale ? std::int64_t{sizeof(float)} : 0);
}

}  // namespace

std::optional<Footprint> footprint_of(const ModelDescription& model, const LayerPolicy& policy,
                                      const OptimizerConfig& optimizer, StatePrecision state) {
  const detail::Algorithm algorithm(optimizer);
  Footprint total;
  for (const WeightDescription& weight : model.weights) {
    const TensorFormat format = policy.choose(weight.name, weight.shape).stored;
    const detail::StateLayout layout =
        detail::state_layout(state, format.dtype, weight.shape, algorithm.slots(), algorithm.is_adam());
    if (layout.weight_is_master && detail::has_blocks(format.scaling)) return std::nullopt;
    total.weights += weight.copies * stored_bytes(weight, format);
    total.gradients += weight.copies * detail::code_bytes(policy.recipe.dtype(), weight.size());
    total.state += weight.copies * layout.state_bytes(weight.size());
    total.checkpoint += weight.copies * layout.saved_bytes(weight.size());
  }
  return total;
}

Footprint mixed_precision_adamw(std::int64_t parameters) {
  return {.weights = 2 * parameters,
          .gradients = 2 * parameters,
          .state = 12 * parameters,
          .checkpoint = 12 * parameters};
}

}  // namespace fp8opt::cli
