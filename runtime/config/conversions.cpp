#include "runtime/config/conversions.h"

#include "runtime/config/fields.h"

namespace fp8opt {
namespace detail {
namespace {

// "lr", of "optimizer.lr".
std::string_view key_of(const Field& field) { return field.name.substr(field.name.find('.') + 1); }

void read_members(const ConfigEntry& entry, const std::vector<Field>& fields) {
  Section section(entry);
  for (const Field& field : fields) {
    if (const ConfigEntry member = section[key_of(field)]) field.set(member, field.address);
  }
  section.finish();
}

// It leaves out what has its default.
template <class Settings, class Fields>
Value members_of(Settings settings, const Fields& fields_in) {
  Settings defaults;
  const std::vector<Field> usual = fields_in(defaults);
  const std::vector<Field> fields = fields_in(settings);
  Value object{Value::Kind::object};
  for (std::size_t index = 0; index < fields.size(); ++index) {
    if (fields[index].text() != usual[index].text()) object.put(key_of(fields[index]), fields[index].value());
  }
  return object;
}

// Calls use(key, member) for all that a file can set, but for the name and the optimizer.
template <class Group, class Use>
void for_each_option(Group& group, const Use& use) {
  use("patterns", group.patterns);
  use("min_dims", group.min_dims);
  use("max_dims", group.max_dims);
  use("lr", group.lr);
  use("weight_decay", group.weight_decay);
  use("beta1", group.beta1);
  use("beta2", group.beta2);
  use("eps", group.eps);
  use("state", group.state);
  use("muon", group.muon);
  use("split", group.split);
}

}  // namespace

void read(const ConfigEntry& entry, std::array<double, 3>& field) {
  const std::vector<ConfigEntry> numbers = entry.list();
  if (numbers.size() != field.size()) entry.refuse("must be a list of three numbers");
  for (std::size_t index = 0; index < field.size(); ++index) field[index] = numbers[index].number();
}

void read(const ConfigEntry& entry, MuonConfig& muon) { read_members(entry, fields_of(muon, true)); }

void read(const ConfigEntry& entry, ParameterGroup& group) {
  Section section(entry);
  read(section.required("name"), group.name);
  for_each_option(group, [&](std::string_view key, auto& member) {
    if (const ConfigEntry option = section[key]) read(option, member);
  });
  if (const ConfigEntry optimizer = section["optimizer"])
    read_members(optimizer, fields_of(group.optimizer.emplace<OptimizerConfig>()));
  section.finish();
}

Value to_value(const std::array<double, 3>& numbers) {
  return to_value(std::vector(numbers.begin(), numbers.end()));
}

Value to_value(const MuonConfig& muon) {
  return members_of(muon, [](MuonConfig& settings) { return fields_of(settings, true); });
}

// A rule or a subclass is code, which no file holds.
Value to_value(const ParameterGroup& group) {
  Value object;
  object.put("name", to_value(group.name));
  for_each_option(group, [&](std::string_view key, const auto& member) {
    Value value = to_value(member);
    const bool is_unset =
        value.is(Value::Kind::null) || (value.is(Value::Kind::array) && value.items.empty());
    if (!is_unset) object.put(key, std::move(value));
  });
  if (const auto* built_in = std::get_if<OptimizerConfig>(&group.optimizer)) {
    object.put("optimizer",
               members_of(*built_in, [](OptimizerConfig& settings) { return fields_of(settings); }));
    object.put("optimizer.type", to_value(built_in->type));
  }
  return object;
}

}  // namespace detail

ConfigValue::ConfigValue(double number) : text_(detail::to_value(number).text) {}

}  // namespace fp8opt
