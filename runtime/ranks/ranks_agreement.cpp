// What the ranks must agree on before a step, and how they share the work.
#include <xxhash.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/format/manifest.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "optimizer/state_layout.h"
#include "runtime/config/fields.h"
#include "runtime/runtime.h"

namespace fp8opt::detail {
namespace {

using Settings = std::vector<std::pair<std::string, std::string>>;

Settings settings_of(const Runtime& runtime, int data_parallel_size, bool reads_weights) {
  const Context& context = runtime.context;
  Settings settings{{"the optimizer", quote(runtime.rule.name)},
                    {"the number of slots", fmt::to_string(runtime.slot_names.size())},
                    {"the start", reads_weights ? "the weights" : "a checkpoint"},
                    {"the size of Context::data_parallel", fmt::to_string(data_parallel_size)},
                    {"Context::reduce_gradients", fmt::to_string(context.reduce_gradients)},
                    {"Context::bucket_bytes", fmt::to_string(context.bucket_bytes)}};
  Config config = runtime.config;
  for (const Field& field : fields_of(config)) {
    // Pipeline stages and the like may use other formats and batches; the library reads neither.
    if (field.name.starts_with("recipe.") || field.name.starts_with("batch.")) continue;
    settings.emplace_back(field.name, field.in_effect ? printable(field.text()) : "not in use");
  }
  return settings;
}

void require_same_settings(const HostCollectives& world, const Settings& settings) {
  std::string lines;
  for (const auto& [name, value] : settings) lines += value + '\n';
  const std::string first_ranks = world.broadcast(lines);
  world.together([&] {
    std::string_view rest = first_ranks;
    for (const auto& [name, value] : settings) {
      const std::string_view expected = rest.substr(0, rest.find('\n'));
      if (value != expected) {
        fail<ConfigError>("{} is {}, but {} on rank 0; all ranks need the same", name, value, expected);
      }
      rest.remove_prefix(std::min(expected.size() + 1, rest.size()));
    }
  });
}

std::string format_text(const TensorRef& tensor) {
  if (format_of(tensor.dtype).bits >= 16) return std::string(name_of(tensor.dtype));
  return fmt::format("{} ({})", name_of(tensor.dtype), name_of(tensor.scaling));
}

std::string settings_text(const Entry& entry) {
  std::string text =
      fmt::format("a {}weight of {}", entry.parameter.frozen ? "frozen " : "", format_text(entry.weight));
  if (!entry.transposed.empty()) text += ", transposed as " + format_text(entry.transposed);
  if (!entry.parameter.group.empty()) text += " in group " + quote(entry.parameter.group);
  return text;
}

// Of the decoded values, so that it does not matter whether a rank gives them as `initial` or as the weight.
std::uint64_t hash_of_values(const Runtime& runtime, const Entry& entry) {
  constexpr std::int64_t kChunk = std::int64_t{1} << 20;
  const TensorRef& source = entry.initial.empty() ? entry.weight : entry.initial;
  std::vector<float> values(std::min(source.size(), kChunk));
  std::uint64_t hash = 0;
  for (std::int64_t begin = 0; begin < source.size(); begin += kChunk) {
    const Range chunk{begin, std::min(begin + kChunk, source.size())};
    runtime.read_floats(source, chunk, values.data());
    hash = XXH3_64bits_withSeed(values.data(), chunk.size() * sizeof(float), hash);
  }
  return hash;
}

std::vector<Declaration> pieces_of(const Runtime& runtime, bool with_values) {
  std::vector<Declaration> pieces;
  for (const Entry& entry : runtime.table.entries) {
    const Parameter& parameter = entry.parameter;
    pieces.push_back({.name = parameter.name,
                      .expert = parameter.expert,
                      .shape = parameter.shape,
                      .place = parameter.place,
                      .settings = settings_text(entry),
                      .values_hash = with_values ? hash_of_values(runtime, entry) : 0,
                      .grad_dtypes = entry.grad.empty() ? 0 : 1U << static_cast<int>(entry.grad.dtype),
                      .has_tensor_scale = format_of(entry.weight.dtype).bits < 16 &&
                                          has_tensor_scale({.weight = entry.weight})});
  }
  return pieces;
}

std::vector<int> world_ranks_of(const HostCollectives& part, int world_rank) {
  std::vector<std::uint64_t> words(part.size());
  words[part.rank()] = world_rank;
  words = part.sum(std::move(words));
  return {words.begin(), words.end()};
}

// The gradients' own format if the replicas start with one, and else one that loses nothing.
DType own_wire(std::uint32_t grad_dtypes) {
  for (const DType dtype : {DType::f16, DType::bf16, DType::e4m3, DType::e5m2}) {
    if (grad_dtypes == 1U << static_cast<int>(dtype)) return dtype;
  }
  return DType::f32;
}

}  // namespace

void Ranks::agree(Runtime& runtime, bool compare_values) {
  std::vector<Entry>& entries = runtime.table.entries;
  if (alone()) {
    for (const Entry& entry : entries) {
      layout_.pieces.push_back({.tensor = static_cast<std::uint32_t>(layout_.tensors.size())});
      layout_.tensors.push_back({entry.parameter.name, entry.parameter.expert});
    }
  } else {
    require_same_settings(world_, settings_of(runtime, data_parallel_.size(), compare_values));
    std::vector<Declaration> pieces = together([&] { return pieces_of(runtime, compare_values); });
    const std::vector<int> peers = world_ranks_of(data_parallel_, world_.rank());
    layout_ = make_layout(exchange_rosters(world_, std::move(pieces)), world_.rank(), peers);
    world_.together([&] { require_dense_everywhere(runtime); });
  }

  position_of_tensor_.resize(layout_.tensors.size());
  for (std::size_t position = 0; position < entries.size(); ++position) {
    entries[position].id = layout_.pieces[position].tensor;
    position_of_tensor_[entries[position].id] = static_cast<int>(position);
  }
  for (const TensorLayout& tensor : layout_.tensors) {
    runtime.tensor_names.push_back(label_of({tensor.name, tensor.expert}));
  }
}

// A loop that shards for itself gives each rank another slice, and then also reduces for itself.
void Ranks::require_dense_everywhere(const Runtime& runtime) const {
  for (std::size_t position = 0; position < layout_.pieces.size(); ++position) {
    const Entry& entry = runtime.table.entries[position];
    const bool is_slice = entry.weight.size() != entry.whole_size;
    if (entry.parameter.expert >= 0 || entry.weight.size() == 0 || (is_slice && !reduces_)) continue;
    const int holders = layout_.peer_sets[layout_.pieces[position].peers].size();
    if (holders == data_parallel_.size()) continue;
    fail(
        "{}{} is on {} of the {} data-parallel ranks. Only an expert, marked by Parameter::expert, may be "
        "missing "
        "from some",
        is_slice ? "this piece of " : "", entry.label, holders, data_parallel_.size());
  }
}

void Ranks::share(Runtime& runtime) {
  sharded_ = runtime.config.zero_stage > 0 && data_parallel_.size() > 1;
  if (sharded_ && runtime.subclass) {
    sharded_ = false;
    if (world_.rank() == 0) {
      log_warning(fmt::format(
          "optimizer {} works on whole tensors, so its state is not sharded, despite ZeRO stage {}",
          quote(runtime.rule.name), runtime.config.zero_stage));
    }
  }
  memberships_.resize(runtime.plans.size());
  if (sharded_ || reduces_) form_groups(runtime);

  for (std::size_t index = 0; index < runtime.plans.size(); ++index) {
    ParameterPlan& plan = runtime.plans[index];
    plan.counts_in_norm = is_owner(runtime.table.entries[runtime.entry_of_plan[index]]);
    if (const std::optional<Membership>& membership = memberships_[index]; membership && sharded_) {
      const ShardGroup& group = groups_[membership->group];
      plan.owned = group.map.share(membership->member, group.peers.self);
    }
  }
  number_amax_slots(runtime);
  // A sharded reduction leaves no replica a whole gradient to compare.
  compares_gradients_ = !(reduces_ && sharded_) && world_.sum({replicas_to_check(runtime).size()})[0] != 0;
  runtime.step_plan.rank = world_.rank();
  runtime.step_plan.rank_count = world_.size();
}

// A group's tensors cost the same per element, so equal stretches balance state, work and messages at once.
// Going by id puts the groups, and the tensors in each, in the same order on every rank.
void Ranks::form_groups(const Runtime& runtime) {
  std::map<std::uint32_t, int> plan_by_id;
  for (int index = 0; index < std::ssize(runtime.plans); ++index) plan_by_id[runtime.plans[index].id] = index;

  struct Draft {
    int peers;
    DType wire;
    std::vector<int> plans;
    std::vector<ShardMap::Tensor> tensors;
  };
  std::vector<Draft> drafts;
  std::map<std::tuple<int, DType, DType, bool, StatePrecision>, std::size_t> draft_of_kind;
  for (const auto& [id, index] : plan_by_id) {
    const ParameterPlan& plan = runtime.plans[index];
    const Entry& entry = runtime.table.entries[runtime.entry_of_plan[index]];
    const PieceLayout& layout = piece(entry);
    if (layout_.peer_sets[layout.peers].size() == 1 || plan.weight.size() == 0) continue;

    const DType wire =
        reduces_ ? runtime.config.communication_dtype.value_or(own_wire(layout.grad_dtypes)) : DType::f32;
    const auto kind = sharded_ ? std::tuple(layout.peers, wire, plan.weight.dtype, plan.transposed.empty(),
                                            state_for(runtime.config.state, entry.whole_shape()))
                               : std::tuple(layout.peers, wire, DType::f32, true, StatePrecision::fp32);
    const std::size_t group = draft_of_kind.try_emplace(kind, drafts.size()).first->second;
    if (group == drafts.size()) drafts.push_back({layout.peers, wire});
    memberships_[index] = {group, drafts[group].plans.size()};
    drafts[group].plans.push_back(index);
    drafts[group].tensors.push_back({plan.weight.size(), granule_of(plan)});
  }

  const auto cut = sharded_ ? ShardMap::on_granules : ShardMap::in_equal_parts;
  for (Draft& draft : drafts) {
    const Peers& peers = layout_.peer_sets[draft.peers];
    groups_.push_back({peers, draft.wire, std::move(draft.plans), cut(draft.tensors, peers.size())});
  }
}

// Tensors whose amax no single rank knows come first, so that one maximum covers them and no others.
void Ranks::number_amax_slots(Runtime& runtime) {
  std::vector<std::optional<std::uint32_t>> shared_slots;
  for (const TensorLayout& tensor : layout_.tensors) {
    const bool is_shared = tensor.has_tensor_scale && (tensor.is_split || (sharded_ && tensor.is_replicated));
    shared_slots.push_back(is_shared ? std::optional<std::uint32_t>(shared_amax_count_++) : std::nullopt);
  }
  auto slot_count = static_cast<std::uint32_t>(shared_amax_count_);
  for (ParameterPlan& plan : runtime.plans) {
    const std::optional<std::uint32_t> shared = shared_slots[plan.id];
    plan.amax_slot = shared ? *shared : slot_count++;
  }
  runtime.step_plan.amax_count = static_cast<std::int32_t>(slot_count);
}

// Replicas that one reduction covers have the same gradient by construction.
std::vector<ReplicaEntry> Ranks::replicas_to_check(const Runtime& runtime) const {
  std::vector<ReplicaEntry> entries;
  for (int index = 0; index < std::ssize(runtime.plans); ++index) {
    const PieceLayout& layout = piece(runtime.table.entries[runtime.entry_of_plan[index]]);
    if (layout.replica_count == 1 || runtime.plans[index].weight.size() == 0) continue;
    if (reduces_ && layout.replica_count == layout_.peer_sets[layout.peers].size()) continue;
    entries.push_back(ReplicaCheck::entry_for(index, layout, world_.rank()));
  }
  return entries;
}

}  // namespace fp8opt::detail
