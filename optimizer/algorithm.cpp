#include "optimizer/algorithm.h"

#include <set>

#include "base/text.h"
#include "fp8opt/detail/optimizer/rules.h"
#include "fp8opt/rule.h"

namespace fp8opt::detail {

Hyperparameters hyperparameters_of(const OptimizerConfig& config) {
  const bool has_momentum = config.type == OptimizerType::sgd || config.type == OptimizerType::muon;
  return {config.lr, config.weight_decay, has_momentum ? config.momentum : config.beta1, config.beta2,
          config.eps};
}

Algorithm::Algorithm(const OptimizerConfig& built_in) : built_in_(built_in) {
  const Hyperparameters hyperparameters = hyperparameters_of(built_in);
  if (built_in.type == OptimizerType::muon) {
    rule_ = {"muon", {{"m", SlotKind::fine}}, hyperparameters, {}};
    reach_ = Reach::matrix;
  } else {
    rule_ = with_built_in_rule(built_in, [&](auto functor) { return make_rule(functor, hyperparameters); });
  }
  for (const Slot& slot : slots()) slot_names_.emplace_back(slot.name);
}

Algorithm::Algorithm(Rule rule) : rule_(std::move(rule)) {
  if (rule_.compiled.cpu_kernel == nullptr) {
    fail("rule {} has no compiled code; create it with make_rule, rather than filling in a Rule by hand",
         quote(name()));
  }
  for (const Slot& slot : slots()) slot_names_.emplace_back(slot.name != nullptr ? slot.name : "");
  check_names();
}

Algorithm::Algorithm(std::shared_ptr<Optimizer> subclass) : subclass_(std::move(subclass)) {
  if (!subclass_) fail("the Optimizer is null");
  reach_ = subclass_->takes_one_tensor_at_a_time() ? Reach::tensor : Reach::all;
  slot_names_ = subclass_->slots();
  rule_ = {subclass_->name(), {}, subclass_->hyperparameters(), {}};
  for (const std::string& slot : slot_names_) {
    rule_.slots.push_back(
        {slot.c_str(), reach_ == Reach::all ? SlotKind::exact : subclass_->kind_of_slot(slot)});
  }
  check_names();
}

bool Algorithm::updates_like(const Algorithm& other) const {
  if (!built_in_ || !other.built_in_) {
    return subclass_ == other.subclass_ && rule_.compiled.functor == other.rule_.compiled.functor &&
           built_in_.has_value() == other.built_in_.has_value();
  }
  return built_in_->type == other.built_in_->type && slots().size() == other.slots().size() &&
         (built_in_->type != OptimizerType::sgd || built_in_->nesterov == other.built_in_->nesterov);
}

bool Algorithm::is_adam() const {
  return built_in_ && (built_in_->type == OptimizerType::adam || built_in_->type == OptimizerType::adamw);
}

void Algorithm::check_names() const {
  if (name().empty()) {
    fail(
        "the optimizer has no name; give the rule or the Optimizer subclass one, since checkpoints record "
        "it");
  }
  if (slots().size() > kMaxSlots) {
    fail("optimizer {} has {} slots (arrays of state for each parameter); the limit is {}", quote(name()),
         slots().size(), kMaxSlots);
  }
  // Checkpoints keep the master and a frozen weight beside the slots.
  std::set<std::string_view> taken{"", "master", "weight"};
  for (const std::string& slot : slot_names_) {
    if (taken.insert(slot).second && printable(slot) == slot) continue;
    fail(
        "optimizer {} has a slot named {}; each slot needs a printable name of its own, and 'master' and "
        "'weight' are reserved",
        quote(name()), quote(slot));
  }
}

}  // namespace fp8opt::detail
