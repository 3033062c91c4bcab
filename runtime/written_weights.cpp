// Weights that the loop has written or moved. Nothing here communicates, as ranks may know of different ones.
#include <algorithm>
#include <map>

#include "base/text.h"
#include "fp8opt/detail/tensor/scales.h"
#include "runtime/runtime.h"

namespace fp8opt::detail {
namespace {

// Where each weight is now, by its entry's index.
using Addresses = std::map<std::size_t, void*>;

Addresses checked_addresses(const Runtime& runtime, const std::vector<Parameter>& written) {
  Addresses addresses;
  for (const Parameter& parameter : written) {
    const Entry& entry = runtime.table.at(parameter.name, parameter.expert);
    if (format_of(entry.weight.dtype).bits < 16) {
      fail("{} is {}, whose scales all ranks have to settle; call refresh_masters()", entry.label,
           name_of(entry.weight.dtype));
    }
    void* data = ParameterTable::weight_ref(entry, parameter, *runtime.device).data;
    if (entry.weight.size() == 0) continue;
    if (addresses.try_emplace(&entry - runtime.table.entries.data(), data).first->second != data)
      fail("{} is tied, but its names are given with different memory", entry.label);
  }
  return addresses;
}

// Returns whether the master has moved with the weight.
bool move_plan(Runtime& runtime, const Entry& entry) {
  ParameterPlan& plan = runtime.plans[entry.plan];
  ParameterPlan* on_device = runtime.step_plan.parameters + entry.plan;
  plan.weight.data = entry.weight.data;
  runtime.device->upload(&on_device->weight.data, &plan.weight.data, sizeof(void*));
  if (!plan.weight_is_master) return false;
  plan.master.data = plan.weight.codes_at(plan.master.first);
  runtime.device->upload(&on_device->master.data, &plan.master.data, sizeof(void*));
  return true;
}

void follow_moves(Runtime& runtime, Addresses moves) {
  std::vector<Entry>& entries = runtime.table.entries;
  std::erase_if(moves, [&](const auto& move) { return entries[move.first].weight.data == move.second; });
  if (moves.empty()) return;
  if (!runtime.device->can_wait()) {
    fail("{}: its weight has moved, which cannot be followed while the stream is being captured in a graph",
         entries[moves.begin()->first].label);
  }
  runtime.table.move_weights(moves);
  bool masters_moved = false;
  for (const auto& [index, data] : moves) {
    if (entries[index].plan >= 0 && move_plan(runtime, entries[index])) masters_moved = true;
  }
  runtime.ranks.follow_weights(runtime);
  if (masters_moved && runtime.whole_tensor_step) runtime.whole_tensor_step->attach(runtime);
}

float amax_of(Runtime& runtime, const std::vector<const Entry*>& entries) {
  Buffer<std::uint32_t>& amax = runtime.written_amax;
  amax.write(0, 0);
  for (const Entry* entry : entries) runtime.device->amax(entry->weight, entry->weight.all(), amax.data());
  return scalar::to_float(amax.read(0));
}

// It looks past this rank's shard, so that replicas with the same weight all refuse it.
void require_finite(Runtime& runtime, const std::vector<const Entry*>& entries) {
  if (entries.empty() || is_finite(amax_of(runtime, entries))) return;
  for (const Entry* entry : entries) {
    const float amax = amax_of(runtime, {entry});
    if (is_finite(amax)) continue;
    fail<NonFiniteWeight>("{}: {} was written to its weight; write finite values, or load a checkpoint",
                          entry->label, amax > 0 ? "an infinity" : "a NaN");
  }
}

}  // namespace

void Runtime::take_weights(const std::vector<Parameter>& written) {
  const Addresses addresses = checked_addresses(*this, written);
  follow_moves(*this, addresses);

  std::vector<const Entry*> trained;
  for (const auto& [index, data] : addresses) {
    if (table.entries[index].plan >= 0) trained.push_back(&table.entries[index]);
  }
  if (device->can_wait()) require_finite(*this, trained);
  for (const Entry* entry : trained) {
    const ParameterPlan& plan = plans[entry->plan];
    const bool is_wider = !plan.weight_is_master || plan.master.remainder != nullptr;
    if (is_wider) device->follow_weight(plan.weight, plan.master, plan.owned);
  }
  for (const auto& [index, data] : addresses) transpose_weight(table.entries[index]);
}

}  // namespace fp8opt::detail
