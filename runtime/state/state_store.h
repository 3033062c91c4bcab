// The masters and moments on this rank, and the plans that say where they are.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "fp8opt/detail/optimizer/plan.h"
#include "optimizer/state_arena.h"
#include "runtime/ranks/sharding.h"

namespace fp8opt::detail {

class StateStore {
 public:
  // The state is zero. Throws ArgumentError for a weight that cannot have the configured one.
  StateStore(std::shared_ptr<Device> device, const ParameterTable& table, const Sharding& sharding,
             const Algorithms& algorithms, const Config& config, bool masters_in_weights);

  Device& device() const { return *device_; }
  std::int64_t bytes() const { return arena_.bytes(); }
  std::int64_t offloaded_bytes() const { return arena_.offloaded_bytes(); }
  std::int64_t amax_history_length() const { return amax_history_length_; }

  // By Entry::plan. The host's copy keeps the first gradients.
  const std::vector<ParameterPlan>& plans() const { return plans_; }
  ParameterPlan* device_plans() const { return device_plans_.data(); }
  // Null if the entry is frozen.
  const ParameterPlan* plan(const Entry& entry) const {
    return entry.plan < 0 ? nullptr : &plans_[entry.plan];
  }

  // The master, the slots and then any average; or a frozen weight alone.
  std::size_t array_count(const Entry& entry) const {
    return entry.plan < 0 ? 1 : 1 + slot_count(entry) + (has_average_ ? 1 : 0);
  }
  const TensorRef& array(const Entry& entry, std::size_t role) const {
    if (entry.plan < 0) return entry.weight;
    const ParameterPlan& kept = plans_[entry.plan];
    return role == 0 ? kept.master : role <= slot_count(entry) ? kept.slots[role - 1] : kept.average;
  }
  std::size_t slot_count(const Entry& entry) const { return slot_counts_[entry.group]; }
  bool has_average() const { return has_average_; }

  // The elements that this rank keeps, decoded. They wait. The offset is the ParameterState's, and the
  // average counts as the last slot.
  std::vector<float> read_master(const Entry& entry) const;
  std::vector<float> read_slot(const Entry& entry, std::size_t slot, float root_offset) const;

  // Sets a trained entry's average, if it has one, to its master.
  void restart_average(const Entry& entry) const;

  // These take a trained entry. The second returns whether the master has moved with the weight.
  void set_grad(const Entry& entry, const TensorRef& grad) {
    device_plans_.write(entry.plan, &ParameterPlan::grad, grad);
  }
  bool follow_move(const Entry& entry);

 private:
  std::shared_ptr<Device> device_;
  std::vector<std::size_t> slot_counts_;  // by group
  bool has_average_;
  std::int64_t amax_history_length_;
  std::vector<ParameterPlan> plans_;
  StateArena arena_;
  Buffer<float> amax_histories_;
  Buffer<ParameterPlan> device_plans_;
};

}  // namespace fp8opt::detail
