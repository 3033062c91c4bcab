// A parsed document. Unlike a JSON library's, its values keep their line and the text of their numbers.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fp8opt::detail {

struct Value {
  enum class Kind : std::uint8_t { null, boolean, number, string, array, object };

  Kind kind = Kind::null;
  std::string text{};          // of a boolean, number or string
  std::vector<Value> items{};  // of an array or object, in order
  std::string key{};           // in the enclosing object
  int line = 0;                // 0 where the caller, not the document, gave the value

  bool is(Kind wanted) const { return kind == wanted; }

  const Value* find(std::string_view wanted) const;
  Value* find(std::string_view wanted);

  // Sets a member by a path such as "optimizer.params.lr". What stands in the way becomes an object.
  void put(std::string_view path, Value value);
};

// JSON, on one line or indented.
std::string json_text(const Value& value, bool indented = false);

}  // namespace fp8opt::detail
