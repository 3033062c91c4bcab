// Typed access to a document. Every error is a ConfigError that names the key, the line and the value.
#pragma once

#include <climits>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/spelling.h"
#include "fp8opt/tensor.h"
#include "runtime/config/document/value.h"

namespace fp8opt::detail {

// A value and its path. Numbers and booleans may stand in quotes.
class ConfigEntry {
 public:
  ConfigEntry(const Value* value, std::string path) : value_(value), path_(std::move(path)) {}

  // A null counts as absent.
  explicit operator bool() const { return value_ != nullptr && !value_->is(Value::Kind::null); }
  bool is(Value::Kind kind) const { return value_ != nullptr && value_->is(kind); }
  bool is_auto() const;
  // Present and not "auto". A null counts, so that reading it as a number fails and gives no default.
  bool has_value() const { return value_ != nullptr && !is_auto(); }

  const Value& value() const { return *value_; }
  const std::string& path() const { return path_; }
  // "fp16.loss_scale, line 4"
  std::string origin() const;

  bool flag() const;
  double number() const;
  std::int64_t integer(std::int64_t low = INT64_MIN, std::int64_t high = INT64_MAX) const;
  std::uint64_t unsigned_integer() const;
  const std::string& text() const;
  // The index of the word among the choices, in any case.
  std::size_t choice(const Words& choices) const;
  // Also by PyTorch's and DeepSpeed's names.
  DType dtype() const;
  std::vector<ConfigEntry> list() const;

  // "KEY is VALUE (line N), but COMPLAINT"
  [[noreturn]] void refuse(std::string_view complaint) const;

 private:
  std::string word() const;

  const Value* value_;
  std::string path_;
};

// An object that remembers which keys were asked for, so that it can tell the others. It may be absent.
class Section {
 public:
  explicit Section(ConfigEntry entry);

  explicit operator bool() const { return static_cast<bool>(entry_); }
  const ConfigEntry& entry() const { return entry_; }

  // The key has to outlive the section.
  ConfigEntry operator[](std::string_view key);
  ConfigEntry required(std::string_view key);

  const Words& known() const { return known_; }
  std::vector<ConfigEntry> unknown() const;
  [[noreturn]] void refuse_key(const ConfigEntry& entry) const;
  // Refuses the first key that was never asked for.
  void finish() const;

 private:
  std::string path_of(std::string_view key) const;

  ConfigEntry entry_;
  Words known_;
};

}  // namespace fp8opt::detail
