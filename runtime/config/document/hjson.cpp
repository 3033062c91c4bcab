#include "runtime/config/document/hjson.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "base/encoding.h"
#include "base/spelling.h"
#include "base/text.h"

namespace fp8opt::detail {
namespace {

using Kind = Value::Kind;

constexpr std::string_view kBlank = " \t\n";
constexpr std::string_view kPunctuation = "{}[],:";
constexpr std::string_view kTripleQuote = "'''";

bool one_of(char c, std::string_view set) { return set.find(c) != std::string_view::npos; }

// What a bare word is, if not the start of a string.
Kind kind_of(std::string_view word) {
  if (word == "null") return Kind::null;
  if (word == "true" || word == "false") return Kind::boolean;
  return parse_number<double>(word) ? Kind::number : Kind::string;
}

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Value document() {
    skip_blanks();
    if (at_end()) fail<ConfigError>("the text is empty; write {{}} for the defaults");
    if (peek() == '[') error("expected an object of settings, found a list");
    return finish(peek() == '{' ? value(0) : object('\0', 0));
  }

  Value lone_value() {
    skip_blanks();
    return at_end() ? Value{Kind::string} : finish(value(0));
  }

 private:
  Value finish(Value result) {
    skip_blanks();
    if (!at_end()) unexpected("the end of the text");
    return result;
  }

  bool at_end() const { return position_ == text_.size(); }
  std::string_view rest() const { return text_.substr(position_); }
  char peek() const { return at_end() ? '\0' : text_[position_]; }
  std::string_view rest_of_line() const { return rest().substr(0, rest().find('\n')); }
  bool comment_at(std::size_t position) const {
    const std::string_view ahead = text_.substr(position);
    return ahead.starts_with('#') || ahead.starts_with("//") || ahead.starts_with("/*");
  }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest().substr(0, count);
    for (const char c : taken) {
      line_ += c == '\n' ? 1 : 0;
      // Such a byte is 10xxxxxx. Nothing is decoded, because a comment may well be in Latin-1.
      const bool continues_character = (c & 0xC0) == 0x80;
      column_ = c == '\n' ? 1 : column_ + (continues_character ? 0 : 1);
    }
    position_ += taken.size();
    return taken;
  }

  [[noreturn]] void error(std::string_view message) const {
    fail<ConfigError>("line {}, column {}: {}", line_, column_, message);
  }

  [[noreturn]] void unexpected(std::string_view expected) const {
    const std::string_view line = rest_of_line();
    std::string found = line.empty() ? "the end of the line" : excerpt(line);
    if (at_end()) found = "the end of the text";
    error(fmt::format("expected {}, found {}{}", expected, found, hint_));
  }

  // A no-break or zero-width space, from a web page, would otherwise start a key that nobody knows.
  bool skip_pasted_blank() {
    for (const std::string_view blank : {"\u00A0", "\u200B", "\uFEFF"}) {
      if (rest().starts_with(blank)) return !take(blank.size()).empty();
    }
    return false;
  }

  void skip_blanks() {
    while (true) {
      take(rest().find_first_not_of(kBlank));
      if (skip_pasted_blank()) continue;
      if (!comment_at(position_)) return;
      if (!rest().starts_with("/*")) {
        take(rest().find('\n'));
        continue;
      }
      const std::size_t end = rest().find("*/", 2);
      if (end == std::string_view::npos) error("this comment is never closed");
      take(end + 2);
    }
  }

  // Commas between items are optional, and one may trail.
  void skip_separator() {
    skip_blanks();
    if (peek() == ',') take(1);
    skip_blanks();
  }

  Value value(int depth) {
    if (depth >= kMaxNesting) error(fmt::format("nested more than {} deep", kMaxNesting));
    if (++values_ > kMaxValues) error(fmt::format("more than {} values", kMaxValues));
    const int line = line_;
    Value result = unnumbered_value(depth);
    result.line = line;
    return result;
  }

  Value unnumbered_value(int depth) {
    if (peek() == '{' || peek() == '[') return take(1) == "{" ? object('}', depth) : array(depth);
    if (at_end() || one_of(peek(), kPunctuation)) unexpected("a value");
    if (rest().starts_with(kTripleQuote)) return {Kind::string, multiline_string()};
    if (peek() == '"' || peek() == '\'') return {Kind::string, quoted_string()};
    return bare_value();
  }

