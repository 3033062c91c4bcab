#include "runtime/resume/saved_part.h"

#include "fp8opt/detail/optimizer/weight_scale.h"
#include "runtime/resume/held_state.h"

namespace fp8opt::detail {

SavedPart::SavedPart(const Runtime& runtime, bool optimizer_state, Of which)
    : manifest{.optimizer_state = optimizer_state, .files = {{}}}, runtime_(runtime) {
  for (const Entry& entry : runtime.table.entries) {
    if (is_saved(entry) && runtime.ranks.is_owner(entry) == (which == Of::owned)) entries_.push_back(&entry);
  }
  const std::vector<ParameterState> states = runtime.states.read();
  manifest.tensors.reserve(entries_.size());
  for (const Entry* entry : entries_) {
    manifest.tensors.push_back(describe(*entry, entry->plan < 0 ? ParameterState{} : states[entry->plan]));
  }
}

TensorRecord SavedPart::describe(const Entry& entry, const ParameterState& state) {
  HeldState held(runtime_, entry);
  TensorRecord tensor{.name = entry.parameter.name,
                      .expert = entry.parameter.expert,
                      .aliases = entry.aliases,
                      .shape = held.cut.whole_shape(),
                      .group = entry.group,
                      .frozen = held.plan == nullptr,
                      .weight_dtype = entry.weight.dtype,
                      .weight_scaling = entry.weight.scaling,
                      .feedback_lr = state.feedback_lr,
                      .counts = {state.updates, state.overflows}};
  if (held.plan != nullptr && has_tensor_scale(*held.plan)) {
    tensor.weight_scale = state.scale;
    tensor.next_weight_scale = state.next_scale;
  }
  if (held.plan != nullptr && held.plan->amax_history != nullptr) {
    tensor.amax_history =
        Blob{.bytes = code_bytes(DType::f32, runtime_.config.delayed_scaling.history_length)};
  }
  if (held.cut.range.empty()) return tensor;
  if (!manifest.optimizer_state) held.arrays.resize(1);
  held.cut.arrays.reserve(held.arrays.size());
  for (const TensorRef& array : held.arrays) held.cut.arrays.push_back(format_like(array));
  tensor.pieces.push_back({cuts_.share(std::move(held.cut))});
  return tensor;
}

bool SavedPart::all_finite() const {
  const Buffer<std::uint32_t> amax(runtime_.device, 1, "checking the state");
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    for (const Piece& piece : manifest.tensors[index].pieces) {
      for (std::size_t role = 0; role < piece.cut->arrays.size(); ++role) {
        runtime_.device->amax(array_of(runtime_, *entries_[index], role), piece.cut->range, amax.data());
      }
    }
  }
  return amax.read(0) < scalar::kInfinityBits;
}

void SavedPart::write_tensors(DataWriter& writer) {
  HostChunk chunk;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = *entries_[index];
    TensorRecord& tensor = manifest.tensors[index];
    if (tensor.amax_history) {
      std::string bytes(tensor.amax_history->bytes, '\0');
      runtime_.device->download(bytes.data(), runtime_.plans[entry.plan].amax_history, bytes.size());
      writer.write(tensor.amax_history, bytes);
    }
    for (Piece& piece : tensor.pieces) {
      for (std::size_t role = 0; role < piece.cut->arrays.size(); ++role) {
        const TensorRef& array = array_of(runtime_, entry, role);
        for (const Range range : chunks_of(piece.cut->range, granule_of(array))) {
          chunk.download(*runtime_.device, array, range);
          chunk.join_remainder();
          writer.write(piece, role, chunk);
        }
      }
    }
  }
}

void describe_run(Runtime& runtime, Manifest& manifest) {
  const StepScalars scalars = runtime.read_scalars();
  manifest.config = runtime.config.to_json();
  manifest.counts = scalars.counts;
  manifest.scaler = {scalars.scaler.scale, std::nullopt, scalars.scaler.clean_steps,
                     scalars.scaler.overflows_left};
  if (scalars.scaler.override_scale != 0) manifest.scaler.override_scale = scalars.scaler.override_scale;

  std::vector<SlotRecord> slots;
  for (const Slot& slot : runtime.rule.slots) {
    if (manifest.optimizer_state) slots.push_back({runtime.slot_names[slots.size()], slot.kind});
  }
  const std::vector<GroupState> groups = runtime.groups.read();
  for (std::size_t index = 0; index < groups.size(); ++index) {
    manifest.groups.push_back({index == 0 ? "" : runtime.config.groups[index - 1].name, groups[index].base,
                               runtime.rule.name, slots});
  }
  for (const StepRecord& record : runtime.read_history())
    manifest.history.push_back(runtime.report_of(record));
}

}  // namespace fp8opt::detail
