// Comparing names as people type them.
#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fp8opt::detail {

using Words = std::vector<std::string_view>;

// ASCII only, whatever the locale.
std::string lower_case(std::string_view text);

// Without blanks at either end.
std::string_view trimmed(std::string_view text);

// The parts between any of the separators, without empty ones.
Words split(std::string_view text, std::string_view separators);

// The whole word as a number, whatever the locale.
template <class Number>
std::optional<Number> parse_number(std::string_view word) {
  if (word.starts_with('+')) word.remove_prefix(1);
  Number number{};
  const std::from_chars_result result = std::from_chars(word.data(), word.data() + word.size(), number);
  if (result.ec != std::errc{} || result.ptr != word.data() + word.size()) return std::nullopt;
  return number;
}

// The same for a count, which has no sign.
inline std::optional<std::int64_t> parse_count(std::string_view word) {
  const std::optional<std::int64_t> count = parse_number<std::int64_t>(word);
  return count >= 0 && !word.starts_with('+') ? count : std::nullopt;
}

// Whether the module's parts, between dots or slashes, stand in a row in the tensor's name.
bool is_in_module(std::string_view name, std::string_view module);

bool contains(const Words& words, std::string_view word);

// "a, b, c"
std::string list_text(const Words& words);

// The candidate that `word` is probably a misspelling of, or nothing.
std::string_view closest(std::string_view word, const Words& candidates);

// "; did you mean 'x'?", or nothing.
std::string suggestion(std::string_view word, const Words& candidates);

// quote(), cut short where the text is long.
std::string excerpt(std::string_view text);

}  // namespace fp8opt::detail
