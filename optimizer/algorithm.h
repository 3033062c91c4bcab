// An optimizer as the library sees it, whether it is built in, a user's rule or a subclass of Optimizer.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fp8opt/config.h"
#include "fp8opt/optimizer.h"

namespace fp8opt::detail {

Hyperparameters hyperparameters_of(const OptimizerConfig& config);

class Algorithm {
 public:
  // The last two throw ArgumentError for a name or slots that a checkpoint cannot hold.
  explicit Algorithm(const OptimizerConfig& built_in);
  explicit Algorithm(Rule rule);
  explicit Algorithm(std::shared_ptr<Optimizer> subclass);
  Algorithm(Algorithm&&) = default;  // a copy's slots would point at the original's names

  const std::string& name() const { return rule_.name; }
  const std::vector<Slot>& slots() const { return rule_.slots; }
  const std::vector<std::string>& slot_names() const { return slot_names_; }
  const Hyperparameters& hyperparameters() const { return rule_.hyperparameters; }

  // Whether its state may be cut anywhere, and so be sharded.
  bool is_element_wise() const { return !subclass_; }
  // A subclass works on fp32 masters, which cost less than compressed ones with scratch to decode them into.
  StatePrecision state(StatePrecision configured) const {
    return subclass_ ? StatePrecision::fp32 : configured;
  }
  // The built-in Adam or AdamW, whose moments can be packed, or carry the rounding errors of a weight.
  bool is_adam() const;

  // Any state besides the slots, as bytes.
  bool has_own_state() const { return subclass_ != nullptr; }
  std::string save_state() const { return subclass_ ? subclass_->save_state() : ""; }
  void load_state(const std::string& bytes) const {
    if (subclass_) subclass_->load_state(bytes);
  }

  // For its Updater alone.
  const Rule& rule() const { return rule_; }
  const std::optional<OptimizerConfig>& built_in() const { return built_in_; }
  const std::shared_ptr<Optimizer>& subclass() const { return subclass_; }

 private:
  void check_names() const;

  Rule rule_;  // nothing is compiled for a subclass, and the CUDA engine has its own built-in ones
  std::vector<std::string> slot_names_;
  std::optional<OptimizerConfig> built_in_;
  std::shared_ptr<Optimizer> subclass_;
};

}  // namespace fp8opt::detail
