// Opening a checkpoint and choosing from it, for work that has no optimizer to load it into.
#pragma once

#include "checkpoint/io/reader.h"

namespace fp8opt::detail {

// Called as each stage of some work begins, with its name and the amount that it has to do. The stage reports
// to the result, and destroys it at its end.
using StartStage = std::function<OnProgress(std::string_view name, std::int64_t total)>;

OnProgress ignore_progress(std::string_view name, std::int64_t total);

// A checkpoint, or the newest in a run directory whose manifest is sound.
std::unique_ptr<CheckpointReader> open_checkpoint(const std::string& path);

// Whether the name contains the filter, or matches it if it has wildcards.
bool matches_filter(const TensorRecord& tensor, const std::string& filter);
// Throws if a filter matches none.
std::vector<const TensorRecord*> select_tensors(const Manifest& manifest, const std::string& filter = "");

std::int64_t total_elements(const Manifest& manifest, const std::vector<const TensorRecord*>& tensors);

// These throw CheckpointError for damage.
void verify_all(const CheckpointReader& reader, const StartStage& start_stage);
void verify_tensors(const CheckpointReader& reader, const std::vector<const TensorRecord*>& tensors,
                    const StartStage& start_stage, std::size_t roles = kMaxArrays);

}  // namespace fp8opt::detail
