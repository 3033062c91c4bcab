#include "runtime/ranks/agreement.h"

#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>

#include "base/text.h"
#include "fp8opt/detail/optimizer/weight_scale.h"
#include "fp8opt/products.h"
#include "runtime/config/fields.h"

namespace fp8opt::detail {
namespace {

using Settings = std::vector<std::pair<std::string, std::string>>;

Settings settings_of(const Ranks& ranks, const Algorithms& algorithms, Config config, Start start) {
  std::vector<std::string> names;
  std::vector<std::size_t> slot_counts;
  for (int group = 0; group < algorithms.group_count(); ++group) {
    const Algorithm& algorithm = algorithms.of(group);
    const bool is_piecemeal = algorithm.reach() == Algorithm::Reach::tensor;
    names.push_back(quote(algorithm.name()) + (is_piecemeal ? " (a tensor at a time)" : ""));
    slot_counts.push_back(algorithm.slots().size());
    if (algorithms.by_segment().size() == 1) break;
  }
  const MatrixProducts* products = ranks.context().products.get();
  const bool iterates_in_bf16 = algorithms.with_reach(Algorithm::Reach::matrix) != nullptr &&
                                products != nullptr && products->prefers_bf16();
  Settings settings{
      {"the optimizer", fmt::to_string(fmt::join(names, ", "))},
      {"the number of slots", fmt::to_string(fmt::join(slot_counts, ", "))},
      {"the source of the first values", start == Start::from_weights ? "the weights" : "a checkpoint"},
      {"the size of Context::data_parallel", fmt::to_string(ranks.data_parallel().size())},
      {"Context::reduce_gradients", fmt::to_string(ranks.context().reduce_gradients)},
      {"Context::bucket_bytes", fmt::to_string(ranks.context().bucket_bytes)}};
  for (const Field& field : fields_of(config)) {
    // Pipeline stages and the like may use other formats and batches. Only held gradients travel by the count
    // of micro-batches.
    const bool is_the_loops = field.name.starts_with("recipe.") || field.name.starts_with("batch.");
    const bool travels_by_it = field.name == "batch.accumulation_steps" && ranks.streams_gradients(config);
    if (is_the_loops && !travels_by_it) continue;
    settings.emplace_back(field.name, field.in_effect ? printable(field.text()) : "not in use");
  }
  settings.emplace_back("MatrixProducts::prefers_bf16", fmt::to_string(iterates_in_bf16));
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
std::uint64_t hash_of_values(const std::shared_ptr<Device>& device, const Entry& entry) {
  constexpr std::int64_t kChunk = std::int64_t{1} << 20;
  const TensorRef& source = entry.initial.empty() ? entry.weight : entry.initial;
  std::uint64_t hash = 0;
  for (std::int64_t begin = 0; begin < source.size(); begin += kChunk) {
    const std::vector<float> values =
        download_floats(device, source, {begin, std::min(begin + kChunk, source.size())});
    hash = XXH3_64bits_withSeed(values.data(), values.size() * sizeof(float), hash);
  }
  return hash;
}

std::vector<Declaration> pieces_of(const ParameterTable& table, const std::shared_ptr<Device>& device,
                                   Start start) {
  std::vector<Declaration> pieces;
  for (const Entry& entry : table.entries()) {
    const Parameter& parameter = entry.parameter;
    pieces.push_back({.name = parameter.name,
                      .expert = parameter.expert,
                      .shape = parameter.shape,
                      .place = parameter.place,
                      .settings = settings_text(entry),
                      .values_hash = start == Start::from_weights ? hash_of_values(device, entry) : 0,
                      .grad_dtypes = entry.grad_dtype ? 1U << static_cast<int>(*entry.grad_dtype) : 0,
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

// A loop that shards for itself gives each rank another slice, and then also reduces for itself.
void require_dense_everywhere(const Ranks& ranks, const ParameterTable& table, const Layout& layout) {
  for (const Entry& entry : table.entries()) {
    const bool is_slice = entry.weight.size() != entry.whole_size;
    if (entry.parameter.expert >= 0 || entry.weight.size() == 0 || (is_slice && !ranks.reduces())) continue;
    const int holders = layout.peer_sets[layout.pieces[entry.index].peers].size();
    if (holders == ranks.data_parallel().size()) continue;
    fail(
        "{}{} is on {} of the {} data-parallel ranks. "
        "Only an expert, marked by Parameter::expert, may be missing from some",
        is_slice ? "this piece of " : "", entry.label, holders, ranks.data_parallel().size());
  }
}

}  // namespace

Layout agree_on_layout(const Ranks& ranks, const ParameterTable& table, const Algorithms& algorithms,
                       const Config& config, Start start) {
  Layout layout;
  if (ranks.alone()) {
    for (const Entry& entry : table.entries()) {
      layout.pieces.push_back({.tensor = static_cast<std::uint32_t>(entry.index)});
      layout.tensors.push_back({entry.parameter.name, entry.parameter.expert});
    }
    return layout;
  }
  const HostCollectives& world = ranks.world();
  require_same_settings(world, settings_of(ranks, algorithms, config, start));
  std::vector<Declaration> pieces = ranks.together([&] { return pieces_of(table, ranks.device(), start); });
  const std::vector<int> peers = world_ranks_of(ranks.data_parallel(), world.rank());
  layout = make_layout(exchange_rosters(world, std::move(pieces)), world.rank(), peers);
  world.together([&] { require_dense_everywhere(ranks, table, layout); });
  return layout;
}

}  // namespace fp8opt::detail
