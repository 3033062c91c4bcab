// Saving and loading a Runtime. Every rank makes these calls together, holding an IeeeMode. Running out of
// memory in one is a DeviceError on all.
#pragma once

#include <memory>
#include <string>

#include "checkpoint/file_system.h"
#include "checkpoint/manifest.h"
#include "fp8opt/checkpoint.h"
#include "runtime/resume/background_save.h"
#include "runtime/runtime.h"

namespace fp8opt::detail {

class ResumeState {
 public:
  std::shared_ptr<FileSystem> files = make_posix_file_system();
  BackgroundSave::Pointer background;
  LoadReport last_load;

  // For the next Destination.
  std::int64_t last_step = 0;  // that was loaded with its state, or saved
  std::string tidy_path;       // of the last save, unless it failed
};

ResumeState& resume_state(Runtime& runtime);

void save_checkpoint(Runtime& runtime, const std::string& path, const SaveOptions& options);
void finish_background_save(Runtime& runtime);
// With Start::empty, it also gives their first values to the parameters that the checkpoint lacks.
LoadReport load_checkpoint(Runtime& runtime, const std::string& path, const LoadOptions& options,
                           Start start);

}  // namespace fp8opt::detail
