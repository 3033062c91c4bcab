#include "runtime/ranks/sharding.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/format/manifest.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "optimizer/state_layout.h"
#include "runtime/ranks/agreement.h"

namespace fp8opt::detail {
namespace {

std::set<DType> types_trained_anywhere(const ParameterTable& table, const HostCollectives& world) {
  std::vector<std::uint64_t> counts(static_cast<std::size_t>(DType::hif8) + 1);
  for (const Entry* entry : table.trained()) {
    const auto index = static_cast<std::size_t>(entry->weight.dtype);
    if (index < counts.size()) ++counts[index];
  }
  counts = world.sum(std::move(counts));
  std::set<DType> types;
  for (std::size_t index = 0; index < counts.size(); ++index) {
    if (counts[index] != 0) types.insert(static_cast<DType>(index));
  }
  return types;
}

bool shards_state(const Ranks& ranks, const Algorithm& algorithm, const Config& config) {
  if (config.zero_stage == 0 || ranks.data_parallel().size() == 1) return false;
  if (!algorithm.is_element_wise() && ranks.world().rank() == 0) {
    log_warning(
        fmt::format("optimizer {} works on whole tensors, so its state is not sharded, despite ZeRO stage {}",
                    quote(algorithm.name()), config.zero_stage));
  }
  return algorithm.is_element_wise();
}

// The gradients' own format if the replicas start with one, and else one that loses nothing.
DType own_wire(std::uint32_t grad_dtypes) {
  for (const DType dtype : {DType::f16, DType::bf16, DType::e4m3, DType::e5m2}) {
    if (grad_dtypes == 1U << static_cast<int>(dtype)) return dtype;
  }
  return DType::f32;
}

}  // namespace

Sharding::Sharding(const Ranks& ranks, const ParameterTable& table, const Algorithm& algorithm,
                   const Config& config, Start start)
    : ranks_(ranks),
      layout_(agree_on_layout(ranks, table, algorithm, config, start)),
      weight_types_(types_trained_anywhere(table, ranks.world())),
      sharded_(shards_state(ranks, algorithm, config)),
      memberships_(table.entries().size()) {
  if (sharded_ || ranks.reduces()) form_groups(table, config);
  number_amax_slots(table);
  list_replicas(table);
  require_saveable(table);
}

// A group's tensors cost the same per element, so equal shards balance state, work and messages at once.
// Going by id puts the groups, and the tensors in each, in the same order on every rank.
void Sharding::form_groups(const ParameterTable& table, const Config& config) {
  std::vector<const Entry*> by_id = table.trained();
  std::ranges::sort(by_id, {}, [&](const Entry* entry) { return id(*entry); });

  struct Draft {
    int peers;
    DType wire;
    std::vector<int> plans;
    std::vector<ShardMap::Tensor> tensors;
  };
  std::vector<Draft> drafts;
  std::map<std::tuple<int, DType, DType, bool, StatePrecision>, std::size_t> draft_of_kind;
  for (const Entry* entry : by_id) {
    const TensorRef& weight = entry->weight;
    const PieceLayout& layout = piece(*entry);
    if (layout_.peer_sets[layout.peers].size() == 1 || weight.size() == 0) continue;

    const DType wire =
        ranks_.reduces() ? config.communication_dtype.value_or(own_wire(layout.grad_dtypes)) : DType::f32;
    const auto kind = sharded_ ? std::tuple(layout.peers, wire, weight.dtype, entry->transposed.empty(),
                                            state_for(config.state, entry->whole_shape()))
                               : std::tuple(layout.peers, wire, DType::f32, true, StatePrecision::fp32);
    const std::size_t group = draft_of_kind.try_emplace(kind, drafts.size()).first->second;
    if (group == drafts.size()) drafts.push_back({layout.peers, wire});
    memberships_[entry->index] = {group, drafts[group].plans.size()};
    drafts[group].plans.push_back(entry->plan);
    drafts[group].tensors.push_back(
        {weight.size(), granule_of(ParameterPlan{.weight = weight, .transposed = entry->transposed})});
  }

  const auto cut = sharded_ ? ShardMap::on_granules : ShardMap::in_equal_parts;
  for (Draft& draft : drafts) {
    const Peers& peers = layout_.peer_sets[draft.peers];
    groups_.push_back({peers, draft.wire, std::move(draft.plans), cut(draft.tensors, peers.size())});
  }
}

void Sharding::number_amax_slots(const ParameterTable& table) {
  std::vector<std::optional<std::uint32_t>> shared_slots;
  for (const TensorLayout& tensor : layout_.tensors) {
    const bool is_shared = tensor.has_tensor_scale && (tensor.is_split || (sharded_ && tensor.is_replicated));
    shared_slots.push_back(is_shared ? std::optional(amax_count_++) : std::nullopt);
  }
  shared_amax_count_ = amax_count_;
  for (const Entry* entry : table.trained()) {
    const std::optional<std::uint32_t> shared = shared_slots[id(*entry)];
    amax_slots_.push_back(shared ? *shared : amax_count_++);
  }
}

void Sharding::list_replicas(const ParameterTable& table) {
  for (const Entry* entry : table.trained()) {
    const PieceLayout& layout = piece(*entry);
    if (layout.replica_count == 1 || entry->weight.size() == 0) continue;
    // Replicas that one reduction covers have the same gradient by construction.
    if (ranks_.reduces() && layout.replica_count == layout_.peer_sets[layout.peers].size()) continue;
    replicas_to_check_.push_back(ReplicaCheck::entry_for(entry->plan, layout, ranks_.world().rank()));
  }
  // A sharded reduction leaves no replica a whole gradient to compare.
  compares_gradients_ =
      !(ranks_.reduces() && sharded_) && ranks_.world().sum({replicas_to_check_.size()})[0] != 0;
}

// Now, and not at the first save, hours into the run.
void Sharding::require_saveable(const ParameterTable& table) const {
  const std::uint64_t own = std::ranges::count_if(
      table.entries(), [&](const Entry& entry) { return !owned(entry).empty() && is_owner(entry); });
  const std::uint64_t pieces = ranks_.world().sum({own})[0];
  require_within_limits(std::ssize(layout_.tensors), static_cast<std::int64_t>(pieces));
}

Range Sharding::owned(const Entry& entry) const {
  if (!is_sharded(entry)) return entry.weight.all();
  const auto [group, member] = memberships_[entry.index].value();
  return groups_[group].map.share(member, groups_[group].peers.self);
}

bool Sharding::is_owner(const Entry& entry) const {
  return is_sharded(entry) ? piece(entry).owner_is_peer : piece(entry).owner == ranks_.world().rank();
}

std::vector<float> Sharding::whole_amax(std::vector<float> by_entry) const {
  if (ranks_.alone()) return by_entry;
  std::vector<std::uint32_t> bits(layout_.tensors.size());
  for (std::size_t index = 0; index < by_entry.size(); ++index) {
    bits[layout_.pieces[index].tensor] = scalar::magnitude_bits(by_entry[index]);
  }
  const Buffer<std::uint32_t> combined(ranks_.device(), bits, "the weights' amax");
  ranks_.max(combined.data(), combined.size());
  bits = combined.read();
  ranks_.check();
  for (std::size_t index = 0; index < by_entry.size(); ++index) {
    by_entry[index] = scalar::to_float(bits[layout_.pieces[index].tensor]);
  }
  return by_entry;
}

std::vector<float> Sharding::gather_whole(const Entry& entry, std::vector<float> own) const {
  if (!is_sharded(entry)) return own;
  const Link& link = ranks_.data_parallel_link();
  const auto [group_index, member] = memberships_[entry.index].value();
  const ShardGroup& group = groups_[group_index];
  const Buffer<float> whole(link.device, entry.weight.size(), "gathering sharded state");
  if (!own.empty())
    link.device->upload(whole.data() + owned(entry).begin, own.data(), own.size() * sizeof(float));

  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (int peer = 0; peer < group.peers.size(); ++peer) {
    const auto add = [&](std::vector<Transfer>& transfers, Range range) {
      if (peer == group.peers.self || range.empty()) return;
      transfers.push_back(
          {group.peers.ranks[peer], whole.data() + range.begin, range.size() * sizeof(float)});
    };
    add(sends, owned(entry));
    add(receives, group.map.share(member, peer));
  }
  link.communicator->exchange(sends, receives, link.stream);
  std::vector<float> values = whole.read();
  ranks_.check();
  return values;
}

}  // namespace fp8opt::detail
