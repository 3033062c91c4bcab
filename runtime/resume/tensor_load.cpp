#include "runtime/resume/tensor_load.h"

#include <algorithm>
#include <cstring>

#include "fp8opt/detail/optimizer/decide.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "runtime/resume/saved_part.h"

namespace fp8opt::detail {
namespace {

// Halving moves no code but one that underflows.
float halved_to(float scale, float most) {
  while (scale > most) scale /= 2;
  return scale;
}

// The scales, where they are too large for values up to `amax`, lowered until they are not. The next
// leaves room for an update.
WeightScales covering(WeightScales scales, const TensorRef& weight, float amax) {
  if (amax == 0 || format_of(weight.dtype).bits >= 16 || !takes_tensor_scale(weight.dtype, weight.scaling))
    return scales;
  const float most = fitted_scale(amax, default_amax_target(weight.dtype));
  return {halved_to(scales.current, most), halved_to(scales.next, most / 2)};
}

}  // namespace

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
      kept_(cut_of(store, entry).range),
      cut_(cut_of(store, entry)),
      reader_(reader),
      record_(record),
      optimizer_state_(optimizer_state) {
  cut_.range = saved_elements(entry, record, kept_);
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

// Up to here, saved elements share no byte and no scale with new ones.
std::int64_t TensorLoad::end_of_saved_blocks(const TensorRef& array) const {
  const bool stand_alone = !has_blocks(array.scaling) && format_of(array.dtype).bits >= 8;
  const bool all_saved = cut_.range.end == kept_.end && !has_matrix_blocks(array.scaling);
  if (stand_alone || all_saved) return cut_.range.end;
  return kept_.begin + cut_.range.size() / granule_of(array) * granule_of(array);
}

void TensorLoad::load_array(std::size_t role, std::int64_t end,
                            const ArrayTransfer::Encoding& encoding) const {
  transfers_[role].run(encoding, end, [&](const HostChunk& chunk) {
    chunk.upload(store_.device(), store_.array(entry_, role));
  });
}

std::vector<float> TensorLoad::saved_or_zero(std::size_t role, Range range) const {
  std::vector<float> values(range.size());
  const Range saved = overlap(range, cut_.range);
  if (!saved.empty()) read_floats(reader_, record_, role, {cut_.placement, saved}, values.data());
  return values;
}

// It also starts the average there, which the saved elements' own then replaces.
void TensorLoad::write_grown_master(Range range, const NewRows& rows, std::optional<float> scale) const {
  const TensorRef& master = store_.array(entry_, 0);
  HostChunk chunk;
  for (const Range part : chunks_of(range, granule_of(master))) {
    std::vector<float> values = saved_or_zero(0, part);
    if (const Range added = overlap(part, {cut_.range.end, kept_.end}); !added.empty()) {
      std::copy_n(&rows.values[added.begin - cut_.range.end], added.size(),
                  &values[added.begin - part.begin]);
    }
    chunk.reset(master, part);
    chunk.encode(values.data(), scale);
    chunk.upload(store_.device(), master);
    if (plan_ == nullptr || !store_.has_average()) continue;
    store_.device().upload(plan_->average.codes_at(part.begin), chunk.decode().data(),
                           code_bytes(DType::f32, part.size()));
  }
}

void TensorLoad::write_grown_slot(std::size_t role, Range range, float root_offset) const {
  const TensorRef& slot = store_.array(entry_, role);
  HostChunk chunk;
  for (const Range part : chunks_of(range)) {
    chunk.reset(slot, part);
    if (is_among(slot.kept, kPackedStorages)) {
      chunk.encode_packed(saved_or_zero(kDirectionRole, part).data(), saved_or_zero(kRootRole, part).data(),
                          root_offset);
    } else {
      chunk.encode(saved_or_zero(role, part).data());
    }
    chunk.upload(store_.device(), slot);
  }
}

// Beside new rows, saved ones keep their bits unless they share a scale with larger new values. That is the
// block that reaches across the old end, or all of a weight whose one scale has to be lowered.
bool TensorLoad::load_master(ParameterState& state, const NewRows* rows) const {
  const TensorRef& master = store_.array(entry_, 0);
  const std::optional<WeightScales> saved =
      choose_weight_scales(transfers_[0], master, record_, plan_ == nullptr);
  std::optional<float> scale;
  float lowered_by = 1;
  if (saved) {
    const WeightScales scales = covering(*saved, master, rows != nullptr ? rows->amax : 0);
    scale = state.scale = scales.current;
    state.next_scale = scales.next;
    lowered_by = saved->current / scales.current;
  }
  if (rows == nullptr) {
    load_array(0, kept_.end, {scale});
  } else {
    const std::int64_t copied = lowered_by == 1 ? end_of_saved_blocks(master) : kept_.begin;
    load_array(0, copied, {scale});
    write_grown_master({copied, kept_.end}, *rows, scale);
  }
  if (!saved) return false;
  const float scale_inv = transfers_[0].kept_scale_inv().value_or(1 / saved->current) * lowered_by;
  store_.device().upload(master.scale_inv, &scale_inv, sizeof scale_inv);
  return true;
}

Change TensorLoad::run(ParameterState& state, const NewRows* rows) const {
  Device& device = store_.device();
  const bool has_scale = load_master(state, rows);
  const std::size_t root = std::min<std::size_t>(kRootRole, transfers_.size() - 1);
  const float offset =
      choose_root_offset(transfers_[root], store_.array(entry_, root), reader_.manifest(), record_);
  for (std::size_t role = 1; role < transfers_.size(); ++role) {
    const std::int64_t copied = end_of_saved_blocks(store_.array(entry_, role));
    load_array(role, copied, {.root_offset = offset});
    if (role <= store_.slot_count(entry_)) write_grown_slot(role, {copied, kept_.end}, offset);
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
      const StoredBytes bytes = stored_bytes(slot.storage(), kept_.size());
      if (bytes.codes != 0) device.zero(slot.data, bytes.codes);
      if (bytes.scales != 0) device.zero(slot.block_scales, bytes.scales);
    }
  }
  if (plan_->amax_history != nullptr) load_amax_history();
  if (has_scale) return Change::restored;
  if (!has_saved_weight_scale()) return Change::replaced;
  const WeightScales scales = covering({*record_.weight_scale, record_.next_weight_scale}, entry_.weight,
                                       rows != nullptr ? rows->amax : 0);
  state.scale = scales.current;
  state.next_scale = scales.next;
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
