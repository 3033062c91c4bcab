#include "tools/cli/plan/remedies.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>

#include "fp8opt/error.h"

namespace fp8opt::cli {
namespace {

// From the least drastic to the most. A set of them is a number with a bit for each, so that sets are in the
// same order.
enum Measure : std::uint8_t {
  shard_state,
  shard_gradients,
  fp8_state,
  lean_state,
  compact_state,
  narrow_sums,
  offload_state,
  release_gradients,
  minimal_state,
  measure_count
};
using Measures = unsigned;

constexpr Measures bit_of(Measure measure) { return 1U << measure; }

constexpr std::array<const char*, measure_count> kPrices{
    "the ranks exchange weights in each step",
    "the ranks exchange gradients in each micro-batch",
    "the state is rounded",
    "the state is rounded",
    "the state is rounded",
    "sums of gradients are rounded, so use at most 16 micro-batches",
    "each step moves state between the host and the GPU",
    "no global clipping or skipping, and one micro-batch",
    "no master weights, which costs accuracy"};

constexpr std::int64_t kMostNarrowSums = 16;  // docs/gradients.md has the errors
constexpr std::int64_t kMostRanks = 1 << 16;
constexpr int kOffloadSteps = 10;

struct Attempt {
  Measures measures;
  std::int64_t ranks;
  std::int64_t model_parallel;
  int offload_steps = kOffloadSteps;

  bool has(Measure measure) const { return (measures & bit_of(measure)) != 0; }
};

// They would set one option to two values.
bool have_conflict(Measures measures) {
  const auto has_two_of = [&](Measures some) { return std::popcount(measures & some) > 1; };
  return has_two_of(bit_of(fp8_state) | bit_of(lean_state) | bit_of(compact_state) | bit_of(minimal_state)) ||
         has_two_of(bit_of(shard_state) | bit_of(shard_gradients)) ||
         has_two_of(bit_of(release_gradients) | bit_of(shard_gradients)) ||
         has_two_of(bit_of(release_gradients) | bit_of(narrow_sums));
}

class RemedySearch {
 public:
  RemedySearch(const PlannedModel& model, const RunOptions& options, std::int64_t budget)
      : model_(model), options_(options), given_(options.resolve().config), budget_(budget) {}

  // For each measure, the least drastic set that ends with it and has none to spare.
  void add_settings() {
    std::vector<Measures> enough;
    for (Measures measures = 1; measures < bit_of(measure_count); ++measures) {
      if (std::ranges::any_of(enough, [&](Measures fewer) { return (measures & fewer) == fewer; })) continue;
      Attempt attempt{measures, options_.ranks, options_.model_parallel};
      std::optional<Remedy> remedy = evaluate(attempt);
      if (!remedy) continue;
      const bool ends_otherwise = enough.empty() || std::bit_width(enough.back()) != std::bit_width(measures);
      enough.push_back(measures);
      if (!ends_otherwise) continue;
      while (attempt.has(offload_state) && --attempt.offload_steps > 0) {
        const std::optional<Remedy> less = evaluate(attempt);
        if (!less) break;
        remedy = less;
      }
      remedy->price = kPrices.at(std::bit_width(measures) - 1);
      remedies.push_back(*remedy);
    }
  }

  // With sharding alone, then with a smaller state, then with the model split, as long as each takes fewer.
  void add_ranks() {
    std::int64_t most = kMostRanks;
    for (const auto& [limit, splits] :
         {std::pair{fp8_state, false}, {narrow_sums, false}, {narrow_sums, true}}) {
      for (std::int64_t ranks = options_.ranks * (splits ? 1 : 2); ranks <= most; ranks *= 2) {
        if (splits ? add_split(ranks, limit) : add_first(ranks, options_.model_parallel, limit))
          most = ranks - 1;
      }
    }
  }

  std::vector<Remedy> remedies;

