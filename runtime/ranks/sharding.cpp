#include "runtime/ranks/sharding.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/format/manifest.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "optimizer/matrices.h"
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

bool shards_state(const Ranks& ranks, const Algorithms& algorithms, const Config& config) {
  if (config.zero_stage == 0 || ranks.data_parallel().size() == 1) return false;
  const Algorithm* needs_all = algorithms.with_reach(Algorithm::Reach::all);
  if (needs_all != nullptr && ranks.world().rank() == 0) {
    log_warning(
        fmt::format("optimizer {} works on whole tensors, so its state is not sharded, despite ZeRO stage "
                    "{}, and nor is that of any other optimizer here. If it can update each tensor by "
                    "itself, override Optimizer::takes_one_tensor_at_a_time to return true",
                    quote(needs_all->name()), config.zero_stage));
  }
  return needs_all == nullptr;
}

// A bucket of held gradients with one owner would be as slow as that rank's link. So Muon's state is then cut
// anywhere, and its matrices are brought together like those that tensor parallelism has split.
Algorithm::Reach reach_of_shards(Algorithm::Reach reach, bool streams) {
  return reach == Algorithm::Reach::matrix && streams ? Algorithm::Reach::element : reach;
}

// Where the entry may be cut, and what its elements cost.
// Under Muon that is the matrix's shorter side, so that shards balance the iteration's work and not bytes.
ShardMap::Tensor shard_tensor(const Entry& entry, Algorithm::Reach reach) {
  const std::int64_t size = entry.weight.size();
  const std::int64_t granule =
      granule_of(ParameterPlan{.weight = entry.weight, .transposed = entry.transposed});
  if (reach == Algorithm::Reach::element) return {size, granule};
  ShardMap::Tensor tensor{size, round_up(size, granule)};
  if (reach != Algorithm::Reach::matrix) return tensor;

  const std::vector<std::int64_t>& whole = entry.whole_shape();
  tensor.cost = static_cast<double>(matrices_in(whole).value().shorter());
  const std::vector<std::int64_t>& shape = entry.parameter.shape;
  if (shape.size() == whole.size() && !is_filter(whole)) {
    const std::int64_t matrix = shape.back() * shape[shape.size() - 2];
    const std::int64_t matrices = granule / std::gcd(matrix, granule);
    if (matrices < size / matrix) tensor.granule = matrices * matrix;
  }
  return tensor;
}

// The gradients' own format if the replicas start with one, and else one that loses nothing of note. The wire
// rounds to nearest, so E4M3 there would bring a bias that the held sums avoid.
DType own_wire(std::uint32_t grad_dtypes, const Config& config) {
  if (grad_dtypes == 0 && config.gradients == GradientMode::held && config.held_dtype != DType::f32)
    return DType::f16;
  for (const DType dtype : {DType::f16, DType::bf16, DType::e4m3, DType::e5m2}) {
    if (grad_dtypes == 1U << static_cast<int>(dtype)) return dtype;
  }
  return DType::f32;
}

// A released gradient is judged and applied by one rank, which therefore needs all of it.
void require_releasable(const Ranks& ranks, const Algorithms& algorithms, const Layout& layout,
                        bool sharded) {
  const auto refuse = [](const std::string& what) {
    fail<ConfigError>("gradients cannot be released {}; hold them instead (gradients = \"held\")", what);
  };
  if (const Algorithm* needs_all = algorithms.with_reach(Algorithm::Reach::all))
    refuse(
        fmt::format("to {}, an Optimizer subclass that takes all tensors at once", quote(needs_all->name())));
  if (ranks.reduces()) refuse("with Context::reduce_gradients, which has to store them");
  if (sharded) refuse("while zero_stage shards the state");
  for (const TensorLayout& tensor : layout.tensors) {
    if (tensor.is_split)
      refuse(fmt::format("while parameter {} is split over ranks", tensor_text(tensor.name, tensor.expert)));
  }
}

std::int64_t bytes_on_wire(const Entry& entry, DType wire) {
  return wire_bytes(wire, round_up(entry.weight.size(), kWireBlock));
}

// The last bucket cannot overlap the backward pass, and those under way take memory, so a small model needs
// small ones.
std::int64_t streamed_bucket_bytes(const Context& context, std::int64_t all_bytes) {
  constexpr std::int64_t kFewestBuckets = 32;
  constexpr std::int64_t kWorthAMessage = std::int64_t{256} << 10;
  return std::min(context.bucket_bytes, std::max(all_bytes / kFewestBuckets, kWorthAMessage));
}

// Consecutive runs of whole tensors, which fit a bucket unless they are a single one.
std::vector<std::vector<const Entry*>> cut_into_buckets(const std::vector<const Entry*>& entries, DType wire,
                                                        std::int64_t bucket_bytes) {
  std::vector<std::vector<const Entry*>> buckets;
  std::int64_t room = 0;
  for (const Entry* entry : entries) {
    if (bytes_on_wire(*entry, wire) > room) {
      buckets.emplace_back();
      room = bucket_bytes;
    }
    buckets.back().push_back(entry);
    room -= bytes_on_wire(*entry, wire);
  }
  return buckets;
}

}  // namespace

