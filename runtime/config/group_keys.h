// How a file spells a group.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/config/fields.h"

namespace fp8opt::detail {

// Calls use(key, member) for all but the name and the two objects, "optimizer" and "muon".
template <class Group, class Use>
void for_each_group_key(Group& group, const Use& use) {
  use("patterns", group.patterns);
  use("min_dims", group.min_dims);
  use("max_dims", group.max_dims);
  use("lr", group.lr);
  use("weight_decay", group.weight_decay);
  use("beta1", group.beta1);
  use("beta2", group.beta2);
  use("eps", group.eps);
  use("state", group.state);
  use("split", group.split);
}

// In those objects, such as "lr" for "optimizer.lr".
inline std::string_view key_of(const Field& field) { return field.name.substr(field.name.find('.') + 1); }

// A group's "muon" has only what differs from `muon`. A rule or a subclass is code, which no file holds.
Value groups_value(const std::vector<ParameterGroup>& groups, MuonConfig muon);

}  // namespace fp8opt::detail
