#include "runtime/config/sections/reading.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/require.h"
#include "runtime/config/fields.h"

namespace fp8opt::detail {
namespace {

bool has_switch(const Value& value) {
  return value.find("enabled") != nullptr || std::ranges::any_of(value.items, has_switch);
}

// A section is on by its "enabled", by one of those inside it, or, if it has none, by having content.
bool is_on(const ConfigEntry& entry) {
  if (!entry || entry.is_auto()) return false;
  if (!entry.is(Value::Kind::object)) return entry.flag();
  const Value& section = entry.value();
  if (const Value* enabled = section.find("enabled")) return is_on({enabled, entry.path() + ".enabled"});
  if (!has_switch(section)) return !section.items.empty();
  for (const Value& item : section.items) {
    if (has_switch(item) && is_on({&item, entry.path() + "." + printable(item.key)})) return true;
  }
  return false;
}

}  // namespace

void refuse_if_on(const ConfigEntry& entry, std::string_view instead) {
  if (is_on(entry)) entry.refuse(fmt::format("that is not supported and changes the numbers; {}", instead));
}

bool Reading::given(const ConfigEntry& entry) {
  if (entry.is_auto()) unfilled_.push_back(entry.path());
  return entry.has_value();
}

void Reading::attribute_changes(Config before, const std::string& origin) {
  const std::vector<Field> old_fields = fields_of(before);
  const std::vector<Field> fields = fields_of(config_);
  for (std::size_t i = 0; i < fields.size(); ++i) {
    if (fields[i].text() != old_fields[i].text()) set_origin(fields[i].address, origin);
  }
}

std::string Reading::origin_of(const void* field) const {
  const auto found = origins_.find(field);
  return found == origins_.end() ? "default" : found->second;
}

void Reading::notice_about(const void* field, std::string text) {
  notices_.push_back({std::move(text), field, origin_of(field)});
}

void Reading::ignore(Section& section, std::string_view keys) {
  for (const std::string_view key : split(keys, " ")) {
    if (const ConfigEntry entry = section[key]) ignored_.push_back(entry.path());
  }
}

void Reading::validate() {
  try {
    config_.validate();
  } catch (const SettingError& error) {
    std::string_view setting = error.setting();
    if (setting.starts_with(kLengthOf)) setting.remove_prefix(kLengthOf.size());
    for (const Field& field : fields_of(config_)) {
      if (field.name != setting || !origins_.contains(field.address)) continue;
      fail<ConfigError>("{} (from {})", error.what(), origin_of(field.address));
    }
    if (const auto part = part_origins_.find(setting); part != part_origins_.end())
      fail<ConfigError>("{} (from {})", error.what(), part->second);
    throw;
  }
}

ResolvedConfig Reading::finish() {
  if (!unfilled_.empty()) {
    fail<ConfigError>(
        "\"auto\" needs a value for {}; pass it in ConfigOptions::auto_values, or with --set KEY=VALUE",
        fmt::join(unfilled_, ", "));
  }
  validate();

  ResolvedConfig resolved{config_};
  for (const Field& field : fields_of(config_)) {
    if (!field.in_effect) continue;
    resolved.settings.push_back({std::string(field.name), field.text(), origin_of(field.address)});
  }
  for (const Notice& notice : notices_) {
    if (notice.field == nullptr || origin_of(notice.field) == notice.origin)
      resolved.notices.push_back(notice.text);
  }
  if (!ignored_.empty()) {
    resolved.notices.push_back(fmt::format(
        "these only steer DeepSpeed's engine, whose work the training loop does here, and have no effect: {}",
        fmt::join(ignored_, ", ")));
  }
  return resolved;
}

}  // namespace fp8opt::detail
