// Weights that the loop has written or moved. Nothing here communicates, as ranks may know of different ones.
#include <algorithm>

#include "base/text.h"
#include "fp8opt/detail/tensor/scales.h"
#include "runtime/step/masters.h"

namespace fp8opt::detail {
namespace {

ParameterTable::Addresses checked_addresses(const ParameterTable& table,
                                            const std::vector<Parameter>& written, Device& device) {
  ParameterTable::Addresses addresses;
  for (const Parameter& parameter : written) {
    const Entry& entry = table.at(parameter.name, parameter.expert);
    if (format_of(entry.weight.dtype).bits < 16) {
      fail(
          "{} is {}, and only 16-bit and 32-bit weights can be taken one by one, since all ranks have to "
          "agree on the scales of narrower ones; call refresh_masters() on every rank",
          entry.label, name_of(entry.weight.dtype));
    }
    void* data = ParameterTable::weight_ref(entry, parameter, device).data;
    if (entry.weight.size() == 0) continue;
    if (addresses.try_emplace(entry.index, data).first->second != data)
      fail("{} is tied, but its names are given with different memory", entry.label);
  }
  return addresses;
}

}  // namespace

void Masters::follow_moves(ParameterTable::Addresses moves) {
  const std::vector<Entry>& entries = table_.entries();
  std::erase_if(moves, [&](const auto& move) { return entries[move.first].weight.data == move.second; });
  if (moves.empty()) return;
  if (!device_.can_wait()) {
    fail(
        "{}: its weight has moved to another address, which the optimizer cannot follow while the stream is "
        "being captured in a graph; move it before the capture",
        entries[moves.begin()->first].label);
  }
  table_.move_weights(moves);
  std::vector<const Entry*> moved;
  for (const auto& [index, data] : moves) moved.push_back(&entries[index]);
  stepper_.follow_moves(moved);
}

float Masters::amax_of(const std::vector<const Entry*>& entries) {
  written_amax_.write(0, 0);
  for (const Entry* entry : entries) device_.amax(entry->weight, entry->weight.all(), written_amax_.data());
  return scalar::to_float(written_amax_.read(0));
}

// It looks past this rank's shard, so that replicas with the same weight all refuse it.
void Masters::require_finite(const std::vector<const Entry*>& entries) {
  if (entries.empty() || is_finite(amax_of(entries))) return;
  for (const Entry* entry : entries) {
    const float amax = amax_of({entry});
    if (is_finite(amax)) continue;
    fail<NonFiniteWeight>("{}: {} was written to its weight; write finite values, or load a checkpoint",
                          entry->label, amax > 0 ? "an infinity" : "a NaN");
  }
}

void Masters::take_written(const std::vector<Parameter>& written) {
  const ParameterTable::Addresses addresses = checked_addresses(table_, written, device_);
  follow_moves(addresses);

  const std::vector<Entry>& entries = table_.entries();
  std::vector<const Entry*> trained;
  for (const auto& [index, data] : addresses) {
    if (entries[index].plan >= 0) trained.push_back(&entries[index]);
  }
  if (device_.can_wait()) require_finite(trained);
  for (const Entry* entry : trained) {
    const ParameterPlan& plan = store_.plans()[entry->plan];
    const bool is_wider = !plan.weight_is_master() || plan.master.remainder != nullptr;
    if (is_wider) device_.follow_weight(plan.weight, plan.master, plan.owned);
  }
  for (const auto& [index, data] : addresses) transpose_weight(entries[index]);
}

}  // namespace fp8opt::detail
