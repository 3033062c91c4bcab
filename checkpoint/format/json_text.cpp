#include "checkpoint/format/json_text.h"

#include <limits>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/text.h"

namespace fp8opt::detail {
namespace {

bool nests_too_deeply(std::string_view text) {
  std::int64_t depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size() && depth <= kMaxJsonDepth; ++i) {
    const char character = text[i];
    if (character == '"') in_string = !in_string;
    if (in_string && character == '\\') ++i;
    if (!in_string && (character == '[' || character == '{')) ++depth;
    if (!in_string && (character == ']' || character == '}')) --depth;
  }
  return depth > kMaxJsonDepth;
}

void empty_out(nlohmann::json& value) {
  if (!value.is_structured()) return;
  for (nlohmann::json& child : value) empty_out(child);
  value.clear();
}

}  // namespace

void DeleteLeavesFirst::operator()(nlohmann::json* root) const {
  empty_out(*root);
  delete root;
}

JsonDocument parse_json(std::string_view text, std::string_view what) {
  if (nests_too_deeply(text)) fail<CheckpointError>("{} nests deeper than {} levels", what, kMaxJsonDepth);
  JsonDocument document(new nlohmann::json);
  std::istringstream stream{std::string(text)};
  try {
    stream >> *document;  // unlike parse(), this leaves even half a tree to our deleter
  } catch (const nlohmann::json::exception& error) {
    constexpr std::size_t kLongest = 200;  // the parser quotes its last token, which may be huge
    const std::string_view cause = error.what();
    fail<CheckpointError>("{} is not JSON: {}", what, printable(cause.substr(0, kLongest)));
  }
  if (char next = 0; stream >> next && next != '\0')
    fail<CheckpointError>("{} is not JSON: text follows it", what);
  return document;
}

std::optional<std::int64_t> json_integer(const nlohmann::json& value) {
  constexpr std::uint64_t kLargest = std::numeric_limits<std::int64_t>::max();
  if (!value.is_number_integer()) return std::nullopt;
  if (value.is_number_unsigned() && value.get<std::uint64_t>() > kLargest) return std::nullopt;
  return value.get<std::int64_t>();
}

std::optional<std::string> json_string(const std::string& text) {
  try {
    return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/true);
  } catch (const nlohmann::json::type_error&) {
    return std::nullopt;
  }
}

}  // namespace fp8opt::detail
