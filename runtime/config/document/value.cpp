#include "runtime/config/document/value.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/spelling.h"

namespace fp8opt::detail {
namespace {

std::string json_quoted(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

// `margin` starts each line, and is empty for one line.
void write(const Value& value, const std::string& margin, std::string& out) {
  if (value.is(Value::Kind::string)) {
    out += json_quoted(value.text);
    return;
  }
  const bool object = value.is(Value::Kind::object);
  if (!object && !value.is(Value::Kind::array)) {
    out += value.is(Value::Kind::null) ? "null" : value.text;
    return;
  }
  const std::string inner = margin.empty() || !object ? "" : margin + "  ";
  out += object ? '{' : '[';
  for (const Value& item : value.items) {
    if (&item != value.items.data()) out += inner.empty() ? ", " : ",";
    out += inner;
    if (object) out += json_quoted(item.key) + ": ";
    write(item, inner, out);
  }
  if (!inner.empty() && !value.items.empty()) out += margin;
  out += object ? '}' : ']';
}

}  // namespace

const Value* Value::find(std::string_view wanted) const {
  const auto item = std::ranges::find(items, wanted, &Value::key);
  return is(Kind::object) && item != items.end() ? &*item : nullptr;
}

Value* Value::find(std::string_view wanted) { return const_cast<Value*>(std::as_const(*this).find(wanted)); }

void Value::put(std::string_view path, Value value) {
  Value* place = this;
  for (const std::string_view part : split(path, ".")) {
    if (!place->is(Kind::object)) *place = {.kind = Kind::object, .key = place->key};
    Value* member = place->find(part);
    // Not a braced temporary in a conditional: if an allocation fails, GCC 12 destroys it out of scope.
    if (member == nullptr) {
      member = &place->items.emplace_back();
      member->key = part;
    }
    place = member;
  }
  value.key = place->key;
  *place = std::move(value);
}

std::string json_text(const Value& value, bool indented) {
  std::string out;
  write(value, indented ? "\n" : "", out);
  return out;
}

}  // namespace fp8opt::detail
