#pragma once

#include <vector>

#include "checkpoint/io/data_writer.h"
#include "runtime/runtime.h"

namespace fp8opt::detail {

// The parameters that this rank saves, or those of which it has only a replica, and their records.
class SavedPart {
 public:
  enum class Of : std::uint8_t { owned, replicas };

  SavedPart(const Runtime& runtime, bool optimizer_state, Of which);

  bool all_finite() const;
  void write_tensors(DataWriter& writer);

  Manifest manifest;

 private:
  TensorRecord describe(const Entry& entry, const ParameterState& state);

  const Runtime& runtime_;
  std::vector<const Entry*> entries_;  // one for each of the manifest's tensors
  CutPool cuts_;
};

// Whether a checkpoint holds the parameter at all.
inline bool is_saved(const Entry& entry) { return entry.plan >= 0 || entry.parameter.save_frozen; }

// Adds what is the same on every rank.
void describe_run(Runtime& runtime, Manifest& manifest);

}  // namespace fp8opt::detail
