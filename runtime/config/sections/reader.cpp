// From text, through the caller's values, to a Config.
#include <algorithm>

#include "base/encoding.h"
#include "base/log.h"
#include "base/text.h"
#include "runtime/config/document/hjson.h"
#include "runtime/config/sections/reading.h"

namespace fp8opt {
namespace detail {
namespace {

using Kind = Value::Kind;

void wrap_in_object(Value& value, std::string_view key, Value content) {
  const int line = value.line;
  content.line = line;
  value.put(key, std::move(content));
  value.line = line;
}

// Rewrites short and old forms, so that a path means the same whichever the file uses.
void normalize(Value& document) {
  if (Value* alias = document.find("bfloat16"); alias != nullptr && document.find("bf16") == nullptr) {
    alias->key = "bf16";
  }
  if (Value* zero = document.find("zero_optimization"); zero != nullptr && zero->is(Kind::boolean)) {
    wrap_in_object(*zero, "stage", to_value(zero->text == "true" ? 1 : 0));
  }
  Value* own = document.find("fp8opt");
  if (Value* recipe = own != nullptr ? own->find("recipe") : nullptr;
      recipe != nullptr && recipe->is(Kind::string)) {
    wrap_in_object(*recipe, "base", *recipe);
  }
}

Value caller_value(const std::string& path, const ConfigValue& value) {
  const std::size_t depth = split(path, ".").size();
  if (depth == 0 || depth > kMaxNesting)
    fail<ConfigError>("{} is not the path of a setting, such as optimizer.params.lr", excerpt(path));
  try {
    return parse_value(value.text());
  } catch (const ConfigError& error) {
    fail<ConfigError>("in the value for {}: {}", excerpt(path), error.what());
  }
}

// A recipe's name replaces only the name, so that fields given beside it in the file still win.
std::string_view target_of(const std::string& path, const ConfigValue& value) {
  const bool names_recipe = path == "fp8opt.recipe" && caller_value(path, value).is(Kind::string);
  return names_recipe ? "fp8opt.recipe.base" : std::string_view(path);
}

bool is_auto(const Value& document, std::string_view path) {
  const Value* value = &document;
  for (const std::string_view key : split(path, ".")) {
    value = value->find(key);
    if (value == nullptr) return false;
  }
  return ConfigEntry(value, "").is_auto();
}

void apply_options(Value& document, const ConfigOptions& options) {
  if (options.data_parallel_size < 0)
    fail<ConfigError>(
        "data_parallel_size is {}; it must be the number of data-parallel ranks, or 0 to derive that from "
        "the batch sizes",
        options.data_parallel_size);
  normalize(document);
  for (const auto& [path, value] : options.overrides) {
    document.put(target_of(path, value), caller_value(path, value));
    normalize(document);
  }
  for (const auto& [path, value] : options.auto_values) {
    const std::string_view target = target_of(path, value);
    if (is_auto(document, target)) document.put(target, caller_value(path, value));
  }
}

Config with_notices_logged(ResolvedConfig resolved) {
  for (const std::string& notice : resolved.notices) log_warning(notice);
  return std::move(resolved.config);
}

}  // namespace

void read_document(Reading& reading, const Value& document, const ConfigOptions& options) {
  Section root({&document, ""});
  Section own(root["fp8opt"]);
  const ConfigEntry recipe = own["recipe"];
  read_recipe(reading, recipe, options.recipes);
  read_zero(reading, root["zero_optimization"]);
  read_precision(reading, root, static_cast<bool>(recipe));
  read_optimizer(reading, root["optimizer"]);
  read_scheduler(reading, root["scheduler"]);
  note_muon_differences(reading);
  read_batch_sizes(reading, root, options.data_parallel_size);
  read_engine_keys(reading, root);
  const ConfigEntry groups = own["groups"];
  read_own_section(reading, own);
  read_groups(reading, groups);
  const auto splits = [](const ParameterGroup& group) { return !group.split.empty(); };
  check_per_head(reading, root["optimizer"], std::ranges::any_of(reading.config().groups, splits));
}

}  // namespace detail

ResolvedConfig ResolvedConfig::from_json(const std::string& text, const ConfigOptions& options) {
  detail::Value document = detail::parse_document(text);
  detail::apply_options(document, options);
  detail::Reading reading;
  detail::read_document(reading, document, options);
  return reading.finish();
}

ResolvedConfig ResolvedConfig::from_file(const std::string& path, const ConfigOptions& options) {
  const std::string bytes = detail::read_document_bytes(path);
  try {
    return from_json(bytes, options);
  } catch (const ConfigError& error) {
    detail::fail<ConfigError>("{}: {}", detail::printable(path), error.what());
  }
}

Config Config::from_json(const std::string& text, const ConfigOptions& options) {
  return detail::with_notices_logged(ResolvedConfig::from_json(text, options));
}

Config Config::from_file(const std::string& path, const ConfigOptions& options) {
  return detail::with_notices_logged(ResolvedConfig::from_file(path, options));
}

}  // namespace fp8opt
