// What the checkpoint commands share in opening their input and choosing from it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/io/reader.h"
#include "tools/cli/command.h"

namespace fp8opt::cli {

using detail::CheckpointReader;
using detail::Manifest;
using detail::TensorRecord;

Option path_option(std::string& path, const std::string& name = "PATH");
Option filter_option(std::string& filter);

// A checkpoint, or the newest in a run directory whose manifest is sound.
std::unique_ptr<CheckpointReader> open_checkpoint(const std::string& path);

// The fields `checkpoint` and `step`, which tell what a run directory stood for.
void name_input(const CheckpointReader& reader, Report& report);

// For a command that has copied a checkpoint, which is a problem if the run had diverged.
ExitCode flag_nonfinite(const CheckpointReader& reader, Report& report);

// Commands write only new checkpoints, which also keeps them off their input.
void require_no_checkpoint_at(const std::string& path);

Config saved_config(const Manifest& manifest);

// Whether the name contains the filter, or matches it if it has wildcards.
bool matches(const TensorRecord& tensor, const std::string& filter);
// Throws if a filter matches none.
std::vector<const TensorRecord*> select_tensors(const Manifest& manifest, const std::string& filter);

struct ArrayChoice {
  const TensorRecord* tensor;
  std::size_t role;
};
ArrayChoice choose_array(const Manifest& manifest, const std::string& label, const std::string& role);

std::int64_t total_elements(const Manifest& manifest, const std::vector<const TensorRecord*>& tensors);

// These throw CheckpointError for damage, and show their progress.
void verify_all(const CheckpointReader& reader);
void verify_tensors(const CheckpointReader& reader, const std::vector<const TensorRecord*>& tensors,
                    std::size_t roles = detail::kMaxArrays);

}  // namespace fp8opt::cli
