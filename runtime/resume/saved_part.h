#pragma once

#include <vector>

#include "checkpoint/io/data_writer.h"
#include "runtime/resume/resume.h"

namespace fp8opt::detail {

// The parameters that this rank saves, or those of which it has only a replica, and their records.
class SavedPart {
 public:
  enum class Of : std::uint8_t { owned, replicas };

  SavedPart(const SaveSource& source, bool optimizer_state, Of which);

  bool all_finite(const std::shared_ptr<Device>& device) const;
  void write_tensors(DataWriter& writer);

  Manifest manifest;

 private:
  TensorRecord describe(const Entry& entry, const ParameterState& state);

  const StateStore& store_;
  std::vector<const Entry*> entries_;  // one for each of the manifest's tensors
  CutPool cuts_;
};

// Whether a checkpoint holds the parameter at all.
inline bool is_saved(const Entry& entry) { return entry.plan >= 0 || entry.parameter.save_frozen; }

// This rank's elements of the parameter, without arrays.
Cut cut_of(const StateStore& store, const Entry& entry);

// Adds what is the same on every rank.
void describe_run(const StepState& state, const Algorithms& algorithms, Manifest& manifest);

}  // namespace fp8opt::detail
