#include "tools/cli/plan/footprint.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "comm/reduce/jobs.h"
#include "fp8opt/detail/tensor/format.h"
#include "optimizer/algorithms.h"
#include "optimizer/groups.h"
#include "optimizer/state_layout.h"
#include "runtime/muon/agenda.h"

namespace fp8opt::cli {
namespace {

std::int64_t stored_bytes(const WeightDescription& weight, const TensorFormat& format) {
  const std::int64_t codes = detail::code_bytes(format.dtype, weight.size());
  if (detail::format_of(format.dtype).bits >= 16) return codes;
  const bool has_tensor_scale = !detail::has_blocks(format.scaling) || format.dtype == DType::e2m1;
  const std::int64_t rows = weight.shape[weight.shape.size() - 2];
  const std::int64_t cols = weight.shape.back();
  return codes + weight.size() / (rows * cols) * detail::block_scale_bytes(format.scaling, rows, cols) +
         (has_tensor_scale ? std::int64_t{sizeof(float)} : 0);
}

std::int64_t kept_gradient_bytes(const WeightDescription& weight, DType dtype, const Config& config) {
  if (config.gradients == GradientMode::released) return 0;
  if (config.gradients == GradientMode::borrowed) return detail::code_bytes(dtype, weight.size());
  return detail::wire_bytes(config.held_dtype, detail::round_up(weight.size(), detail::kWireBlock));
}

// `whole` has the weights, gradients and state of one copy of the model.
Footprint share_of_rank(const Footprint& whole, const RunSetup& setup) {
  const Config& config = setup.config;
  const std::int64_t state_shares = setup.shards_state() ? setup.ranks : setup.model_parallel;
  // Below stage 2, a rank adds up whole gradients so that it has to send them only once.
  const bool shards_gradients = config.gradients == GradientMode::held &&
                                (config.zero_stage == 2 || config.batch.accumulation_steps.value_or(1) == 1);
  const std::int64_t state = detail::ceil_div(whole.state, state_shares);
  Footprint share = whole;
  share.unsharded = whole.lasting();
  share.weights = detail::ceil_div(whole.weights, setup.model_parallel);
  share.gradients = detail::ceil_div(whole.gradients, shards_gradients ? state_shares : setup.model_parallel);
  share.host_state = std::llround(config.offload * static_cast<double>(state));
  share.state = state - share.host_state;
  return share;
}

}  // namespace

PlannedModel::PlannedModel(const ModelDescription& model, const LayerPolicy& policy, Config config)
    : gradient_dtype_(policy.recipe.dtype()), parameters_(model.parameters()) {
  const detail::Algorithms algorithms(config, {});
  shares_.push_back({"", algorithms.of(0).name(), std::nullopt});
  for (const ParameterGroup& group : config.groups)
    shares_.push_back({group.name, algorithms.of(static_cast<int>(shares_.size())).name(), group.state});

  std::map<std::tuple<std::vector<std::int64_t>, DType, int>, std::size_t> places;
  for (const WeightDescription& weight : model.weights) {
    const TensorFormat format = policy.choose(weight.name, weight.shape).stored;
    const int group = detail::choose_group(config, 0, {weight.name}, weight.shape);
    const auto [place, is_new] = places.try_emplace({weight.shape, format.dtype, group}, kinds_.size());
    if (is_new) kinds_.push_back({{weight.name, weight.shape, 0}, format, group});
    kinds_[place->second].weight.copies += weight.copies;
    shares_[group].tensors += weight.copies;
    shares_[group].parameters += weight.copies * weight.size();
  }
}

std::int64_t PlannedModel::largest_gradient_bytes() const {
  std::int64_t largest = 0;
  for (const Kind& kind : kinds_) largest = std::max(largest, kind.weight.size());
  return detail::code_bytes(gradient_dtype_, largest);
}

std::optional<Footprint> PlannedModel::footprint(RunSetup setup) const {
  Config& config = setup.config;
  const detail::Algorithms algorithms(config, {});
  Footprint whole;
  for (const auto& [weight, format, group] : kinds_) {
    const detail::Algorithm& algorithm = algorithms.of(group);
    detail::StateLayout layout = detail::state_layout(algorithms.state_of(group), format.dtype, weight.shape,
                                                      algorithm.slots(), algorithm.is_adam());
    layout.has_average = config.weight_average != 0;
    if (layout.weight_is_master && detail::has_blocks(format.scaling)) return std::nullopt;
    whole.weights += weight.copies * stored_bytes(weight, format);
    whole.gradients += weight.copies * kept_gradient_bytes(weight, gradient_dtype_, config);
    whole.state += weight.copies * layout.state_bytes(weight.size());
    whole.checkpoint += weight.copies * layout.saved_bytes(weight.size());
  }
  whole.muon_scratch = muon_scratch_bytes(setup);
  whole.passing_gradient = config.gradients == GradientMode::borrowed ? 0 : largest_gradient_bytes();
  return share_of_rank(whole, setup);
}

Footprint PlannedModel::mixed_precision_adamw(const RunSetup& setup) const {
  return share_of_rank({.weights = 2 * parameters_,
                        .gradients = 2 * parameters_,
                        .state = 12 * parameters_,
                        .checkpoint = 12 * parameters_},
                       {{.zero_stage = setup.config.zero_stage}, setup.ranks, setup.model_parallel});
}

std::int64_t PlannedModel::muon_scratch_bytes(const RunSetup& setup) const {
  // Released gradients come one by one, so only the matrices of one tensor make a batch.
  const bool is_released = setup.config.gradients == GradientMode::released;
  std::map<std::pair<int, detail::MatrixShape>, std::int64_t> matrices;
  std::vector<detail::MatrixCount> counts;
  for (const auto& [weight, format, group] : kinds_) {
    const std::optional<detail::MatrixShape> shape = detail::matrices_in(weight.shape);
    if (!shape || detail::optimizer_of_group(setup.config, group).type != OptimizerType::muon) continue;
    const std::int64_t stacked = weight.size() / shape->size();
    if (is_released) {
      counts.push_back({group, *shape, stacked});
    } else {
      matrices[{group, *shape}] += weight.copies * stacked;
    }
  }
  for (const auto& [kind, count] : matrices) counts.push_back({kind.first, kind.second, count});
  return detail::gpu_scratch_bytes(setup.config, counts, setup.shards_state() || setup.model_parallel > 1);
}

}  // namespace fp8opt::cli
