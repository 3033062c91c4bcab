#include "optimizer/algorithms.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "optimizer/groups.h"

namespace fp8opt::detail {
namespace {

// `resolved` stands in for a built-in one.
Algorithm algorithm_for(const OptimizerChoice& choice, const OptimizerConfig& resolved) {
  if (const auto* rule = std::get_if<Rule>(&choice)) return Algorithm(*rule);
  if (const auto* subclass = std::get_if<std::shared_ptr<Optimizer>>(&choice)) return Algorithm(*subclass);
  return Algorithm(resolved);
}

}  // namespace

Algorithms::Algorithms(Config& config, const OptimizerChoice& choice) {
  config.validate();
  if (!std::holds_alternative<std::monostate>(choice)) {
    config.optimizer = OptimizerConfig{algorithm_for(choice, {}).hyperparameters()};
  }
  complete_groups(config);
  config.validate();

  for (int group = 0; group < detail::group_count(config); ++group) {
    const GroupSettings settings = settings_of_group(config, group);
    Algorithm algorithm = algorithm_for(choice_of_group(config, group, choice), settings.optimizer);
    states_.push_back(algorithm.state(settings.state));
    if (config.weight_average != 0 && std::ranges::count(algorithm.slot_names(), kAverageSlot) != 0) {
      fail(
          "optimizer {} has a slot named {}, but Config::weight_average keeps its average under that name; "
          "rename the slot",
          quote(algorithm.name()), quote(kAverageSlot));
    }
    const auto known = std::ranges::find_if(
        algorithms_, [&](const Algorithm& other) { return other.updates_like(algorithm); });
    segments_.push_back(static_cast<int>(known - algorithms_.begin()));
    if (known != algorithms_.end()) continue;
    if (algorithm.subclass()) subclasses_.push_back({settings.name, algorithm.subclass().get()});
    algorithms_.push_back(std::move(algorithm));
  }
}

const Algorithm* Algorithms::with_reach(Algorithm::Reach reach) const {
  const auto found = std::ranges::find(algorithms_, reach, &Algorithm::reach);
  return found == algorithms_.end() ? nullptr : &*found;
}

// A single subclass's bytes stand as they are. Several make a CBOR map, by group.
std::string Algorithms::save_state() const {
  if (subclasses_.size() <= 1) return subclasses_.empty() ? "" : subclasses_[0].optimizer->save_state();
  nlohmann::json states;
  for (const auto& [group, optimizer] : subclasses_) {
    const std::string bytes = optimizer->save_state();
    states[group] = nlohmann::json::binary({bytes.begin(), bytes.end()});
  }
  std::string bytes;
  nlohmann::json::to_cbor(states, bytes);
  return bytes;
}

void Algorithms::load_state(const std::string& bytes) const {
  if (subclasses_.size() == 1) return subclasses_[0].optimizer->load_state(bytes);
  const nlohmann::json states = nlohmann::json::from_cbor(bytes, true, false);
  for (const Subclass& subclass : subclasses_) {
    if (states.contains(subclass.group) && states[subclass.group].is_binary()) continue;
    fail<CheckpointError>("the checkpoint lacks the state of optimizer {} in group {}",
                          quote(subclass.optimizer->name()), quote(subclass.group));
  }
  std::vector<std::string> before;
  before.reserve(subclasses_.size());
  try {
    for (const auto& [group, optimizer] : subclasses_) {
      std::string own = optimizer->save_state();
      const auto& saved = states[group].get_binary();
      optimizer->load_state({saved.begin(), saved.end()});
      before.push_back(std::move(own));
    }
  } catch (...) {
    for (std::size_t index = 0; index < before.size(); ++index)
      subclasses_[index].optimizer->load_state(before[index]);
    throw;
  }
}

}  // namespace fp8opt::detail
