// The optimizer of each group.
#pragma once

#include <string>
#include <vector>

#include "optimizer/algorithm.h"

namespace fp8opt::detail {

class Algorithms {
 public:
  // `choice` stands for Config::optimizer, unless it is none. This validates the configuration, completes
  // its groups, and puts the choice's hyperparameters into it.
  Algorithms(Config& config, const OptimizerChoice& choice);

  int group_count() const { return static_cast<int>(segments_.size()); }
  // Groups that one Updater serves share a segment. Segments are numbered from 0, alike on all ranks.
  int segment_of(int group) const { return segments_[group]; }
  const std::vector<Algorithm>& by_segment() const { return algorithms_; }
  const Algorithm& of(int group) const { return algorithms_[segments_[group]]; }
  StatePrecision state_of(int group) const { return states_[group]; }

  // The first with this reach, or null.
  const Algorithm* with_reach(Algorithm::Reach reach) const;

  // Any state that subclasses keep besides their slots, as bytes. If one refuses its part, none has changed.
  bool has_own_state() const { return !subclasses_.empty(); }
  std::string save_state() const;
  void load_state(const std::string& bytes) const;

 private:
  struct Subclass {
    std::string group;  // the first that has it
    Optimizer* optimizer;
  };

  std::vector<Algorithm> algorithms_;
  std::vector<int> segments_;
  std::vector<StatePrecision> states_;
  std::vector<Subclass> subclasses_;
};

}  // namespace fp8opt::detail
