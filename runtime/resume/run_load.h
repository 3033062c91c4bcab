#pragma once

#include <string>
#include <vector>

#include "checkpoint/format/manifest.h"
#include "fp8opt/checkpoint.h"
#include "runtime/runtime.h"

namespace fp8opt::detail {

// Throws ArgumentError on every rank unless all give the same options, and these are in range.
void require_agreed(const LoadOptions& options, const HostCollectives& world);

// For a load of the weights alone. It enters the stage too, or a restart would begin that a second time.
void enter_stage(Runtime& runtime, std::int64_t stage);

// Brings what belongs to no one parameter from a checkpoint: settings, scaler, counters and history.
class RunLoad {
 public:
  // Changes nothing. Throws CheckpointError, starting with `what`, if the state is another optimizer's or of
  // a later stage.
  RunLoad(const Runtime& runtime, const Manifest& manifest, const LoadOptions& options,
          const std::string& what);

  // One line for each setting in which the checkpoint and the configuration differ.
  const std::vector<std::string>& changes() const { return changes_; }

  void run(Runtime& runtime) const;

  // Logs a new stage, and which side won each of the changes.
  void announce(const std::string& what) const;

 private:
  void require_same_optimizer(const Runtime& runtime, const std::string& what) const;
  void choose_settings(const Runtime& runtime, const Config& theirs, std::int64_t stage);
  void list_changes(const Runtime& runtime);
  ScalerState scaler_for(const Runtime& runtime) const;
  void load_history(Runtime& runtime) const;

  const Manifest& manifest_;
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
