#include "runtime/step/arrivals.h"

#include <algorithm>
#include <map>

#include "base/text.h"

namespace fp8opt::detail {
namespace {

bool is_dense(const Entry& entry) { return entry.parameter.expert < 0 && entry.weight.size() != 0; }

std::string gradients_text(std::int64_t count) {
  return count == 0 ? "no gradient" : fmt::format("{} gradient{}", count, count == 1 ? "" : "s");
}

}  // namespace

Arrivals::Arrivals(const ParameterTable& table, const Config& config)
    : table_(table),
      releases_(config.gradients == GradientMode::released),
      limit_(config.batch.accumulation_steps) {
  if (config.gradients == GradientMode::borrowed) return;
  for (const Entry* entry : table.trained())
    tallies_.push_back({std::vector<std::int64_t>(1 + entry->aliases.size())});
}

std::size_t Arrivals::count(const Entry& entry, const std::string& name, bool has_values, bool is_captured) {
  const auto alias = std::ranges::find(entry.aliases, name);
  const std::size_t place = alias == entry.aliases.end() ? 0 : 1 + (alias - entry.aliases.begin());
  Tally& tally = tallies_[entry.plan];
  std::int64_t& count = tally.by_name[place];
  if (releases_ && (count != 0 || (has_values && tally.had_values))) {
    fail("{} has had its gradient in this step, and a released one is applied at once. {}", entry.label,
         count == 0 ? "Add up the gradients of a tied weight first, or hold them"
                    : "Call step() first, or hold the gradients to add up micro-batches");
  }
  if (limit_ && !is_captured && count >= *limit_) {
    fail("{} already has {} in this step, and batch.accumulation_steps is {}", entry.label,
         gradients_text(count), *limit_);
  }
  tally.most = std::max(tally.most, ++count);
  tally.had_values = tally.had_values || has_values;
  if (is_dense(entry)) micro_batches_ = std::max(micro_batches_, count);
  if (first_ == nullptr) first_ = &entry;
  graph_may_bring_them_ = graph_may_bring_them_ || is_captured;
  return place;
}

void Arrivals::clear() {
  for (Tally& tally : tallies_) {
    std::ranges::fill(tally.by_name, 0);
    tally.most = 0;
    tally.had_values = false;
  }
  first_ = nullptr;
  micro_batches_ = 1;
}

std::int64_t Arrivals::usual() const {
  std::map<std::int64_t, std::int64_t> parameters_with;
  for (const Entry* entry : table_.trained()) {
    if (is_dense(*entry) && tallies_[entry->plan].most != 0) ++parameters_with[tallies_[entry->plan].most];
  }
  std::pair<std::int64_t, std::int64_t> commonest{0, 0};
  for (const auto& [count, parameters] : parameters_with)
    commonest = std::max(commonest, {parameters, count});
  return commonest.second;
}

void Arrivals::require_none_repeated() const {
  const std::int64_t expected = usual();
  if (expected == 0) return;
  for (const Entry* entry : table_.trained()) {
    const std::int64_t count = tallies_[entry->plan].most;
    if (count <= expected) continue;
    fail(
        "{} has {} in this step, but most parameters have {}. Nothing has changed: give the others the rest, "
        "or call zero_grad() and begin the step again",
        entry->label, gradients_text(count), expected);
  }
}

std::vector<const Entry*> Arrivals::forgotten() const {
  std::vector<const Entry*> entries;
  if (first_ == nullptr && graph_may_bring_them_) return entries;
  const std::int64_t expected = std::max<std::int64_t>(usual(), 1);
  std::ranges::copy_if(table_.trained(), std::back_inserter(entries), [&](const Entry* entry) {
    return is_dense(*entry) && tallies_[entry->plan].most < expected;
  });
  return entries;
}

void Arrivals::throw_forgotten(const std::vector<const Entry*>& entries) const {
  const std::int64_t expected = usual();
  fail(
      "{} has {} in this step{}{}. The step is still open: give take_grad what is missing, or an empty view "
      "for none, and call step() again",
      entries.front()->label, gradients_text(tallies_[entries.front()->plan].most),
      expected > 1 ? fmt::format(", where most parameters have {}", expected) : "",
      entries.size() > 1 ? fmt::format(", and {} more lack one", entries.size() - 1) : "");
}

void Arrivals::require_complete() const {
  require_none_repeated();
  if (const std::vector<const Entry*> entries = forgotten(); !entries.empty()) throw_forgotten(entries);
}

}  // namespace fp8opt::detail
