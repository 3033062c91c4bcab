#include "runtime/config/group_keys.h"

#include "runtime/config/conversions.h"

namespace fp8opt::detail {
namespace {

Value differing_members(const std::vector<Field>& fields, const std::vector<Field>& usual) {
  Value object{Value::Kind::object};
  for (std::size_t index = 0; index < fields.size(); ++index) {
    if (fields[index].text() != usual[index].text()) object.put(key_of(fields[index]), fields[index].value());
  }
  return object;
}

Value group_value(ParameterGroup group, MuonConfig& muon) {
  Value object;
  object.put("name", to_value(group.name));
  for_each_group_key(group, [&](std::string_view key, const auto& member) {
    Value value = to_value(member);
    const bool is_unset =
        value.is(Value::Kind::null) || (value.is(Value::Kind::array) && value.items.empty());
    if (!is_unset) object.put(key, std::move(value));
  });
  if (auto* built_in = std::get_if<OptimizerConfig>(&group.optimizer)) {
    OptimizerConfig usual;
    object.put("optimizer", differing_members(fields_of(*built_in), fields_of(usual)));
    object.put("optimizer.type", to_value(built_in->type));
  }
  if (group.muon) object.put("muon", differing_members(fields_of(*group.muon, true), fields_of(muon, true)));
  return object;
}

}  // namespace

Value groups_value(const std::vector<ParameterGroup>& groups, MuonConfig muon) {
  Value list{Value::Kind::array};
  for (const ParameterGroup& group : groups) list.items.push_back(group_value(group, muon));
  return list;
}

}  // namespace fp8opt::detail
