// Hjson, the superset of JSON that DeepSpeed reads. Errors are ConfigErrors with a line and a column.
#pragma once

#include <string_view>

#include "runtime/config/document/value.h"

namespace fp8opt::detail {

inline constexpr int kMaxNesting = 32;
inline constexpr int kMaxValues = 50'000;

// A whole file's bytes, which hold one object. Its braces are optional.
Value parse_document(std::string_view bytes);

// One value, such as follows the '=' of a command line. It has no line numbers.
Value parse_value(std::string_view text);

}  // namespace fp8opt::detail