Sharding::Sharding(const Ranks& ranks, const ParameterTable& table, const Algorithms& algorithms,
                   const Config& config, Start start)
    : ranks_(ranks),
      layout_(agree_on_layout(ranks, table, algorithms, config, start)),
      weight_types_(types_trained_anywhere(table, ranks.world())),
      sharded_(shards_state(ranks, algorithms, config)),
      memberships_(table.entries().size()) {
  if (config.gradients == GradientMode::released) require_releasable(ranks, algorithms, layout_, sharded_);
  if (sharded_ || ranks.reduces()) form_groups(table, algorithms, config);
  number_amax_slots(table);
  list_replicas(table, config.gradients);
  require_saveable(table);
}

// Under an element-wise optimizer, a group's tensors cost the same per element, so equal shards balance
// state, work and messages at once. Going by id puts the groups, and the tensors in each, in the same order
// on every rank.
void Sharding::form_groups(const ParameterTable& table, const Algorithms& algorithms, const Config& config) {
  std::vector<const Entry*> by_id = table.trained();
  std::ranges::sort(by_id, {}, [&](const Entry* entry) { return id(*entry); });

  std::vector<Kind> kinds;
  std::map<std::tuple<int, DType, DType, bool, StatePrecision, int>, std::size_t> kind_of_key;
  std::map<int, std::int64_t> bytes_of_peers;
  for (const Entry* entry : by_id) {
    const TensorRef& weight = entry->weight;
    const PieceLayout& layout = piece(*entry);
    if (layout_.peer_sets[layout.peers].size() == 1 || weight.size() == 0) continue;

    const DType wire = ranks_.reduces()
                           ? config.communication_dtype.value_or(own_wire(layout.grad_dtypes, config))
                           : DType::f32;
    const auto key = sharded_ ? std::tuple(layout.peers, wire, weight.dtype, entry->transposed.empty(),
                                           state_for(algorithms.state_of(entry->group), entry->whole_shape()),
                                           algorithms.segment_of(entry->group))
                              : std::tuple(layout.peers, wire, DType::f32, true, StatePrecision::fp32, 0);
    const std::size_t kind = kind_of_key.try_emplace(key, kinds.size()).first->second;
    if (kind == kinds.size()) {
      const Algorithm::Reach reach =
          reach_of_shards(algorithms.of(entry->group).reach(), ranks_.streams_gradients(config));
      kinds.push_back({layout.peers, wire, sharded_ ? reach : Algorithm::Reach::element});
    }
    kinds[kind].entries.push_back(entry);
    bytes_of_peers[layout.peers] += bytes_on_wire(*entry, wire);
  }

  std::map<int, std::vector<double>> loads_of_peers;
  for (const Kind& kind : kinds) {
    std::vector<double>& loads = loads_of_peers[kind.peers];
    loads.resize(layout_.peer_sets[kind.peers].size());
    if (ranks_.streams_gradients(config)) {
      const std::int64_t bytes = streamed_bucket_bytes(ranks_.context(), bytes_of_peers[kind.peers]);
      // Whole tensors travel as one line, in which every peer has a share.
      add_groups(kind.reach == Algorithm::Reach::element
                     ? cut_into_buckets(kind.entries, kind.wire, bytes)
                     : std::vector<std::vector<const Entry*>>{kind.entries},
                 kind, bytes, loads);
    } else {
      add_groups({kind.entries}, kind, ranks_.context().bucket_bytes, loads);
    }
  }
}

void Sharding::add_groups(const std::vector<std::vector<const Entry*>>& lists, const Kind& kind,
                          std::int64_t bucket_bytes, std::vector<double>& loads) {
  const Peers& peers = layout_.peer_sets[kind.peers];
  std::vector<std::int64_t> summed_cuts(peers.size() + 1);
  for (const std::vector<const Entry*>& entries : lists) {
    std::vector<int> plans;
    std::vector<ShardMap::Tensor> tensors;
    for (const Entry* entry : entries) {
      memberships_[entry->index] = {groups_.size(), plans.size()};
      plans.push_back(entry->plan);
      tensors.push_back(shard_tensor(*entry, kind.reach));
    }
    ShardMap map = kind.reach != Algorithm::Reach::element ? ShardMap::by_cost(tensors, loads)
                   : sharded_ ? ShardMap::on_granules(tensors, peers.size(), summed_cuts)
                              : ShardMap::in_equal_parts(tensors, peers.size());
    std::ranges::transform(summed_cuts, map.cuts(), summed_cuts.begin(), std::plus());
    groups_.push_back({peers, kind.wire, std::move(plans), std::move(map), bucket_bytes});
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

void Sharding::list_replicas(const ParameterTable& table, GradientMode mode) {
  for (const Entry* entry : table.trained()) {
    const PieceLayout& layout = piece(*entry);
    if (layout.replica_count == 1 || entry->weight.size() == 0) continue;
    // Replicas that one reduction covers have the same gradient by construction.
    if (ranks_.reduces() && layout.replica_count == layout_.peer_sets[layout.peers].size()) continue;
    replicas_to_check_.push_back(ReplicaCheck::entry_for(entry->plan, layout, ranks_.world().rank()));
  }
  // Only whole gradients can be compared, and the library keeps no more of its own than it applies.
  const bool is_borrowed = mode == GradientMode::borrowed && !ranks_.reduces();
  const bool keeps_whole = is_borrowed || (mode != GradientMode::released && !sharded_);
  compares_gradients_ = keeps_whole && ranks_.world().sum({replicas_to_check_.size()})[0] != 0;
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
