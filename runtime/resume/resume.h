// Saving and loading a Runtime. Every rank makes these calls together, holding an IeeeMode. Running out of
// memory in one is a DeviceError on all.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "checkpoint/file_system.h"
#include "checkpoint/format/manifest.h"
#include "fp8opt/checkpoint.h"
#include "runtime/resume/background_save.h"
#include "runtime/runtime.h"

namespace fp8opt::detail {

class ResumeState {
 public:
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

ResumeState& resume_state(Runtime& runtime);

void save_checkpoint(Runtime& runtime, const std::string& path, const SaveOptions& options);
void finish_background_save(Runtime& runtime);
// With Start::empty, it also gives their first values to the parameters that the checkpoint lacks.
LoadReport load_checkpoint(Runtime& runtime, const std::string& path, const LoadOptions& options,
                           Start start);

}  // namespace fp8opt::detail
