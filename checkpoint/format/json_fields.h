// Records as JSON, by a schema of record_fields.h.
#pragma once

#include <fmt/ranges.h>

#include <charconv>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <type_traits>

#include "checkpoint/format/json_text.h"
#include "checkpoint/format/record_fields.h"

namespace fp8opt::detail {

// A string that holds a JSON object, which stands in the manifest as that object.
struct EmbeddedJson {
  std::string& text;
};

// Writes one object. At the top level, each field and each element of a list has its own line.
template <class Schema>
class JsonWriter {
 public:
  static constexpr bool kReads = false;

  JsonWriter(std::string& text, bool top_level) : text_(text), top_level_(top_level), first_(!top_level) {}

  template <class T>
  void operator()(const char* key, T& value) {
    if (!std::exchange(first_, false)) text_ += top_level_ ? ",\n" : ", ";
    text_ += fmt::format("\"{}\": ", key);
    put(value);
  }
  template <class T>
  void operator()(const char* key, std::optional<T>& value) {
    if (value) (*this)(key, *value);
  }
  template <class T>
  void operator()(const char* key, T& value, const std::type_identity_t<T>& usual) {
    if (value != usual) (*this)(key, value);
  }

 private:
  void put(std::uint64_t& checksum) { text_ += fmt::format("\"{:016x}\"", checksum); }
  void put(EmbeddedJson& object) {
    text_ += parse_json(object.text, "the configuration")->dump(-1, ' ', true);
  }

  void put(std::string& string) {
    const std::optional<std::string> quoted = json_string(string);
    const std::vector<std::uint8_t> bytes(string.begin(), string.end());
    text_ += quoted ? *quoted : fmt::format("[{}]", fmt::join(bytes, ","));
  }

  template <class T>
  void put(T& value) {
    if constexpr (std::is_floating_point_v<T>) {
      const std::string number = std::isnan(value) ? "nan" : fmt::format("{}", static_cast<double>(value));
      text_ += std::isfinite(value) ? number : '"' + number + '"';
    } else if constexpr (std::is_integral_v<T>) {
      text_ += fmt::format("{}", value);
    } else if constexpr (std::is_enum_v<T>) {
      text_ += fmt::format("\"{}\"", name_of(value));
    } else if constexpr (kIsVector<T>) {
      text_ += '[';
      for (auto& element : value) {
        if (&element != value.data()) text_ += top_level_ ? "," : ", ";
        if (top_level_) text_ += "\n  ";
        put(element);
      }
      text_ += ']';
    } else {
      text_ += '{';
      JsonWriter members(text_, false);
      Schema::fields(members, value);
      text_ += '}';
    }
  }

  std::string& text_;
  bool top_level_;
  bool first_;
};

// Reads one object, and ignores the keys that it does not know.
template <class Schema>
class JsonReader {
 public:
  static constexpr bool kReads = true;

  JsonReader(const nlohmann::json& object, const char* name) : object_(object), name_(name) {}

  template <class T>
  void operator()(const char* key, T& value) {
    key_ = key;
    const auto found = object_.find(key);
    expect(found != object_.end(), "present");
    get(*found, value);
  }
  template <class T>
  void operator()(const char* key, std::optional<T>& value) {
    if (object_.contains(key)) (*this)(key, value.emplace());
  }
  template <class T>
  void operator()(const char* key, T& value, const std::type_identity_t<T>& usual) {
    value = usual;
    if (object_.contains(key)) (*this)(key, value);
  }

 private:
  void expect(bool holds, const char* expectation) const {
    if (!holds) fail("'{}' in {} must be {}", key_, name_, expectation);
  }

  const std::string& string_of(const nlohmann::json& json, const char* expectation) const {
    expect(json.is_string(), expectation);
    return json.get_ref<const std::string&>();
  }

  double number_of(const nlohmann::json& json) const {
    if (json.is_number()) return json.get<double>();
    const std::string& word = string_of(json, "a number");
    if (word == "nan") return std::numeric_limits<double>::quiet_NaN();
    expect(word == "inf" || word == "-inf", "a number");
    return word == "inf" ? HUGE_VAL : -HUGE_VAL;
  }

  void get(const nlohmann::json& json, bool& flag) {
    expect(json.is_boolean(), "true or false");
    flag = json.get<bool>();
  }

  void get(const nlohmann::json& json, std::uint64_t& checksum) {
    const std::string& digits = string_of(json, "a string");
    const char* end = digits.data() + digits.size();
    expect(digits.size() == 16 && std::from_chars(digits.data(), end, checksum, 16).ptr == end,
           "16 hex digits");
  }

  void get(const nlohmann::json& json, EmbeddedJson& object) {
    expect(json.is_object(), "an object");
    object.text = json.dump();
  }

  void get(const nlohmann::json& json, std::string& string) {
    std::vector<std::uint8_t> bytes;
    if (json.is_array()) get(json, bytes);
    string = json.is_array() ? std::string(bytes.begin(), bytes.end()) : string_of(json, "a string");
  }

  template <class T>
  void get(const nlohmann::json& json, T& value) {
    if constexpr (std::is_floating_point_v<T>) {
      value = static_cast<T>(number_of(json));
    } else if constexpr (std::is_integral_v<T>) {
      const std::optional<std::int64_t> integer = json_integer(json);
      expect(integer && std::in_range<T>(*integer), "an integer in range");
      value = static_cast<T>(*integer);
    } else if constexpr (std::is_enum_v<T>) {
      value = known_value<T>(string_of(json, "a string"), key_);
    } else if constexpr (kIsVector<T>) {
      expect(json.is_array(), "an array");
      for (const nlohmann::json& element : json) get(element, value.emplace_back());
    } else {
      expect(json.is_object(), "made of objects");
      JsonReader members(json, key_);
      Schema::fields(members, value);
    }
  }

  const nlohmann::json& object_;
  const char* name_;
  const char* key_ = "";
};

}  // namespace fp8opt::detail
