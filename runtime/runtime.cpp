#include "runtime/runtime.h"

#include <algorithm>

#include "base/log.h"

namespace fp8opt::detail {
namespace {

Algorithms choose_algorithms(Config& config, const OptimizerChoice& choice) {
  Algorithms algorithms(config, choice);
  config.schedule.stage_start = 0;  // the settings may be those of a run that had earlier stages
  return algorithms;
}

}  // namespace

Runtime::Runtime(const std::vector<Parameter>& parameters, Config config, const Context& context,
                 const OptimizerChoice& choice, Start start, const Hosting& hosting)
    : ranks(context),
      algorithms(ranks.together([&] { return choose_algorithms(config, choice); })),
      table(ranks.together([&] { return ParameterTable(parameters, config, algorithms, *ranks.device()); })),
      sharding(ranks, table, algorithms, config, start),
      store(ranks.together([&] {
        return StateStore(ranks.device(), table, sharding, algorithms, config, hosting.masters_in_weights);
      })),
      state(ranks.together([&] { return StepState(ranks, sharding, store, config); })),
      stepper(ranks.together([&] { return Stepper(ranks, algorithms, table, sharding, store, state); })),
      masters(ranks, table, sharding, store, state, stepper, start) {
  if (ranks.world().rank() != 0) return;
  log_info(describe_state());
  for (const std::string& line : describe_members()) log_info(line);
  const auto is_narrow = [](const Entry& entry) { return format_of(entry.weight.dtype).bits < 16; };
  if (config.recipe.low_precision() && config.recipe.fp8_param_gather &&
      std::ranges::none_of(table.entries(), is_narrow)) {
    log_warning(
        "the recipe stores its matrices in FP8, but no weight that the optimizer was given is FP8; allocate "
        "each in the format that LayerPolicy::choose gives");
  }
}

}  // namespace fp8opt::detail
