#include "tools/cli/models/json_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "checkpoint/file_system.h"

namespace fp8opt::cli {
namespace {

constexpr std::int64_t kMaxJsonFileBytes = std::int64_t{256} << 20;

std::string with_null_for_nonfinite(std::string_view text) {
  constexpr std::string_view kNonfinite[] = {"-Infinity", "Infinity", "NaN"};
  std::string result;
  bool is_in_string = false;
  while (!text.empty()) {
    const auto* word = std::ranges::find_if(
        kNonfinite, [&](std::string_view each) { return !is_in_string && text.starts_with(each); });
    if (word != std::end(kNonfinite)) {
      result += "null";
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
  return detail::parse_json(with_null_for_nonfinite(file->read_string(0, file->size())), detail::quote(path));
}

}  // namespace fp8opt::cli
