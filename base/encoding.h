// Text files as editors save them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace fp8opt::detail {

inline constexpr std::size_t kMaxDocumentBytes = std::size_t{4} << 20;

// Stops just past kMaxDocumentBytes, so that an endless file is refused too. Throws IoError.
std::string read_document_bytes(const std::string& path);

// UTF-8 with "\n" line ends, from UTF-8 or UTF-16, with or without a byte-order mark. Throws ConfigError.
std::string plain_text(std::string_view bytes);

// A surrogate without its partner becomes U+FFFD.
std::string utf8_of(std::u16string units);

}  // namespace fp8opt::detail
