// Saving and loading. Every rank makes these calls together, holding an IeeeMode. Running out of memory in
// one is a DeviceError on all.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "checkpoint/file_system.h"
#include "fp8opt/checkpoint.h"
#include "runtime/resume/background_save.h"
#include "runtime/step/masters.h"

namespace fp8opt::detail {

// What one save or load leaves for the next.
struct ResumeState {
  std::shared_ptr<FileSystem> files = make_posix_file_system();
  BackgroundSave::Pointer background;
  LoadReport last_load;

  // For the next Destination in a run directory.
  struct Run {
    std::int64_t last_step;
    bool is_tidy = false;
  };
  std::int64_t loaded_step = 0;     // with its optimizer state
  std::map<std::string, Run> runs;  // that were saved to since, by resolved path
};

// A save changes nothing, though it throws the fault that a step has left.
struct SaveSource {
  const Ranks& ranks;
  const Algorithms& algorithms;
  const ParameterTable& table;
  const Sharding& sharding;
  const StateStore& store;
  const StepState& state;
  Stepper& stepper;
};

// A load overwrites what the store's plans point at, and the rest of the state.
struct LoadTarget {
  const Ranks& ranks;
  const Algorithms& algorithms;
  const ParameterTable& table;
  const Sharding& sharding;
  const StateStore& store;
  StepState& state;
  Stepper& stepper;
  Masters& masters;
};

void save_checkpoint(const SaveSource& source, ResumeState& resume, const std::string& path,
                     const SaveOptions& options);
void finish_background_save(ResumeState& resume, const HostCollectives& world);
// With Start::empty, it also gives their first values to the parameters that the checkpoint lacks.
LoadReport load_checkpoint(const LoadTarget& target, ResumeState& resume, const std::string& path,
                           const LoadOptions& options, Start start);

}  // namespace fp8opt::detail
