#include "optimizer/algorithm.h"

#include <set>

#include "base/text.h"
#include "fp8opt/detail/optimizer/rules.h"
#include "fp8opt/rule.h"

namespace fp8opt::detail {

Hyperparameters hyperparameters_of(const OptimizerConfig& config) {
  return {config.lr, config.weight_decay, config.type == OptimizerType::sgd ? config.momentum : config.beta1,
          config.beta2, config.eps};
}

Algorithm::Algorithm(const OptimizerConfig& built_in)
    : Algorithm(with_built_in_rule(
          built_in, [&](auto functor) { return make_rule(functor, hyperparameters_of(built_in)); })) {
  built_in_ = built_in;
}

Algorithm::Algorithm(Rule rule) : rule_(std::move(rule)) {
  if (rule_.compiled.cpu_kernel == nullptr) fail("rule {} does not come from make_rule", quote(name()));
  for (const Slot& slot : slots()) slot_names_.emplace_back(slot.name != nullptr ? slot.name : "");
  check_names();
}

Algorithm::Algorithm(std::shared_ptr<Optimizer> subclass) : subclass_(std::move(subclass)) {
  if (!subclass_) fail("the Optimizer is null");
  slot_names_ = subclass_->slots();
  rule_ = {subclass_->name(), {}, subclass_->hyperparameters(), {}};
  for (const std::string& slot : slot_names_) rule_.slots.push_back({slot.c_str(), SlotKind::exact});
  check_names();
}

bool Algorithm::is_adam() const {
  return built_in_ && (built_in_->type == OptimizerType::adam || built_in_->type == OptimizerType::adamw);
}

void Algorithm::check_names() const {
  if (name().empty()) fail("the optimizer has no name");
  if (slots().size() > kMaxSlots) {
    fail("optimizer {} has {} slots; the limit is {}", quote(name()), slots().size(), kMaxSlots);
  }
  // Checkpoints keep the master and a frozen weight beside the slots.
  std::set<std::string_view> taken{"", "master", "weight"};
  for (const std::string& slot : slot_names_) {
    if (taken.insert(slot).second && printable(slot) == slot) continue;
    fail("optimizer {} has a slot named {}, which is empty, repeated or reserved", quote(name()),
         quote(slot));
  }
}

}  // namespace fp8opt::detail
