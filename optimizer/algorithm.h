// An optimizer as the library sees it, whether it is built in, a user's rule or a subclass of Optimizer.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fp8opt/config.h"
#include "fp8opt/optimizer.h"

namespace fp8opt::detail {

// What read_slot and checkpoints call the average of Config::weight_average.
inline constexpr const char* kAverageSlot = "weight_average";

Hyperparameters hyperparameters_of(const OptimizerConfig& config);

class Algorithm {
 public:
  // How much of the state it has to see at once, and so how finely that can be sharded.
  enum class Reach : std::uint8_t { element, matrix, tensor, all };

  // The last two throw ArgumentError for a name or slots that a checkpoint cannot hold.
  explicit Algorithm(const OptimizerConfig& built_in);
  explicit Algorithm(Rule rule);
  explicit Algorithm(std::shared_ptr<Optimizer> subclass);
  Algorithm(Algorithm&&) = default;  // a copy's slots would point at the original's names

  const std::string& name() const { return rule_.name; }
  const std::vector<Slot>& slots() const { return rule_.slots; }
  const std::vector<std::string>& slot_names() const { return slot_names_; }
  const Hyperparameters& hyperparameters() const { return rule_.hyperparameters; }

  Reach reach() const { return reach_; }
  // To see all at once, fp32 masters cost less than compressed ones with scratch to decode them into.
  StatePrecision state(StatePrecision configured) const {
    return reach_ == Reach::all ? StatePrecision::fp32 : configured;
  }
  // The built-in Adam or AdamW, whose moments can be packed, or carry the rounding errors of a weight.
  bool is_adam() const;
  // Whether one Updater serves both.
  bool updates_like(const Algorithm& other) const;

  // For its Updater alone.
  const Rule& rule() const { return rule_; }
  const std::optional<OptimizerConfig>& built_in() const { return built_in_; }
  const std::shared_ptr<Optimizer>& subclass() const { return subclass_; }

 private:
  void check_names() const;

  Rule rule_;  // only an element-wise one is compiled, and the CUDA engine has its own built-in ones
  Reach reach_ = Reach::element;
  std::vector<std::string> slot_names_;
  std::optional<OptimizerConfig> built_in_;
  std::shared_ptr<Optimizer> subclass_;
};

}  // namespace fp8opt::detail
