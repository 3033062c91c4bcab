#include "runtime/convert/convert.h"

#include <algorithm>
#include <cmath>

#include "base/float_mode.h"
#include "base/text.h"
#include "checkpoint/io/data_writer.h"
#include "fp8opt/checkpoint.h"
#include "optimizer/state_layout.h"
#include "runtime/config/names.h"
#include "runtime/resume/tensor_load.h"

namespace fp8opt::detail {
namespace {

ArrayFormat master_array(const TensorRecord& tensor, Storage master) {
  if (master != plain_storage(tensor.weight_dtype)) return format_like(master);
  require_own_master(tensor.weight_dtype, tensor.weight_scaling, quote(tensor.name));
  return {tensor.weight_dtype, tensor.weight_scaling, tensor.weight_scale.has_value()};
}

// Version 1 does not say whose the optimizer was, and then its name and slots decide.
bool has_adams_moments(const GroupRecord& group) {
  const std::optional<OptimizerType> type = kOptimizerNames.find(group.optimizer);
  return !group.custom && (type == OptimizerType::adam || type == OptimizerType::adamw) &&
         group.has_two_moments();
}

// The formats that an optimizer in this state would save.
std::vector<ArrayFormat> arrays_in(StatePrecision state, const Manifest& manifest,
                                   const TensorRecord& tensor) {
  std::vector<Slot> slots;
  slots.reserve(manifest.slots(tensor).size());
  for (const SlotRecord& slot : manifest.slots(tensor)) slots.push_back({slot.name.c_str(), slot.kind});
  const StateLayout layout = state_layout(state, tensor.weight_dtype, tensor.shape, slots,
                                          has_adams_moments(manifest.groups[tensor.group]));
  std::vector<ArrayFormat> arrays{master_array(tensor, layout.master)};
  for (const Storage slot : layout.slots) arrays.push_back(format_like(slot));
  return arrays;
}

void set_loss_scale(double scale, Manifest& manifest, LossScaleConfig& settings) {
  if (!std::isnormal(static_cast<float>(scale)) || scale < 0)
    fail("--loss-scale is {}; it must be positive and finite", scale);
  if (settings.dynamic && (scale < settings.min || scale > settings.max)) {
    fail("--loss-scale is {}, outside the scaler's bounds of {} and {}", scale, settings.min, settings.max);
  }
  if (!settings.dynamic) settings.initial = scale;
  manifest.scaler = {.scale = static_cast<float>(scale), .overflows_left = settings.hysteresis};
}

Manifest converted_manifest(Manifest manifest, const ConvertOptions& options) {
  Config config = saved_config(manifest);
  config.state = options.state.value_or(config.state);
  if (options.loss_scale) set_loss_scale(*options.loss_scale, manifest, config.loss_scale);
  manifest.config = config.to_json();
  std::vector<StatePrecision> states;
  states.reserve(manifest.groups.size());
  for (const GroupRecord& group : manifest.groups) states.push_back(saved_settings(config, group).state);
  CutPool cuts;
  for (TensorRecord& tensor : manifest.tensors) {
    if (options.merge && !tensor.pieces.empty() && tensor.stored_size() == tensor.size()) {
      tensor.pieces = {
          {cuts.share({tensor.shape, {}, {0, tensor.size()}, tensor.pieces.front().cut->arrays})}};
    }
    if (!options.state || tensor.frozen) continue;
    for (Piece& piece : tensor.pieces) {
      const Cut& cut = *piece.cut;
      piece.root_offset = 0;
      piece.cut =
          cuts.share({cut.shape, cut.place, cut.range, arrays_in(states[tensor.group], manifest, tensor)});
    }
  }
  return manifest;
}

// Fills the converted manifest's blobs from the original's.
class Copier {
 public:
  Copier(const CheckpointReader& reader, Manifest& converted, DataWriter& writer,
         const StartStage& start_stage)
      : reader_(reader),
        converted_(converted),
        writer_(writer),
        on_progress_(start_stage("converting", total_elements(converted, select_tensors(converted)))) {}

  void run() {
    const Manifest& original = reader_.manifest();
    copy(original.user_data, converted_.user_data);
    for (std::size_t rank = 0; rank < original.ranks.size(); ++rank) {
      copy(original.ranks[rank].rank_data, converted_.ranks[rank].rank_data);
      copy(original.ranks[rank].optimizer_data, converted_.ranks[rank].optimizer_data);
    }
    for (std::size_t index = 0; index < original.tensors.size(); ++index) {
      TensorRecord& tensor = converted_.tensors[index];
      copy(original.tensors[index].amax_history, tensor.amax_history);
      for (Piece& piece : tensor.pieces) {
        for (std::size_t role = 0; role < piece.cut->arrays.size(); ++role)
          copy(original.tensors[index], tensor, piece, role);
      }
    }
  }

 private:
  void copy(const std::optional<Blob>& from, std::optional<Blob>& to) {
    writer_.write(to, reader_.read_bytes(from));
  }

  void copy(const TensorRecord& from, TensorRecord& to, Piece& piece, std::size_t role) {
    const ArrayFormat& array = piece.cut->arrays[role];
    TensorRef layout = piece.cut->layout(array);
    layout.scale_inv = array.has_scale_inv ? &piece.scale_inv : nullptr;
    const ArrayTransfer transfer(reader_, from, role, *piece.cut, layout);
    const auto scales = choose_weight_scales(transfer, layout, from, from.frozen);
    if (scales && !from.frozen) {
      to.weight_scale = scales->current;
      to.next_weight_scale = scales->next;
    }
    if (array.is_packed()) piece.root_offset = choose_root_offset(transfer, layout, reader_.manifest(), from);
    const ArrayTransfer::Encoding encoding{scales ? std::optional(scales->current) : std::nullopt,
                                           piece.root_offset};
    transfer.run(encoding, [&](const HostChunk& chunk) {
      writer_.write(piece, role, chunk);
      on_progress_(chunk.range().size());
    });
    if (array.is_split())
      transfer.run(encoding, [&](const HostChunk& chunk) { writer_.write_remainders(piece, chunk); });
  }

  const CheckpointReader& reader_;
  Manifest& converted_;
  DataWriter& writer_;
  OnProgress on_progress_;
};

}  // namespace

Config saved_config(const Manifest& manifest) { return ResolvedConfig::from_json(manifest.config).config; }

void require_no_checkpoint_at(const std::string& path) {
  if (has_checkpoint(path)) fail<IoError>("{} holds a checkpoint already; choose a new path", quote(path));
}

Manifest convert_checkpoint(const CheckpointReader& input, const std::string& output,
                            const ConvertOptions& options) {
  const IeeeMode ieee;
  require_no_checkpoint_at(output);
  Manifest converted = converted_manifest(input.manifest(), options);
  verify_all(input, options.start_stage);
  write_checkpoint(make_posix_file_system(), {output}, converted,
                   [&](DataWriter& writer) { Copier(input, converted, writer, options.start_stage).run(); });
  return converted;
}

}  // namespace fp8opt::detail
