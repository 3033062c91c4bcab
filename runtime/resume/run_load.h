#pragma once

#include <string>
#include <vector>

#include "checkpoint/format/manifest.h"
#include "fp8opt/checkpoint.h"
#include "runtime/resume/matching.h"
#include "runtime/state/step_state.h"

namespace fp8opt::detail {

// Throws ArgumentError on every rank unless all give the same options, and these are in range.
void require_agreed(const LoadOptions& options, const HostCollectives& world);

// Brings what belongs to no one parameter from a checkpoint: settings, scaler, counters and history.
// The checkpoint wins for what shapes the trajectory, and the configuration for what belongs to the hardware
// or the precision.
class RunLoad {
 public:
  // These two change nothing. They throw CheckpointError, starting with `what`, if the state is of a later
  // stage, or if a parameter's is another optimizer's.
  RunLoad(const StepState& state, const Algorithms& algorithms, const std::set<DType>& weight_types,
          const Manifest& manifest, const LoadOptions& options, const std::string& what);
  void require_same_optimizers(const Config& configured, const std::vector<Matching::Pair>& pairs,
                               const std::string& what) const;

  // One line for each setting in which the checkpoint and the configuration differ.
  const std::vector<std::string>& changes() const { return changes_; }

  void run(StepState& state) const;

  // Logs a new stage, and which side won each of the changes.
  void announce(const std::string& what) const;

 private:
  void choose_settings(const Config& configured, std::int64_t stage);
  void list_changes(const StepState& state);
  ScalerState scaler_for(const StepState& state) const;

  const Manifest& manifest_;
  const Algorithms& algorithms_;
  Config theirs_;
  std::vector<const GroupRecord*> saved_groups_;  // for each of ours, or null
  bool starts_stage_ = false;
  bool keep_settings_ = false;
  bool keep_scaler_ = false;  // the saved one belongs to another precision, or is of another kind
  Config saved_;              // the configured one, with the checkpoint's trajectory
  Config chosen_;             // what the run goes on with
  std::vector<std::string> changes_;
  std::vector<std::string> won_by_saved_;
  std::vector<std::string> won_by_configured_;
};

}  // namespace fp8opt::detail
