#include "runtime/config/document/entry.h"

#include <cmath>
#include <optional>

#include "base/text.h"
#include "fp8opt/detail/tensor/format.h"

namespace fp8opt::detail {
namespace {

using Kind = Value::Kind;

std::string shown(const Value& value) {
  if (value.is(Kind::string)) return excerpt(value.text);
  const std::string text = json_text(value);
  constexpr std::size_t kLongest = 60;
  return printable(text.substr(0, kLongest)) + (text.size() > kLongest ? "..." : "");
}

std::string where(const Value& value) {
  return value.line > 0 ? fmt::format("line {}", value.line) : "set by the caller";
}

}  // namespace

// Hjson leaves the comma in `True,` or `Adam,`, since a string without quotes runs to the end of its line.
std::string ConfigEntry::word() const {
  std::string_view text = trimmed(value_->text);
  if (text.ends_with(',')) text.remove_suffix(1);
  return lower_case(trimmed(text));
}

bool ConfigEntry::is_auto() const { return is(Kind::string) && word() == "auto"; }

std::string ConfigEntry::origin() const { return fmt::format("{}, {}", path_, where(*value_)); }

void ConfigEntry::refuse(std::string_view complaint) const {
  fail<ConfigError>("{} is {} ({}), but {}", path_, shown(*value_), where(*value_), complaint);
}

bool ConfigEntry::flag() const {
  const std::string text = word();
  if (contains({"true", "1", "1.0", "yes", "on"}, text)) return true;
  if (!contains({"false", "0", "0.0", "no", "off"}, text)) refuse("must be true or false");
  return false;
}

double ConfigEntry::number() const {
  const std::optional<double> number = parse_number<double>(word());
  if (!number || !std::isfinite(*number)) refuse("must be a finite number");
  return *number;
}

std::int64_t ConfigEntry::integer(std::int64_t low, std::int64_t high) const {
  std::optional<std::int64_t> integer = parse_number<std::int64_t>(word());
  if (!integer) {
    const std::optional<double> real = parse_number<double>(word());
    if (!real || std::floor(*real) != *real) refuse("must be a whole number");
    if (std::fabs(*real) > 0x1p53) refuse("that is too large");
    integer = static_cast<std::int64_t>(*real);
  }
  if (*integer < low) refuse(fmt::format("must be at least {}", low));
  if (*integer > high) refuse(fmt::format("must be at most {}", high));
  return *integer;
}

std::uint64_t ConfigEntry::unsigned_integer() const {
  const std::optional<std::uint64_t> exact = parse_number<std::uint64_t>(word());
  return exact ? *exact : static_cast<std::uint64_t>(integer(0));
}

const std::string& ConfigEntry::text() const {
  if (!is(Kind::string)) refuse("must be a string");
  return value_->text;
}

std::size_t ConfigEntry::choice(const Words& choices) const {
  const std::string wanted = word();
  for (std::size_t index = 0; index < choices.size(); ++index) {
    if (lower_case(choices[index]) == wanted) return index;
  }
  refuse(fmt::format("must be one of {}{}", list_text(choices), suggestion(wanted, choices)));
}

DType ConfigEntry::dtype() const {
  std::string name = word();
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  if (contains({"fp32", "float32", "float"}, name)) return DType::f32;
  if (contains({"fp16", "float16", "half"}, name)) return DType::f16;
  if (contains({"bfloat16", "bfp16"}, name)) return DType::bf16;
  const std::optional<DType> dtype = dtype_named(name);
  if (!dtype) refuse("must be a number format, such as fp32, fp16, bf16 or e4m3");
  return *dtype;
}

std::vector<ConfigEntry> ConfigEntry::list() const {
  if (!is(Kind::array)) refuse("must be a list");
  std::vector<ConfigEntry> entries;
  entries.reserve(value_->items.size());
  for (const Value& item : value_->items)
    entries.emplace_back(&item, fmt::format("{}[{}]", path_, entries.size()));
  return entries;
}

Section::Section(ConfigEntry entry) : entry_(std::move(entry)) {
  if (entry_ && !entry_.is(Kind::object)) entry_.refuse("must be an object");
}

std::string Section::path_of(std::string_view key) const {
  constexpr std::size_t kLongest = 80;
  return entry_.path() + (entry_.path().empty() ? "" : ".") + printable(key.substr(0, kLongest));
}

ConfigEntry Section::operator[](std::string_view key) {
  if (!contains(known_, key)) known_.push_back(key);
  return {entry_ ? entry_.value().find(key) : nullptr, path_of(key)};
}

ConfigEntry Section::required(std::string_view key) {
  ConfigEntry entry = (*this)[key];
  if (entry) return entry;
  for (const ConfigEntry& other : unknown()) {
    if (!closest(other.value().key, {key}).empty()) refuse_key(other);
  }
  fail<ConfigError>("{} is missing", entry.path());
}

std::vector<ConfigEntry> Section::unknown() const {
  std::vector<ConfigEntry> entries;
  if (!entry_) return entries;
  for (const Value& item : entry_.value().items) {
    if (!contains(known_, item.key)) entries.emplace_back(&item, path_of(item.key));
  }
  return entries;
}

void Section::refuse_key(const ConfigEntry& entry) const {
  std::string help = suggestion(entry.value().key, known_);
  constexpr std::size_t kMostListed = 20;
  if (help.empty() && known_.size() <= kMostListed) help = "; the keys here are " + list_text(known_);
  fail<ConfigError>("unknown key {} ({}){}", entry.path(), where(entry.value()), help);
}

void Section::finish() const {
  const std::vector<ConfigEntry> entries = unknown();
  if (!entries.empty()) refuse_key(entries.front());
}

}  // namespace fp8opt::detail