  // A closer of '\0' is the end of the text.
  Value object(char closer, int depth) {
    Value result{Kind::object};
    const int first_line = line_;
    std::set<std::string> keys;
    for (skip_blanks(); peek() != closer; skip_separator()) {
      if (at_end()) unexpected(fmt::format("a '}}' for the '{{' of line {}", first_line));
      const int key_column = column_;
      std::string name = key();
      if (!keys.insert(name).second) {
        column_ = key_column;
        error(fmt::format("duplicate key {}, first on line {}", excerpt(name), result.find(name)->line));
      }
      skip_blanks();
      if (peek() != ':') unexpected(fmt::format("':' after the key {}", excerpt(name)));
      take(1);
      skip_blanks();
      result.items.push_back(value(depth + 1));
      result.items.back().key = std::move(name);
    }
    take(1);
    return result;
  }

  Value array(int depth) {
    Value result{Kind::array};
    const int first_line = line_;
    for (skip_blanks(); peek() != ']'; skip_separator()) {
      if (at_end() || one_of(peek(), "}:"))
        unexpected(fmt::format("a ']' for the '[' of line {}", first_line));
      result.items.push_back(value(depth + 1));
    }
    take(1);
    return result;
  }

  std::string key() {
    if (peek() == '"' || peek() == '\'') return quoted_string();
    if (rest().starts_with("“") || rest().starts_with("‘")) error("quotes must be plain ones, not curly");
    if (one_of(peek(), kPunctuation)) unexpected("a key");
    return std::string(take(rest().find_first_of("{}[],: \t\n\"'")));
  }

  // A number, true, false or null ends at a comma, a bracket or a comment. Anything else is a string that
  // runs to the end of the line.
  Value bare_value() {
    std::size_t end = position_;
    while (end < text_.size() && !one_of(text_[end], ",]}\n") && !comment_at(end)) ++end;
    const std::string_view word = trimmed(rest().substr(0, end - position_));
    if (const Kind kind = kind_of(word); kind != Kind::string) return {kind, std::string(take(word.size()))};

    const std::string_view line = trimmed(rest_of_line());
    if (hint_.empty() && line.find_first_of("]}") != std::string_view::npos) {
      hint_ = fmt::format("; {} on line {} has no quotes, so it runs to the end of its line", excerpt(word),
                          line_);
    }
    return {Kind::string, std::string(take(line.size()))};
  }

  std::string quoted_string() {
    const char closer = take(1)[0];
    std::string result;
    while (peek() != closer) {
      if (at_end() || peek() == '\n') unexpected(fmt::format("a closing {}", closer));
      result += peek() == '\\' ? escape() : std::string(take(1));
    }
    take(1);
    return result;
  }

  std::string escape() {
    std::u16string units;
    while (rest().starts_with("\\u")) units += code_unit();
    if (!units.empty()) return utf8_of(std::move(units));

    constexpr std::string_view kLetters = "\"'\\/bfnrt";
    constexpr std::string_view kMeanings = "\"'\\/\b\f\n\r\t";
    take(1);
    const std::size_t index = kLetters.find(peek());
    if (index == std::string_view::npos) unexpected("an escape; a backslash itself is written twice");
    take(1);
    return {kMeanings[index]};
  }

  char16_t code_unit() {
    take(2);
    const std::string_view digits = rest().substr(0, 4);
    unsigned unit = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr;
    if (end - digits.data() != 4) unexpected("four hexadecimal digits");
    take(4);
    return static_cast<char16_t>(unit);
  }

  // Each line loses the indentation of the opening quotes, and blank first and last lines are dropped.
  std::string multiline_string() {
    const std::size_t end = rest().find(kTripleQuote, kTripleQuote.size());
    if (end == std::string_view::npos) error("this string is never closed");
    const auto indent = static_cast<std::size_t>(column_ - 1);
    take(kTripleQuote.size());
    std::string_view body = take(end - kTripleQuote.size());
    take(kTripleQuote.size());

    std::string result;
    body.remove_prefix(std::min(body.find_first_not_of(" \t"), body.size()));
    const bool starts_below = body.starts_with('\n');
    while (!body.empty()) {
      const char c = body.front();
      result += c;
      body.remove_prefix(1);
      if (c == '\n') body.remove_prefix(std::min({body.find_first_not_of(" \t"), body.size(), indent}));
    }
    if (starts_below) result.erase(0, 1);
    if (result.ends_with('\n')) result.pop_back();
    return result;
  }

  std::string_view text_;
  std::size_t position_ = 0;
  int line_ = 1;
  int column_ = 1;
  int values_ = 0;
  std::string hint_;  // the likely cause, should a syntax error follow
};

void forget_lines(Value& value) {
  value.line = 0;
  for (Value& item : value.items) forget_lines(item);
}

}  // namespace

Value parse_document(std::string_view bytes) {
  const std::string text = plain_text(bytes);
  return Parser(text).document();
}

Value parse_value(std::string_view text) {
  const std::string plain = plain_text(text);
  Value value = Parser(plain).lone_value();
  forget_lines(value);
  return value;
}

}  // namespace fp8opt::detail
