#include "runtime/resume/saved_part.h"

#include "fp8opt/detail/optimizer/weight_scale.h"

namespace fp8opt::detail {

Cut cut_of(const StateStore& store, const Entry& entry) {
  return {.shape = entry.parameter.shape,
          .place = entry.parameter.place,
          .range = entry.plan < 0 ? entry.weight.all() : store.plan(entry)->owned,
          .placement = entry.placement};
}

SavedPart::SavedPart(const SaveSource& source, bool optimizer_state, Of which)
    : manifest{.optimizer_state = optimizer_state, .files = {{}}}, store_(source.store) {
  for (const Entry& entry : source.table.entries()) {
    if (is_saved(entry) && source.sharding.is_owner(entry) == (which == Of::owned))
      entries_.push_back(&entry);
  }
  const std::vector<ParameterState> states = source.state.parameters();
  manifest.tensors.reserve(entries_.size());
  for (const Entry* entry : entries_) {
    manifest.tensors.push_back(describe(*entry, entry->plan < 0 ? ParameterState{} : states[entry->plan]));
  }
}

TensorRecord SavedPart::describe(const Entry& entry, const ParameterState& state) {
  const ParameterPlan* plan = store_.plan(entry);
  Cut cut = cut_of(store_, entry);
  TensorRecord tensor{.name = entry.parameter.name,
                      .expert = entry.parameter.expert,
                      .aliases = entry.aliases,
                      .shape = cut.whole_shape(),
                      .group = entry.group,
                      .frozen = plan == nullptr,
                      .weight_dtype = entry.weight.dtype,
                      .weight_scaling = entry.weight.scaling,
                      .feedback_lr = state.feedback_lr,
                      .mean_grad_norm = state.mean_grad_norm,
                      .counts = {state.updates, state.overflows}};
  if (plan != nullptr && has_tensor_scale(*plan)) {
    tensor.weight_scale = state.scale;
    tensor.next_weight_scale = state.next_scale;
  }
  if (plan != nullptr && plan->amax_history != nullptr) {
    tensor.amax_history = Blob{.bytes = code_bytes(DType::f32, store_.amax_history_length())};
  }
  if (cut.range.empty()) return tensor;
  cut.arrays.resize(manifest.optimizer_state ? store_.array_count(entry) : 1);
  for (std::size_t role = 0; role < cut.arrays.size(); ++role)
    cut.arrays[role] = format_like(store_.array(entry, role));
  const float root_offset = cut.has_packed_moments() ? state.root_offset : 0;
  tensor.pieces.push_back({.cut = cuts_.share(std::move(cut)), .root_offset = root_offset});
  return tensor;
}

bool SavedPart::all_finite(const std::shared_ptr<Device>& device) const {
  const Buffer<std::uint32_t> amax(device, 1, "checking the state");
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    for (const Piece& piece : manifest.tensors[index].pieces) {
      for (std::size_t role = 0; role < piece.cut->arrays.size(); ++role) {
        const TensorRef& array = store_.array(*entries_[index], role);
        if (!piece.cut->arrays[role].is_packed()) {
          device->amax(array, piece.cut->range, amax.data());
        } else if (!is_finite_packed(*device, array, piece.cut->range)) {
          return false;
        }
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
      store_.device().download(bytes.data(), store_.plan(entry)->amax_history, bytes.size());
      writer.write(tensor.amax_history, bytes);
    }
    for (Piece& piece : tensor.pieces) {
      for (std::size_t role = 0; role < piece.cut->arrays.size(); ++role) {
        const TensorRef& array = store_.array(entry, role);
        const std::vector<Range> ranges = chunks_of(piece.cut->range, granule_of(array));
        for (const Range range : ranges) {
          chunk.download_codes(store_.device(), array, range);
          writer.write(piece, role, chunk);
        }
        if (!piece.cut->arrays[role].is_split()) continue;
        for (const Range range : ranges) {
          chunk.download_remainders(store_.device(), array, range);
          writer.write_remainders(piece, chunk);
        }
      }
    }
  }
}

void describe_run(const StepState& state, const Algorithms& algorithms, Manifest& manifest) {
  const StepScalars scalars = state.scalars();
  manifest.config = state.config().to_json();
  manifest.counts = scalars.counts;
  manifest.scaler = {scalars.scaler.scale, std::nullopt, scalars.scaler.clean_steps,
                     scalars.scaler.overflows_left};
  if (scalars.scaler.override_scale != 0) manifest.scaler.override_scale = scalars.scaler.override_scale;

  const RecentNorms& recent = scalars.recent_norms;
  if (state.config().spike_threshold != 0)
    manifest.spike_guard = {recent.mean, recent.count, recent.skipped_in_a_row};

  const std::vector<GroupState> groups = state.groups();
  for (int index = 0; index < std::ssize(groups); ++index) {
    const Algorithm& algorithm = algorithms.of(index);
    GroupRecord& group = manifest.groups.emplace_back(
        GroupRecord{.name = index == 0 ? "" : state.config().groups[index - 1].name,
                    .hyperparameters = groups[index].base,
                    .optimizer = algorithm.name(),
                    .custom = !algorithm.built_in()});
    if (!manifest.optimizer_state) continue;
    for (const Slot& slot : algorithm.slots())
      group.slots.push_back({algorithm.slot_names()[group.slots.size()], slot.kind});
    group.averaged = state.config().weight_average != 0;
    if (group.averaged) group.slots.push_back({kAverageSlot, SlotKind::exact});
  }
  manifest.history = state.history();
}

}  // namespace fp8opt::detail
