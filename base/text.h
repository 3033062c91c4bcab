// Building messages.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fp8opt/error.h"

namespace fp8opt::detail {

template <class ErrorType = ArgumentError, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw ErrorType(fmt::format(format, std::forward<Args>(args)...));
}

// Escapes control characters and broken UTF-8, so that a name from outside cannot drive a terminal.
std::string printable(std::string_view text);

// The same, in single quotes.
std::string quote(std::string_view text);

// Of valid UTF-8, such as printable() gives.
std::size_t character_count(std::string_view text);

// "[3072, 768]"
std::string shape_text(const std::vector<std::int64_t>& shape);

// "1.50 MiB"
std::string bytes_text(double bytes);

}  // namespace fp8opt::detail
