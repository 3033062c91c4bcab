#include "base/text.h"

#include <fmt/ranges.h>
#include <utf8.h>

#include <array>

namespace fp8opt::detail {
namespace {

// The length of the well-formed, visible character that starts the text, or 0.
std::size_t visible_length(std::string_view text) {
  constexpr std::size_t kLongestCharacter = 4;
  if (utf8::find_invalid(text.substr(0, kLongestCharacter)) == 0) return 0;
  const char* end = text.data();
  const char32_t code = utf8::unchecked::next(end);
  const bool is_control = code < 0x20 || (code >= 0x7F && code < 0xA0);
  const bool reorders_text = (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return is_control || reorders_text ? 0 : end - text.data();
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::size_t length = visible_length(text);
    if (length == 0) result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    result += text.substr(0, length);
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return result;
}

std::string quote(std::string_view text) { return "'" + printable(text) + "'"; }

std::size_t character_count(std::string_view text) { return utf8::distance(text.begin(), text.end()); }

std::string shape_text(const std::vector<std::int64_t>& shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

std::string bytes_text(double bytes) {
  if (bytes < 1024) return fmt::format("{:.0f} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB"};
  std::size_t unit = 0;
  for (bytes /= 1024; bytes >= 1024 && unit + 1 < kUnits.size(); bytes /= 1024) ++unit;
  return fmt::format("{:.2f} {}", bytes, kUnits[unit]);
}

}  // namespace fp8opt::detail
