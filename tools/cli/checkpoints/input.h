// What the checkpoint commands share in naming their input and choosing from it.
#pragma once

#include <algorithm>

#include "runtime/convert/convert.h"
#include "tools/cli/command.h"
#include "tools/cli/progress.h"

namespace fp8opt::cli {

using detail::CheckpointReader;
using detail::Manifest;
using detail::open_checkpoint;
using detail::TensorRecord;

Option path_option(std::string& path, const std::string& name = "PATH");
Option filter_option(std::string& filter);

// The fields `checkpoint` and `step`, which tell what a run directory stood for.
void name_input(const CheckpointReader& reader, Report& report);

// For a command that has copied a checkpoint, which is a problem if the run had diverged.
ExitCode flag_nonfinite(const CheckpointReader& reader, Report& report);

struct ArrayChoice {
  const TensorRecord* tensor;
  std::size_t role;
};
ArrayChoice choose_array(const Manifest& manifest, const std::string& label, const std::string& role);

inline bool is_muon(const detail::GroupRecord& group) { return !group.custom && group.optimizer == "muon"; }

inline bool is_spike(const StepReport& step) { return step.skip_reason == SkipReason::spike; }
inline bool has_losses(const std::vector<StepReport>& steps) {
  return std::ranges::any_of(steps, [](const StepReport& step) { return step.loss.has_value(); });
}

// The name and the norm of the step's largest gradient, where a NaN is the largest; null if none was kept.
const std::pair<std::string, double>* largest_tensor(const StepReport& step);

// A step with released gradients may have overflowed in some tensors, and still have updated the others.
inline bool overflowed(const StepReport& step) {
  return step.skip_reason == SkipReason::overflow || !step.overflow_parameter.empty();
}

}  // namespace fp8opt::cli
