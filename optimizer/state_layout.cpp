#include "optimizer/state_layout.h"

#include <algorithm>

#include "base/enum_names.h"
#include "base/text.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {
namespace {

constexpr EnumNames<StatePrecision, 4> kStates{{"fp32", "fp8", "lean", "minimal"}};

// Smaller tensors are sensitive and cost little, so they keep fp32 state.
constexpr std::int64_t kMinCompressedElements = 4096;

// No layer is this wide. One dimension of this length is a whole model or a bucket of it, laid out flat.
constexpr std::int64_t kMinArenaElements = std::int64_t{1} << 20;

MasterKind master_kind(StatePrecision state, DType weight) {
  if (weight == DType::f32 || state == StatePrecision::minimal) return MasterKind::weight;
  if (state == StatePrecision::fp32) return MasterKind::f32;
  if (format_of(weight).bits < 16) return MasterKind::scaled_f16;
  return state == StatePrecision::lean ? MasterKind::remainder : MasterKind::f32;
}

DType slot_dtype(StatePrecision state, SlotKind kind) {
  if (state == StatePrecision::fp32 || kind == SlotKind::exact) return DType::f32;
  if (kind == SlotKind::momentum) return DType::e4m3;
  return state == StatePrecision::fp8 ? DType::f16 : DType::ue5m3;
}

std::int64_t stored_bytes(DType dtype, std::int64_t count) {
  return code_bytes(dtype, count) + (dtype == DType::f32 ? 0 : ceil_div(count, kBlock));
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
                         const std::vector<std::int64_t>& whole_shape, const std::vector<Slot>& slots) {
  const StatePrecision state = state_for(configured, whole_shape);
  StateLayout layout{master_kind(state, weight), {}};
  for (const Slot& slot : slots) layout.slots.push_back(slot_dtype(state, slot.kind));
  return layout;
}

void require_own_master(DType dtype, Scaling scaling, std::string_view what) {
  if (has_blocks(scaling)) {
    fail("{}: the minimal state needs a weight with one scale, not {} scaling", what, name_of(scaling));
  }
  if (dtype == DType::hif8) fail("{}: the minimal state cannot keep a hif8 weight as its own master", what);
}

std::int64_t state_bytes(const StateLayout& layout, std::int64_t count) {
  std::int64_t bytes = 0;
  switch (layout.master) {
    case MasterKind::weight: break;
    case MasterKind::remainder: bytes = 2 * count; break;
    case MasterKind::f32: bytes = stored_bytes(DType::f32, count); break;
    case MasterKind::scaled_f16: bytes = stored_bytes(DType::f16, count); break;
  }
  for (const DType slot : layout.slots) bytes += stored_bytes(slot, count);
  return bytes;
}

std::string_view name_of(StatePrecision state) { return kStates.name(state); }
std::optional<StatePrecision> state_named(std::string_view name) { return kStates.find(name); }

}  // namespace fp8opt::detail
