#include "optimizer/state_layout.h"

#include <algorithm>

#include "base/text.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {
namespace {

// Smaller tensors are sensitive and cost little, so they keep fp32 state.
constexpr std::int64_t kMinCompressedElements = 4096;

// No layer is this wide. One dimension of this length is a whole model or a bucket of it, laid out flat.
constexpr std::int64_t kMinArenaElements = std::int64_t{1} << 20;

Storage master_storage(StatePrecision state, DType weight) {
  if (weight == DType::f32 || state == StatePrecision::minimal) return plain_storage(weight);
  if (state == StatePrecision::fp32) return Storage::f32;
  const bool is_compact = state == StatePrecision::compact;
  // An integer's steps are alike throughout its block. That suits Adam, whose steps ignore a weight's size.
  if (format_of(weight).bits < 16) return is_compact ? Storage::scaled_i16 : Storage::scaled_f16;
  if (state == StatePrecision::fp8) return Storage::f32;
  if (is_compact) return weight == DType::bf16 ? Storage::split_bf16_8 : Storage::split_f16_8;
  return weight == DType::bf16 ? Storage::split_bf16 : Storage::split_f16;
}

Storage slot_storage(StatePrecision state, SlotKind kind) {
  if (state == StatePrecision::fp32 || kind == SlotKind::exact) return Storage::f32;
  if (kind == SlotKind::fine) return Storage::scaled_f16;
  if (kind == SlotKind::momentum) return Storage::momentum_8;
  const bool is_narrow = state == StatePrecision::lean || state == StatePrecision::minimal;
  return is_narrow ? Storage::variance_8 : Storage::variance_16;
}

}  // namespace

StatePrecision state_for(StatePrecision configured, const std::vector<std::int64_t>& whole_shape) {
  const std::int64_t size = element_count(whole_shape, "a tensor");
  if (size < kMinCompressedElements) return StatePrecision::fp32;
  // A norm's gains lie near 1, where a step of the weight's format is hundreds of updates wide.
  const bool is_vector = size < kMinArenaElements && std::ranges::max(whole_shape) == size;
  return is_vector && configured == StatePrecision::minimal ? StatePrecision::lean : configured;
}

StateLayout state_layout(StatePrecision configured, DType weight,
                         const std::vector<std::int64_t>& whole_shape, const std::vector<Slot>& slots,
                         bool is_adam) {
  const StatePrecision state = state_for(configured, whole_shape);
  const Storage master = master_storage(state, weight);
  StateLayout layout{
      master, master == plain_storage(weight) || is_among(master, kSplitStorages), {}, is_adam};
  for (const Slot& slot : slots) layout.slots.push_back(slot_storage(state, slot.kind));
  if (is_adam && state == StatePrecision::compact) {
    layout.slots[0] = Storage::direction_5;
    layout.slots[1] = Storage::root_11;
  }
  return layout;
}

StateLayout with_master_in_weight(StateLayout layout, DType weight) {
  if (layout.master != Storage::f32 || format_of(weight).bits != 16) return layout;
  layout.master = master_storage(StatePrecision::lean, weight);
  layout.weight_is_master = true;
  return layout;
}

void require_own_master(DType dtype, Scaling scaling, std::string_view what) {
  if (has_blocks(scaling)) {
    fail(
        "{}: the minimal state keeps no master weight, so it needs one scale for the whole weight, not {} "
        "scaling; choose another state, such as compact",
        what, name_of(scaling));
  }
  if (dtype == DType::hif8) {
    fail(
        "{}: the minimal state keeps no master weight, which a hif8 weight needs; choose another state, such "
        "as compact",
        what);
  }
}

std::int64_t StateLayout::state_bytes(std::int64_t count) const {
  const StoredBytes of_master = stored_bytes(master, count);
  std::int64_t bytes = weight_is_master ? of_master.remainders : of_master.total();
  for (const Storage slot : slots) bytes += stored_bytes(slot, count).total();
  return bytes + (has_average ? code_bytes(DType::f32, count) : 0);
}

std::int64_t StateLayout::saved_bytes(std::int64_t count) const {
  return StateLayout{master, false, slots, is_adam, has_average}.state_bytes(count);
}

}  // namespace fp8opt::detail
