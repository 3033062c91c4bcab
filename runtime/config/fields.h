// Every field of a Config by name. The "fp8opt" section, to_json and the list of settings all follow it.
#pragma once

#include <string_view>
#include <vector>

#include "fp8opt/config.h"
#include "runtime/config/document/entry.h"

namespace fp8opt::detail {

struct Field {
  std::string_view name;  // "loss_scale.window"
  void* address;
  bool in_effect;  // momentum is not, under Adam
  Value (*get)(const void* address);
  void (*set)(const ConfigEntry& entry, void* address);

  Value value() const { return get(address); }
  std::string text() const { return json_text(value()); }
};

// The fields point into `config`, and always come in the same order.
std::vector<Field> fields_of(Config& config);

// Those of them whose names start with "optimizer.", "muon." or "recipe.".
std::vector<Field> fields_of(OptimizerConfig& optimizer);
std::vector<Field> fields_of(MuonConfig& muon, bool in_effect);
std::vector<Field> fields_of(Recipe& recipe);

}  // namespace fp8opt::detail
