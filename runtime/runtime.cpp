#include "runtime/runtime.h"

#include <algorithm>

#include "base/log.h"

namespace fp8opt::detail {
namespace {

// Validates the configuration, and puts the optimizer's hyperparameters into it.
Algorithm choose_algorithm(const OptimizerChoice& choice, Config& config) {
  config.validate();
  config.schedule.stage_start = 0;  // the settings may be those of a run that had earlier stages
  if (std::holds_alternative<std::monostate>(choice)) return Algorithm(config.optimizer);
  const Rule* rule = std::get_if<Rule>(&choice);
  Algorithm algorithm =
      rule != nullptr ? Algorithm(*rule) : Algorithm(std::get<std::shared_ptr<Optimizer>>(choice));
  config.optimizer = OptimizerConfig{algorithm.hyperparameters()};
  config.validate();
  return algorithm;
}

// Neighbours under one rule share a segment, and so a launch.
std::vector<Assignment> assign(const std::vector<ParameterPlan>& plans, const Algorithm& algorithm,
                               const std::vector<Algorithm>& by_group) {
  if (by_group.empty()) return {{{0, std::ssize(plans)}, algorithm}};
  const auto rule_of = [](const Algorithm& built_in) {
    const OptimizerConfig& config = built_in.built_in().value();
    return std::pair(config.type, config.nesterov);
  };
  std::vector<Assignment> assignments;
  for (std::int64_t index = 0; index < std::ssize(plans); ++index) {
    const Algorithm& own = by_group[plans[index].group];
    if (assignments.empty() || rule_of(assignments.back().algorithm) != rule_of(own)) {
      assignments.push_back({{index, index}, own});
    }
    ++assignments.back().parameters.end;
  }
  return assignments;
}

}  // namespace

Runtime::Runtime(const std::vector<Parameter>& parameters, Config config, const Context& context,
                 const OptimizerChoice& choice, Start start, const Hosting& hosting)
    : ranks(context),
      algorithm(ranks.together([&] { return choose_algorithm(choice, config); })),
      group_algorithms(hosting.group_optimizers.begin(), hosting.group_optimizers.end()),
      table(ranks.together([&] { return ParameterTable(parameters, config, *ranks.device()); })),
      sharding(ranks, table, algorithm, config, start),
      store(ranks.together([&] {
        return StateStore(ranks.device(), table, sharding, algorithm, config, hosting.masters_in_weights);
      })),
      state(ranks.together([&] { return StepState(ranks, sharding, store, config); })),
      stepper(ranks.together([&] {
        return Stepper(ranks, table, sharding, store, state,
                       assign(store.plans(), algorithm, group_algorithms));
      })),
      masters(ranks, table, sharding, store, state, stepper, start) {
  if (ranks.world().rank() != 0) return;
  log_info(describe_state());
  const auto is_narrow = [](const Entry& entry) { return format_of(entry.weight.dtype).bits < 16; };
  if (config.recipe.low_precision() && config.recipe.fp8_param_gather &&
      std::ranges::none_of(table.entries(), is_narrow)) {
    log_warning(
        "the recipe stores its matrices in FP8, but no weight here is; LayerPolicy says what to allocate");
  }
}

}  // namespace fp8opt::detail
