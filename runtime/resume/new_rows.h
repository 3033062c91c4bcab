// The rows that a parameter has gained since it was saved; see LoadOptions::grow_rows.
#pragma once

#include <vector>

#include "checkpoint/format/manifest.h"
#include "runtime/state/state_store.h"

namespace fp8opt::detail {

// Whether `now` has more rows than `saved`, and is otherwise the same.
bool has_gained_rows(const std::vector<std::int64_t>& saved, const std::vector<std::int64_t>& now);

// Those of these elements of the entry that lie in the saved rows. They come first.
Range saved_elements(const Entry& entry, const TensorRecord& record, Range elements);

// A load copies them before it changes anything, since they may share a scale with what it overwrites.
struct NewRows {
  std::vector<float> values{};  // of the last elements that this rank keeps
  float amax = 0;               // of those, until the load has made it that of all ranks
};

// From the master, or with Start::empty from where that would have come. It reads no saved row's values, and
// throws ArgumentError for values that no master can take.
NewRows read_new_rows(const StateStore& store, const Entry& entry, const TensorRecord& record, Start start);

}  // namespace fp8opt::detail
