// A runtime's dealings with the other ranks. With one process they all come to nothing.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "comm/host_collectives.h"
#include "comm/layout/layout.h"
#include "comm/reduce/gradient_reducer.h"
#include "comm/reduce/weight_gather.h"
#include "comm/replicas/replica_check.h"
#include "fp8opt/detail/optimizer/plan.h"
#include "runtime/parameter_table.h"

namespace fp8opt::detail {

class Runtime;

class Ranks {
 public:
  // Throws ArgumentError if the context's communicators do not suit it.
  Ranks(const Context& context, std::shared_ptr<Device> device);

  const HostCollectives& world() const { return world_; }

  // Returns what `make` does, unless it throws on any rank: then all throw.
  template <class Make>
  std::invoke_result_t<Make> together(const Make& make) const {
    std::optional<std::invoke_result_t<Make>> result;
    world_.together([&] { result.emplace(make()); });
    return std::move(*result);
  }

  // Construction, in this order. Every rank gets the same error if they do not fit together.

  // Compares settings and parameters with the other ranks', and numbers the entries and their tensors.
  void agree(Runtime& runtime, bool compare_values);
  // Decides what this rank keeps and counts of each plan.
  void share(Runtime& runtime);
  // How many words the ranks add to the tally.
  std::int64_t extra_tally_words() const { return alone() ? 0 : ReplicaCheck::kWords; }
  // Follows the allocation of the step's memory. It does not communicate.
  void attach(const Runtime& runtime);

  // A step, in this order. On a GPU none of these waits.

  void reduce_gradients();
  void combine_tally();
  void combine_weight_amax();
  void gather_weights();

  bool reduces() const { return reduces_; }
  bool is_sharded() const { return sharded_; }

  // Takes a new gradient of the loop, if the step reads it through a reduction.
  void set_gradient(int plan, const TensorRef& gradient) { reducer_->set_gradient(plan, gradient); }

  // After some of the plans' weights have moved.
  void follow_weights(const Runtime& runtime);

  // Points the backend's plans back at the loop's gradients, until the next reduction.
  void restore_gradients() { reducer_->restore(); }

  // From the amax of each entry's piece, that of its whole tensor. It waits.
  std::vector<float> whole_amax(std::vector<float> by_entry) const;

  // All of a master or slot, from the shards of the entry's data-parallel replicas, which all call this.
  std::vector<float> gather_state(const Entry& entry, const TensorRef& state) const;
  bool is_sharded(const Entry& entry) const {
    return sharded_ && entry.plan >= 0 && memberships_[entry.plan];
  }

  const PieceLayout& piece(const Entry& entry) const;
  // Whether this rank answers for the entry, or for its own shard of it, in the norm and in checkpoints.
  bool is_owner(const Entry& entry) const;

  // Throws CommunicationError if work that was queued has failed, so that its results mean nothing.
  void check() const;
  // Whether a step should throw the fault that it has seen. It may wait.
  bool fault_is_due() const;
  [[noreturn]] void throw_replica_fault() { replica_check_->throw_finding(layout_); }

 private:
  struct Membership {
    std::size_t group;
    std::size_t member;
  };

  bool alone() const { return world_.size() == 1; }
  void max(std::uint32_t* values, std::size_t count) const;
  void require_dense_everywhere(const Runtime& runtime) const;
  void form_groups(const Runtime& runtime);
  void number_amax_slots(Runtime& runtime);
  std::vector<ReplicaEntry> replicas_to_check(const Runtime& runtime) const;

  Link world_link_;
  Link data_parallel_link_;
  HostCollectives world_;
  HostCollectives data_parallel_;
  bool reduces_ = false;
  bool sharded_ = false;
  bool compares_gradients_ = false;

  Layout layout_;
  std::vector<int> position_of_tensor_;  // in Layout::pieces, by id
  std::vector<ShardGroup> groups_;
  std::vector<std::optional<Membership>> memberships_;  // by plan

  StepPlan step_;
  std::size_t shared_amax_count_ = 0;  // the first slots of StepPlan::weight_amax are the same on all ranks
  BucketMemory staging_;
  std::optional<GradientReducer> reducer_;
  std::optional<WeightGather> weight_gather_;
  std::optional<ReplicaCheck> replica_check_;
};

}  // namespace fp8opt::detail
