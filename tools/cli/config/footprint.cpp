#include "tools/cli/config/footprint.h"

#include <algorithm>

#include "comm/reduce/jobs.h"
#include "fp8opt/detail/tensor/format.h"
#include "optimizer/algorithms.h"
#include "optimizer/groups.h"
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

std::vector<GroupShare> group_shares(const ModelDescription& model, Config config) {
  const detail::Algorithms algorithms(config, {});
  std::vector<GroupShare> shares{{"", algorithms.of(0).name(), std::nullopt}};
  for (const ParameterGroup& group : config.groups)
    shares.push_back({group.name, algorithms.of(static_cast<int>(shares.size())).name(), group.state});
  for (const WeightDescription& weight : model.weights) {
    GroupShare& share = shares[detail::choose_group(config, 0, {weight.name}, weight.shape)];
    share.tensors += weight.copies;
    share.parameters += weight.copies * weight.size();
  }
  return shares;
}

std::optional<Footprint> footprint_of(const ModelDescription& model, const LayerPolicy& policy,
                                      Config config) {
  const detail::Algorithms algorithms(config, {});
  Footprint total;
  for (const WeightDescription& weight : model.weights) {
    const TensorFormat format = policy.choose(weight.name, weight.shape).stored;
    const int group = detail::choose_group(config, 0, {weight.name}, weight.shape);
    const detail::Algorithm& algorithm = algorithms.of(group);
    detail::StateLayout layout = detail::state_layout(algorithms.state_of(group), format.dtype, weight.shape,
                                                      algorithm.slots(), algorithm.is_adam());
    layout.has_average = config.weight_average != 0;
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
