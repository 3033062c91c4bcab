#include "tools/cli/models/json_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "checkpoint/file_system.h"

namespace fp8opt::cli {
namespace {

constexpr std::int64_t kMaxJsonFileBytes = std::int64_t{256} << 20;
constexpr std::string_view kNonfinite[] = {"-Infinity", "Infinity", "NaN"};

std::string marked(std::string_view word) { return fmt::format(R"("\u0000{}")", word); }

std::string with_nonfinite_marked(std::string_view text) {
  std::string result;
  bool is_in_string = false;
  while (!text.empty()) {
    const auto* word = std::ranges::find_if(
        kNonfinite, [&](std::string_view each) { return !is_in_string && text.starts_with(each); });
    if (word != std::end(kNonfinite)) {
      result += marked(*word);
      text.remove_prefix(word->size());
      continue;
    }
    if (text.front() == '"') is_in_string = !is_in_string;
    const std::string_view next = text.substr(0, text.front() == '\\' ? 2 : 1);
    result += next;
    text.remove_prefix(next.size());
  }
  return result;
}

}  // namespace

detail::JsonDocument read_json_file(const std::string& path) {
  const auto file = detail::make_posix_file_system()->open(path);
  if (file->size() > kMaxJsonFileBytes) {
    detail::fail<CheckpointError>("{} has {} bytes, and the limit for JSON is {}", detail::quote(path),
                                  file->size(), kMaxJsonFileBytes);
  }
  return detail::parse_json(with_nonfinite_marked(file->read_string(0, file->size())), detail::quote(path));
}

std::string json_file_text(const nlohmann::json& root) {
  std::string text = root.dump(2, ' ', /*ensure_ascii=*/true) + "\n";
  for (const std::string_view word : kNonfinite) {
    const std::string mark = marked(word);
    for (std::size_t at = text.find(mark); at != std::string::npos; at = text.find(mark, at))
      text.replace(at, mark.size(), word);
  }
  return text;
}

}  // namespace fp8opt::cli
