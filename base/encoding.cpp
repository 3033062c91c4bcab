#include "base/encoding.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "base/text.h"

namespace fp8opt::detail {
namespace {

void append_utf8(char32_t code, std::string& out) {
  constexpr std::array<char32_t, 4> kLeads{0, 0xC0, 0xE0, 0xF0};
  const int trailing = int{code >= 0x80} + int{code >= 0x800} + int{code >= 0x10000};
  out += static_cast<char>(kLeads[trailing] | code >> (6 * trailing));
  for (int i = trailing - 1; i >= 0; --i) out += static_cast<char>(0x80 | (code >> (6 * i) & 0x3F));
}

std::string from_utf16(std::string_view bytes, bool big_endian) {
  if (bytes.size() % 2 != 0) fail<ConfigError>("the text looks like UTF-16, but has an odd number of bytes");
  std::u16string units;
  for (std::size_t i = 0; i < bytes.size(); i += 2) {
    const auto high = static_cast<unsigned char>(bytes[big_endian ? i : i + 1]);
    const auto low = static_cast<unsigned char>(bytes[big_endian ? i + 1 : i]);
    units += static_cast<char16_t>(high << 8 | low);
  }
  return utf8_of(units);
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

std::string utf8_of(std::u16string_view units) {
  std::string out;
  for (std::size_t i = 0; i < units.size(); ++i) {
    char32_t code = units[i];
    const bool paired =
        (code & 0xFC00) == 0xD800 && i + 1 < units.size() && (units[i + 1] & 0xFC00) == 0xDC00;
    if (paired) {
      code = 0x10000 + ((code & 0x3FF) << 10 | (units[++i] & 0x3FFU));
    } else if ((code & 0xF800) == 0xD800) {
      code = 0xFFFD;
    }
    append_utf8(code, out);
  }
  return out;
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
  const std::string utf8 = to_utf8(bytes);
  if (utf8.find('\0') != std::string::npos) fail<ConfigError>("this is not text in UTF-8 or UTF-16");

  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  std::string text;
  for (std::size_t i = utf8.starts_with(kMark) ? kMark.size() : 0; i < utf8.size(); ++i) {
    if (utf8[i] == '\r' && utf8[i + 1] == '\n') continue;
    text += utf8[i] == '\r' ? '\n' : utf8[i];
  }
  return text;
}

}  // namespace fp8opt::detail
