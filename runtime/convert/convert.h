// Making one kind of saved state from another, without an optimizer. Messages name an option as the command
// spells it. A caller that reads a live run wraps the opening and the call in reading_again_if_replaced.
#pragma once

#include "checkpoint/io/browse.h"
#include "optimizer/groups.h"

namespace fp8opt::detail {

Config saved_config(const Manifest& manifest);
// Those of the default group, if the configuration lacks this one.
inline GroupSettings saved_settings(const Config& config, const GroupRecord& group) {
  return settings_of_group(config, find_group(config, group.name).value_or(0));
}

// Only new checkpoints are written, which also keeps a conversion off its input.
void require_no_checkpoint_at(const std::string& path);

struct ConvertOptions {
  std::optional<StatePrecision> state{};  // a group that has its own keeps it
  std::optional<double> loss_scale{};     // it also ends an override
  bool merge = false;                     // join the pieces of each tensor
  StartStage start_stage = ignore_progress;
};

// Copies a checkpoint into one data file, and returns the copy's manifest.
Manifest convert_checkpoint(const CheckpointReader& input, const std::string& output,
                            const ConvertOptions& options = {});

struct ExportOptions {
  std::string filter{};  // as select_tensors takes it
  bool weights_only = false;
  bool averaged = false;  // the weights alone, and of trained ones the average
  StartStage start_stage = ignore_progress;
};

struct ExportResult {
  std::size_t tensors = 0;
  std::size_t left_out = 0;  // buffers and empty frozen tensors
  std::int64_t bytes = 0;
  bool has_rounding_errors = false;  // some m also holds those of its weight, as in the minimal state
};

// Writes one fp32 safetensors file, in which each whole master is NAME and its slots are NAME/SLOT.
ExportResult export_checkpoint(const CheckpointReader& input, const std::string& output,
                               const ExportOptions& options = {});

struct ImportOptions {
  // By default, the settings and the step are those in the file's metadata.
  std::string config_path{};
  ConfigOptions settings{};
  std::optional<std::int64_t> step{};
  StartStage start_stage = ignore_progress;
};

struct ImportResult {
  Manifest manifest;
  std::vector<std::string> left_out;  // buffers of integers or booleans
};

// Makes a checkpoint with fp32 state from such a file. The codes of a quantized weight are a CheckpointError.
ImportResult import_checkpoint(const std::string& input, const std::string& output,
                               const ImportOptions& options = {});

}  // namespace fp8opt::detail
