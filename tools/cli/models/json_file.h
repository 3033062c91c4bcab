// The JSON files in a model's folder, which Python wrote.
#pragma once

#include <string>

#include "checkpoint/format/json_text.h"

namespace fp8opt::cli {

// Python's Infinity and NaN, which JSON lacks, become strings that start with a NUL. Other faults in the text
// are CheckpointErrors.
detail::JsonDocument read_json_file(const std::string& path);

// With those strings as Python's words again.
std::string json_file_text(const nlohmann::json& root);

}  // namespace fp8opt::cli
