// JSON from files that may be damaged.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace fp8opt::detail {

inline constexpr int kMaxJsonDepth = 16;

// The JSON library allocates in order to destroy a tree, which ends the process when memory has run out.
struct DeleteLeavesFirst {
  void operator()(nlohmann::json* root) const;
};
using JsonDocument = std::unique_ptr<nlohmann::json, DeleteLeavesFirst>;

// Throws CheckpointError, starting with `what`, if the text is not JSON or nests too deeply.
JsonDocument parse_json(std::string_view text, std::string_view what);

std::optional<std::int64_t> json_integer(const nlohmann::json& value);

// The text as a JSON string, unless it is not UTF-8.
std::optional<std::string> json_string(const std::string& text);

}  // namespace fp8opt::detail
