#include "fp8opt/detail/optimizer/rules.h"

#include "fp8opt/rule.h"

namespace fp8opt::detail {

Hyperparameters hyperparameters_of(const OptimizerConfig& config) {
  return {config.lr, config.weight_decay, config.type == OptimizerType::sgd ? config.momentum : config.beta1,
          config.beta2, config.eps};
}

Rule built_in_rule(const OptimizerConfig& config) {
  return with_built_in_rule(
      config, [&](const auto& functor) { return make_rule(functor, hyperparameters_of(config)); });
}

bool is_built_in_adamw(const Rule& rule) {
  return rule.compiled.cpu_kernel == cpu_rule_kernel<AdamRule<true>>;
}

}  // namespace fp8opt::detail
