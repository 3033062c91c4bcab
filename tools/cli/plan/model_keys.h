// The settings that most models' configs share. One that is absent, or has another type, counts as unknown.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "base/spelling.h"
#include "runtime/config/document/value.h"

namespace fp8opt::cli {

class ModelKeys {
 public:
  explicit ModelKeys(detail::Value config) : config_(std::move(config)) {}

  // A model that also sees or hears keeps the language model's settings apart.
  const detail::Value& of_text() const {
    const detail::Value* text = config_.find("text_config");
    return text != nullptr && text->is(detail::Value::Kind::object) ? *text : config_;
  }

  const detail::Value* find(std::string_view key) const {
    for (const detail::Value* section : {&of_text(), &config_}) {
      const detail::Value* value = section->find(key);
      if (value != nullptr && !value->is(detail::Value::Kind::null)) return value;
    }
    return nullptr;
  }

  bool is_true(std::string_view key) const { return find(key) != nullptr && find(key)->text == "true"; }

  // Under the first of these names that has one, or else 0.
  std::int64_t count(const detail::Words& keys) const {
    for (const std::string_view key : keys) {
      const detail::Value* value = find(key);
      const double number = value == nullptr ? 0 : detail::parse_number<double>(value->text).value_or(0);
      if (number >= 1 && number <= INT32_MAX && number == std::floor(number)) return std::llround(number);
    }
    return 0;
  }

  std::int64_t layers() const { return count({"num_hidden_layers", "n_layer", "n_layers", "num_layers"}); }

  std::string type() const {
    const detail::Value* type = config_.find("model_type");
    return type == nullptr ? "" : type->text;
  }

 private:
  detail::Value config_;
};

}  // namespace fp8opt::cli
