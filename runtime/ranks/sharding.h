// What this rank keeps and counts of each parameter.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "comm/layout/layout.h"
#include "comm/layout/shard_map.h"
#include "comm/replicas/replica_check.h"
#include "runtime/parameters/parameter_table.h"
#include "runtime/ranks/ranks.h"

namespace fp8opt::detail {

class Sharding {
 public:
  // Every rank constructs it together.
  Sharding(const Ranks& ranks, const ParameterTable& table, const Algorithms& algorithms,
           const Config& config, Start start);

  const Layout& layout() const { return layout_; }
  const std::vector<ShardGroup>& groups() const { return groups_; }
  // Of the parameters that any rank trains.
  const std::set<DType>& weight_types() const { return weight_types_; }

  bool is_sharded() const { return sharded_; }
  bool is_sharded(const Entry& entry) const { return sharded_ && memberships_[entry.index]; }
  // Whether it has data-parallel replicas that this rank shards or reduces with.
  bool is_in_group(const Entry& entry) const { return memberships_[entry.index].has_value(); }
  // The tensor's number on every rank.
  std::uint32_t id(const Entry& entry) const { return piece(entry).tensor; }
  // The elements that this rank keeps state for.
  Range owned(const Entry& entry) const;
  // Whether this rank answers for the entry, or for its own shard of it, in the norm and in checkpoints.
  bool is_owner(const Entry& entry) const;

  // A trained entry's place in StepPlan::weight_amax. Tensors whose amax no single rank knows come first, in
  // the same order on all, so that one maximum covers them and no others.
  std::uint32_t amax_slot(const Entry& entry) const { return amax_slots_[entry.plan]; }
  std::uint32_t amax_count() const { return amax_count_; }
  std::uint32_t shared_amax_count() const { return shared_amax_count_; }

  // The replicas whose gradients could differ, and whether any rank has one that it can compare by value.
  const std::vector<ReplicaEntry>& replicas_to_check() const { return replicas_to_check_; }
  bool compares_gradients() const { return compares_gradients_; }

  // From the amax of each entry's piece, that of its whole tensor. Every rank calls it, and it waits.
  std::vector<float> whole_amax(std::vector<float> by_entry) const;
  // All of a master or slot, from the owned elements. If it is sharded, the entry's replicas all call this.
  std::vector<float> gather_whole(const Entry& entry, std::vector<float> own) const;

 private:
  struct Membership {
    std::size_t group;
    std::size_t member;
  };

  // Tensors that can share a ShardGroup.
  struct Kind {
    int peers;
    DType wire;
    Algorithm::Reach reach;
    std::vector<const Entry*> entries{};
  };

  const PieceLayout& piece(const Entry& entry) const { return layout_.pieces[entry.index]; }
  void form_groups(const ParameterTable& table, const Algorithms& algorithms, const Config& config);
  // `loads` has the peers' work so far under optimizers that are not element-wise.
  void add_groups(const std::vector<std::vector<const Entry*>>& lists, const Kind& kind,
                  std::int64_t bucket_bytes, std::vector<double>& loads);
  void number_amax_slots(const ParameterTable& table);
  void list_replicas(const ParameterTable& table, GradientMode mode);
  void require_saveable(const ParameterTable& table) const;

  const Ranks& ranks_;
  Layout layout_;
  std::set<DType> weight_types_;
  bool sharded_;
  std::vector<ShardGroup> groups_;
  std::vector<std::optional<Membership>> memberships_;  // by entry
  std::vector<std::uint32_t> amax_slots_;               // by plan
  std::uint32_t amax_count_ = 0;
  std::uint32_t shared_amax_count_ = 0;
  std::vector<ReplicaEntry> replicas_to_check_;
  bool compares_gradients_ = false;
};

}  // namespace fp8opt::detail
