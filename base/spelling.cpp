#include "base/spelling.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "base/text.h"

namespace fp8opt::detail {
namespace {

// Insertions, deletions, substitutions and swaps of neighbours.
std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> before(to.size() + 1);
  std::vector<std::size_t> above(to.size() + 1);
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (std::size_t i = 1; i <= from.size(); ++i) {
    before.swap(above);
    above.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= to.size(); ++j) {
      const std::size_t substitution = above[j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1);
      row[j] = std::min({above[j] + 1, row[j - 1] + 1, substitution});
      const bool swapped = i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1];
      if (swapped) row[j] = std::min(row[j], before[j - 2] + 1);
    }
  }
  return row.back();
}

std::size_t tolerated_edits(std::string_view word) {
  if (word.size() <= 5) return 1;
  return word.size() <= 15 ? 2 : 3;
}

}  // namespace

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlank = " \t\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlank), text.size()));
  return text.substr(0, text.find_last_not_of(kBlank) + 1);
}

Words split(std::string_view text, std::string_view separators) {
  Words parts;
  while (!text.empty()) {
    const std::size_t length = std::min(text.find_first_of(separators), text.size());
    if (length > 0) parts.push_back(text.substr(0, length));
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return parts;
}

bool is_in_module(std::string_view name, std::string_view module) {
  const Words parts = split(name, "./");
  const Words wanted = split(module, "./");
  return !wanted.empty() &&
         std::search(parts.begin(), parts.end(), wanted.begin(), wanted.end()) != parts.end();
}

bool contains(const Words& words, std::string_view word) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

std::string list_text(const Words& words) { return fmt::format("{}", fmt::join(words, ", ")); }

std::string_view closest(std::string_view word, const Words& candidates) {
  const std::string lower = lower_case(word);
  std::string_view best;
  std::size_t best_distance = SIZE_MAX;
  for (const std::string_view candidate : candidates) {
    const std::size_t limit = tolerated_edits(candidate);
    const bool cut_short = candidate.starts_with(lower) && 4 * word.size() >= 3 * candidate.size();
    if (word.size() > candidate.size() + limit || (candidate.size() > word.size() + limit && !cut_short))
      continue;
    const std::size_t edits = edit_distance(lower, lower_case(candidate));
    const std::size_t distance = cut_short ? std::min(edits, limit) : edits;
    if (distance <= limit && distance < best_distance) {
      best = candidate;
      best_distance = distance;
    }
  }
  return best;
}

std::string suggestion(std::string_view word, const Words& candidates) {
  const std::string_view best = closest(word, candidates);
  return best.empty() ? "" : fmt::format("; did you mean {}?", quote(best));
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  return text.size() <= kLongest ? quote(text) : quote(text.substr(0, kLongest)) + "...";
}

}  // namespace fp8opt::detail
