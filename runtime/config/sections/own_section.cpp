// The "fp8opt" section, which can set any field of Config by its name.
#include "base/text.h"
#include "fp8opt/detail/tensor/format.h"
#include "runtime/config/fields.h"
#include "runtime/config/sections/reading.h"

namespace fp8opt::detail {
namespace {

constexpr std::string_view kRecipePrefix = "recipe.";

// A null unsets an optional field.
void take_field(Reading& reading, const ConfigEntry& entry, const Field& field) {
  if (!reading.given(entry)) return;
  field.set(entry, field.address);
  reading.set_origin(field.address, entry.origin());
}

// Reads the fields whose names start with the prefix, such as "loss_scale.".
void read_fields(Reading& reading, Section& section, std::string_view prefix,
                 const std::vector<Field>& fields) {
  for (const Field& field : fields) {
    if (!field.name.starts_with(prefix)) continue;
    const std::string_view rest = field.name.substr(prefix.size());
    const std::string_view key = rest.substr(0, rest.find('.'));
    if (contains(section.known(), key)) continue;
    if (key == rest) {
      take_field(reading, section[key], field);
    } else {
      Section inner(section[key]);
      read_fields(reading, inner, field.name.substr(0, prefix.size() + key.size() + 1), fields);
    }
  }
  section.finish();
}

void read_base(Reading& reading, const ConfigEntry& base, const std::vector<Recipe>& own) {
  if (!reading.given(base)) return;
  Config& config = reading.config();
  const Config before = config;
  config.recipe = Recipe::named(base.text(), own);
  reading.attribute_changes(before, "recipe " + printable(config.recipe.name));
}

// Megatron-Bridge has two names for this setting.
void read_fp8_param(Reading& reading, Section& section) {
  const ConfigEntry alias = section["fp8_param"];
  const ConfigEntry gather = section["fp8_param_gather"];
  bool& field = reading.config().recipe.fp8_param_gather;
  const bool has_gather = reading.take(gather, field);
  if (reading.take(alias, field) && has_gather && gather.flag() != field) {
    alias.refuse("fp8_param_gather, the same setting, says otherwise");
  }
}

}  // namespace

void read_recipe(Reading& reading, const ConfigEntry& entry, const std::vector<Recipe>& own) {
  Section section(entry);
  read_base(reading, section["base"], own);
  read_fp8_param(reading, section);
  Recipe& recipe = reading.config().recipe;
  // Megatron-Bridge's NVFP4 recipe has a null here.
  if (const ConfigEntry scaling = section["fp8_recipe"]) reading.take(scaling, recipe.fp8_recipe);
  read_fields(reading, section, kRecipePrefix, fields_of(recipe));
  const bool counts_layers = recipe.num_layers_at_start_in_bf16 > 0 || recipe.num_layers_at_end_in_bf16 > 0;
  if (counts_layers && !recipe.first_last_layers_bf16) {
    reading.notice("the recipe keeps no layer in 16 bits unless first_last_layers_bf16 is true");
  }
}

void read_own_section(Reading& reading, Section& section) {
  read_fields(reading, section, "", fields_of(reading.config()));
  const Recipe& recipe = reading.config().recipe;
  const auto& [margin, history_length, most_recent] = reading.config().delayed_scaling;
  const bool as_recipe = margin == recipe.fp8_margin && history_length == recipe.fp8_amax_history_len &&
                         most_recent == recipe.fp8_amax_most_recent;
  if (recipe.fp8 && recipe.fp8_recipe == Fp8Scaling::delayed && !as_recipe) {
    reading.notice(
        "fp8opt.delayed_scaling acts on the weights only; the layers follow the recipe's fp8_margin, "
        "fp8_amax_history_len and fp8_amax_most_recent");
  }
  const TensorFormat weights = recipe.weight_format();
  const bool needs_master =
      recipe.fp8_param_gather && (has_blocks(weights.scaling) || weights.dtype == DType::hif8);
  if (needs_master && reading.config().state == StatePrecision::minimal) {
    reading.notice(
        "the optimizer will refuse this recipe's weights in the minimal state, as they need a master copy, "
        "which that state does not keep; set fp8opt.state to \"compact\" or \"fp8\"");
  }
}

}  // namespace fp8opt::detail
