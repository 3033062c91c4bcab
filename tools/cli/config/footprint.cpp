#include "tools/cli/config/footprint.h"

#include <algorithm>

#include "comm/reduce/jobs.h"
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

std::int64_t kept_gradient_bytes(const WeightDescription& weight, const Recipe& recipe,
                                 const Config& config) {
  if (config.gradients == GradientMode::released) return 0;
  if (config.gradients == GradientMode::borrowed) return detail::code_bytes(recipe.dtype(), weight.size());
  return detail::wire_bytes(config.held_dtype, detail::round_up(weight.size(), detail::kWireBlock));
}

}  // namespace

std::optional<Footprint> footprint_of(const ModelDescription& model, const LayerPolicy& policy,
                                      const Config& config) {
  const detail::Algorithm algorithm(config.optimizer);
  Footprint total;
  for (const WeightDescription& weight : model.weights) {
    const TensorFormat format = policy.choose(weight.name, weight.shape).stored;
    const detail::StateLayout layout = detail::state_layout(config.state, format.dtype, weight.shape,
                                                            algorithm.slots(), algorithm.is_adam());
    if (layout.weight_is_master && detail::has_blocks(format.scaling)) return std::nullopt;
    total.weights += weight.copies * stored_bytes(weight, format);
    total.gradients += weight.copies * kept_gradient_bytes(weight, policy.recipe, config);
    total.state += weight.copies * layout.state_bytes(weight.size());
    total.checkpoint += weight.copies * layout.saved_bytes(weight.size());
  }
  return total;
}

std::int64_t largest_gradient_bytes(const ModelDescription& model, const Recipe& recipe) {
  std::int64_t largest = 0;
  for (const WeightDescription& weight : model.weights) largest = std::max(largest, weight.size());
  return detail::code_bytes(recipe.dtype(), largest);
}

Footprint mixed_precision_adamw(std::int64_t parameters) {
  return {.weights = 2 * parameters,
          .gradients = 2 * parameters,
          .state = 12 * parameters,
          .checkpoint = 12 * parameters};
}

}  // namespace fp8opt::cli