 private:
  bool add_first(std::int64_t ranks, std::int64_t model_parallel, Measure limit) {
    for (Measures measures = 0; measures < bit_of(limit); ++measures) {
      std::optional<Remedy> remedy = evaluate({measures, ranks, model_parallel});
      if (!remedy) continue;
      remedy->price = model_parallel == options_.model_parallel ? "more GPUs"
                                                                : "your training code has to split the model";
      remedies.push_back(*remedy);
      return true;
    }
    return false;
  }

  bool add_split(std::int64_t ranks, Measure limit) {
    for (std::int64_t parts = 2 * options_.model_parallel; ranks % parts == 0; parts *= 2) {
      if (add_first(ranks, parts, limit)) return true;
    }
    return false;
  }

  // Makes the changes, and returns them as the command's options.
  std::string apply(const Attempt& attempt, RunOptions& options) const {
    std::vector<std::string> words;
    const auto set = [&](bool is_change, std::string key, const std::string& value) {
      if (!is_change) return;
      options.settings.overrides["fp8opt." + key] = value;
      std::ranges::replace(key, '_', '-');
      words.push_back(fmt::format("--{} {}", key, value));
    };
    options.ranks = attempt.ranks;
    options.model_parallel = attempt.model_parallel;
    if (attempt.ranks != options_.ranks) words.push_back(fmt::format("--ranks {}", attempt.ranks));
    if (attempt.model_parallel != options_.model_parallel)
      words.push_back(fmt::format("--model-parallel {}", attempt.model_parallel));

    set(attempt.has(shard_state) && given_.zero_stage == 0, "zero_stage", "1");
    set(attempt.has(shard_gradients) && given_.zero_stage != 2, "zero_stage", "2");
    for (const auto& [measure, state] : {std::pair{fp8_state, "fp8"},
                                         {lean_state, "lean"},
                                         {compact_state, "compact"},
                                         {minimal_state, "minimal"}})
      set(attempt.has(measure), "state", state);
    const bool holds = attempt.has(shard_gradients) || attempt.has(narrow_sums);
    set(holds && given_.gradients != GradientMode::held, "gradients", "held");
    set(attempt.has(narrow_sums), "held_dtype", "e4m3");
    set(attempt.has(release_gradients), "gradients", "released");
    if (attempt.has(release_gradients) && given_.gradient_clipping != 0) {
      options.settings.overrides["gradient_clipping"] = "0";
      words.emplace_back("--set gradient_clipping=0");
    }
    set(attempt.has(offload_state), "offload", fmt::to_string(attempt.offload_steps / double{kOffloadSteps}));
    return fmt::format("{}", fmt::join(words, " "));
  }

  // Nothing unless it fits, and the library accepts it.
  std::optional<Remedy> evaluate(const Attempt& attempt) const {
    if (have_conflict(attempt.measures)) return std::nullopt;
    RunOptions options = options_;
    const std::string words = apply(attempt, options);
    try {
      const RunSetup setup = options.resolve();
      // Released gradients are not reduced over ranks, and their tensors are not split.
      if (setup.config.gradients == GradientMode::released && setup.ranks > 1 &&
          (attempt.has(release_gradients) || setup.ranks != options_.ranks ||
           setup.model_parallel != options_.model_parallel))
        return std::nullopt;
      if (attempt.has(narrow_sums) && setup.config.batch.accumulation_steps > kMostNarrowSums)
        return std::nullopt;
      const std::optional<Footprint> footprint = model_.footprint(setup);
      if (!footprint || footprint->needed() > budget_) return std::nullopt;
      return Remedy{words, "", *footprint};
    } catch (const ConfigError&) {
      return std::nullopt;
    }
  }

  const PlannedModel& model_;
  const RunOptions& options_;
  Config given_;
  std::int64_t budget_;
};

}  // namespace

std::vector<Remedy> find_remedies(const PlannedModel& model, const RunOptions& options, std::int64_t budget) {
  RemedySearch search(model, options, budget);
  search.add_settings();
  search.add_ranks();
  return std::move(search.remedies);
}

}  // namespace fp8opt::cli
