// The options and results of FP8Optimizer::save and load.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fp8opt/detail/macros.h"

namespace fp8opt {

struct SaveOptions {
  bool optimizer_state = true;  // false leaves out the moments and the average of the weights

  // The caller's own bytes, such as a data loader's position, committed with the rest.
  std::string user_data{};  // rank 0's is kept
  std::string rank_data{};  // every rank's is kept

  // Above 0, the path is a run directory: this save goes to step-N inside it, and then older ones are removed
  // until so many are left. Save to it from one process only.
  // - Checkpoints that are not finite, or have a damaged manifest, do not count, and saving a state that is
  //   not finite removes nothing. The newest checkpoint with optimizer state always stays.
  // - The branch that was saved last wins. After a load of an earlier step, or a fresh start, a save marks
  //   the later checkpoints as abandoned. They are neither counted nor removed until the run has reached
  //   their step, in case going back was a mistake. To return, load one of them and save again.
  int keep_last = 0;

  // Returns once the state is copied to host memory, which takes as much as this rank's data file.
  // wait_for_save(), or the next save or load, throws what went wrong afterwards.
  bool background = false;
};

struct LoadOptions {
  // False takes the weights alone, even another optimizer's, and leaves moments, counters and scaler.
  bool optimizer_state = true;

  // By default the checkpoint wins for the rates, decay, betas, eps, momentum, schedule, clipping, seed and
  // the settings of the loss scale and of delayed scaling. With this, the configuration does. The schedule's
  // count of steps still goes on, and a dynamic loss scale is clamped to the configured bounds. Other
  // Nesterov, Muon or `split` settings than the saved ones are refused without it.
  //
  // All other settings are always the configuration's. So is the clipping if only one of the two runs
  // releases its gradients. So is the whole loss scaler if the runs train in different types, if a dynamic
  // scale is configured and a static one was saved, or if a static scale other than 1 is configured and a
  // dynamic one was saved.
  bool keep_settings = false;

  bool partial = false;  // loads the parameters that fit, and lists the others in the report

  // Above the checkpoint's stage, which is 1 at first, this starts that stage of training: the moments and
  // the step count go on, the configured settings win, and the schedule counts from here. The stage's own
  // checkpoints then resume as usual, so a restart may pass the same number. 0 stays in the checkpoint's
  // stage, and a lower stage is refused.
  std::int64_t stage = 0;

  // Loads a parameter whose first dimension is larger than the saved one, as an embedding's is when the
  // vocabulary has grown. All ranks have to pass it. The new rows keep the values that they have, and start
  // with no moments. Saved rows keep their bits, except where they share a scale with larger new values.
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

// Tells a constructor to start from a checkpoint. It reads the weights or initial values only of the
// parameters and rows that the checkpoint lacks.
struct FromCheckpoint {
  std::string path;
  LoadOptions options{};
};

// Whether the path is a checkpoint, or a run directory that holds one. It does not check the contents.
FP8OPT_API bool has_checkpoint(const std::string& path);

}  // namespace fp8opt
