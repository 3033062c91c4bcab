#include "runtime/resume/tensor_load.h"

#include <algorithm>
#include <cstring>

#include "fp8opt/detail/optimizer/decide.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "runtime/resume/saved_part.h"

namespace fp8opt::detail {

std::optional<WeightScales> choose_weight_scales(const ArrayTransfer& transfer, const TensorRef& master,
                                                 const TensorRecord& record, bool frozen) {
  if (master.scale_inv == nullptr) return std::nullopt;
  if (const std::optional<float> kept = transfer.kept_scale_inv()) {
    if (record.weight_scale) return WeightScales{*record.weight_scale, record.next_weight_scale};
    return WeightScales{1 / *kept, 0.5F / *kept};  // a frozen weight was saved without headroom
  }
  if (format_of(master.dtype).bits >= 16 || !takes_tensor_scale(master.dtype, master.scaling))
    return WeightScales{};
  const float scale = frozen
                          ? current_scale(master.scaling, transfer.amax(), default_amax_target(master.dtype))
                          : scale_with_headroom(master.dtype, transfer.amax(), 1);
  return WeightScales{scale, scale};
}

// Any offset keeps the value of m. That of the last step makes the directions alike in size.
float choose_root_offset(const ArrayTransfer& transfer, const TensorRef& layout, const Manifest& manifest,
                         const TensorRecord& record) {
  if (!is_among(layout.kept, kPackedStorages)) return 0;
  if (const std::optional<float> kept = transfer.kept_root_offset()) return *kept;
  const float offset = root_offset(manifest.groups[record.group].hyperparameters,
                                   std::max<std::int64_t>(record.counts.updates, 1), true);
  return offset > 0 && is_finite(offset) ? offset : 0;
}

TensorLoad::TensorLoad(const StateStore& store, const Entry& entry, const CheckpointReader& reader,
                       const TensorRecord& record, bool optimizer_state)
    : store_(store),
      entry_(entry),
      plan_(store.plan(entry)),
      cut_(cut_of(store, entry)),
      reader_(reader),
      record_(record),
      optimizer_state_(optimizer_state) {
  // Either side may lack the average, which comes last.
  const std::size_t saved_roles = optimizer_state ? 1 + reader.manifest().slots(record).size() : 1;
  const std::size_t roles = std::min(saved_roles, store_.array_count(entry_));
  transfers_.reserve(roles);
  for (std::size_t role = 0; role < roles; ++role)
    transfers_.emplace_back(reader, record, role, cut_, store_.array(entry_, role));
}

// A master that needs a new scale reads all of the pieces, and the slots only those that they overlap.
void TensorLoad::select(Selection& selection) const {
  for (const Piece& piece : record_.pieces) {
    if (!transfers_.front().reads(piece)) continue;
    selection.add(record_, piece, transfers_.back().reads(piece) ? transfers_.size() : 1);
  }
}

Change TensorLoad::run(ParameterState& state) const {
  Device& device = store_.device();
  const auto scales = choose_weight_scales(transfers_[0], store_.array(entry_, 0), record_, plan_ == nullptr);
  std::optional<float> scale;
  if (scales) {
    scale = state.scale = scales->current;
    state.next_scale = scales->next;
  }
  const std::size_t root = std::min<std::size_t>(kRootRole, transfers_.size() - 1);
  const float offset =
      choose_root_offset(transfers_[root], store_.array(entry_, root), reader_.manifest(), record_);
  for (std::size_t role = 0; role < transfers_.size(); ++role) {
    transfers_[role].run({role == 0 ? scale : std::nullopt, offset},
                         [&](const HostChunk& chunk) { chunk.upload(device, store_.array(entry_, role)); });
  }
  if (scale) {
    const float scale_inv = transfers_[0].kept_scale_inv().value_or(1 / *scale);
    device.upload(store_.array(entry_, 0).scale_inv, &scale_inv, sizeof scale_inv);
  }
  if (plan_ == nullptr) return Change::none;

  if (optimizer_state_) {
    state.updates = record_.counts.updates;
    state.overflows = record_.counts.overflows;
    state.feedback_lr = record_.feedback_lr;
    state.mean_grad_norm = record_.mean_grad_norm;
    state.root_offset = offset;
    // A parameter that was frozen starts with no moments.
    for (std::size_t role = transfers_.size(); role < store_.array_count(entry_); ++role) {
      const TensorRef& slot = store_.array(entry_, role);
      const StoredBytes bytes = stored_bytes(slot.storage(), cut_.range.size());
      if (bytes.codes != 0) device.zero(slot.data, bytes.codes);
      if (bytes.scales != 0) device.zero(slot.block_scales, bytes.scales);
    }
  }
  if (plan_->amax_history != nullptr) load_amax_history();
  if (scale) return Change::restored;
  if (!has_saved_weight_scale()) return Change::replaced;
  state.scale = *record_.weight_scale;
  state.next_scale = record_.next_weight_scale;
  return Change::restored;
}

bool TensorLoad::has_saved_weight_scale() const {
  const TensorRef& weight = entry_.weight;
  return record_.weight_scale && has_tensor_scale(*plan_) && record_.weight_dtype == weight.dtype &&
         record_.weight_scaling == weight.scaling;
}

// The amax of update n is at n modulo the ring's length, which may have changed.
void TensorLoad::load_amax_history() const {
  std::vector<float> ring(store_.amax_history_length());
  const std::string saved = optimizer_state_ ? reader_.read_bytes(record_.amax_history) : "";
  const std::int64_t saved_length = std::ssize(saved) / static_cast<std::int64_t>(sizeof(float));
  const std::int64_t newest = record_.counts.updates;
  const std::int64_t count = std::min({saved_length, std::ssize(ring), newest + 1});
  for (std::int64_t update = newest - count + 1; update <= newest; ++update) {
    std::memcpy(&ring[update % ring.size()], &saved[update % saved_length * sizeof(float)], sizeof(float));
  }
  store_.device().upload(plan_->amax_history, ring.data(), ring.size() * sizeof(float));
}

}  // namespace fp8opt::detail
