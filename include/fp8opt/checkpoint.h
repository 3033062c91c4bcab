// The options and results of FP8Optimizer::save and load.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fp8opt/detail/macros.h"

namespace fp8opt {

struct SaveOptions {
  bool optimizer_state = true;  // false leaves out the moments

  // The caller's own bytes, such as a data loader's position, committed with the rest.
  std::string user_data{};  // rank 0's is kept
  std::string rank_data{};  // every rank's is kept

  // Above 0, the path is a run directory: this save goes to step-N inside it, and that many are kept.
  int keep_last = 0;

  // Returns once the state is copied to host memory. wait_for_save() throws what went wrong afterwards.
  bool background = false;
};

struct LoadOptions {
  bool optimizer_state = true;  // false takes the weights alone, and leaves moments, counters and scaler
  bool keep_settings = false;   // the configured rates, schedule, scaler settings, clipping and seed win
  bool partial = false;         // loads the parameters that fit, and lists the others in the report

  // Above the checkpoint's stage, which is 1 at first, this starts that stage of training: the moments go on,
  // the configured settings win, and the schedule counts from here. The stage's own checkpoints then resume
  // as usual, so a restart may pass the same number. 0 stays in the checkpoint's stage.
  std::int64_t stage = 0;

  // Loads a parameter that has more rows than were saved, as an embedding has when the vocabulary has grown.
  // The new rows keep the values that they have, and start with no moments.
  bool grow_rows = false;
};

struct LoadReport {
  std::string path;              // of the checkpoint; in a run directory, the newest good one
  std::int64_t step = 0;         // at which it was saved, skipped steps included
  bool optimizer_state = false;  // whether more than the weights was loaded

  std::string user_data;
  std::vector<std::string> rank_data;  // one for each rank that saved

  std::vector<std::string> changed_settings;  // where the checkpoint and the configuration differ

  // What a partial load left out.
  std::vector<std::string> missing;   // of this rank's parameters, those not in the checkpoint
  std::vector<std::string> reshaped;  // and those that have another shape there
  std::vector<std::string> extra;     // in the checkpoint, and on no rank

  std::vector<std::string> grown{};  // of this rank's parameters, those that LoadOptions::grow_rows extended
};

// Tells a constructor to start from a checkpoint, without reading the weights or their initial values.
struct FromCheckpoint {
  std::string path;
  LoadOptions options{};
};

// Whether the path is a checkpoint, or a run directory that holds one. It does not check the contents.
FP8OPT_API bool has_checkpoint(const std::string& path);

}  // namespace fp8opt
