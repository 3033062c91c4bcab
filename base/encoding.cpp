#include "base/encoding.h"

#include <utf8.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "base/text.h"

namespace fp8opt::detail {
namespace {

std::string from_utf16(std::string_view bytes, bool big_endian) {
  if (bytes.size() % 2 != 0) fail<ConfigError>("the text looks like UTF-16, but has an odd number of bytes");
  std::u16string units;
  for (std::size_t i = 0; i < bytes.size(); i += 2) {
    const auto high = static_cast<unsigned char>(bytes[big_endian ? i : i + 1]);
    const auto low = static_cast<unsigned char>(bytes[big_endian ? i + 1 : i]);
    units += static_cast<char16_t>(high << 8 | low);
  }
  return utf8_of(std::move(units));
}

// Without a mark, the zero byte of the first character gives UTF-16 away.
std::string to_utf8(std::string_view bytes) {
  if (bytes.size() < 2) return std::string(bytes);
  if (bytes.starts_with("\xFF\xFE") || bytes[1] == '\0') return from_utf16(bytes, false);
  if (bytes.starts_with("\xFE\xFF") || bytes[0] == '\0') return from_utf16(bytes, true);
  return std::string(bytes);
}

[[noreturn]] void fail_to_read(const std::string& path) {
  const std::string cause = std::generic_category().message(errno);
  fail<IoError>("cannot read {}: {}", quote(path), cause);
}

struct CloseFile {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};

}  // namespace

// utfcpp would refuse a lone surrogate, which JSON's escapes allow.
std::string utf8_of(std::u16string units) {
  const auto is_first_half = [](char16_t unit) { return unit >= 0xD800 && unit < 0xDC00; };
  const auto is_second_half = [](char16_t unit) { return unit >= 0xDC00 && unit < 0xE000; };
  for (std::size_t i = 0; i < units.size(); ++i) {
    if (is_first_half(units[i]) && is_second_half(units[i + 1])) {
      ++i;
    } else if (is_first_half(units[i]) || is_second_half(units[i])) {
      units[i] = u'\uFFFD';
    }
  }
  return utf8::utf16to8(units);
}

std::string read_document_bytes(const std::string& path) {
  const std::unique_ptr<std::FILE, CloseFile> file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail_to_read(path);
  std::string bytes;
  std::array<char, 16384> chunk{};
  while (bytes.size() <= kMaxDocumentBytes && std::feof(file.get()) == 0) {
    bytes.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file.get()));
    if (std::ferror(file.get()) != 0) fail_to_read(path);
  }
  return bytes;
}

std::string plain_text(std::string_view bytes) {
  if (bytes.size() > kMaxDocumentBytes) {
    fail<ConfigError>("the text is larger than the limit of {}", bytes_text(kMaxDocumentBytes));
  }
  const std::string decoded = to_utf8(bytes);
  if (decoded.find('\0') != std::string::npos) fail<ConfigError>("this is not text in UTF-8 or UTF-16");

  std::string text;
  for (std::size_t i = utf8::starts_with_bom(decoded) ? sizeof utf8::bom : 0; i < decoded.size(); ++i) {
    if (decoded[i] == '\r' && decoded[i + 1] == '\n') continue;
    text += decoded[i] == '\r' ? '\n' : decoded[i];
  }
  return text;
}

}  // namespace fp8opt::detail
