// Records as the columns of a safetensors file, by a schema of record_fields.h. A field's column has its
// value in every record, in order, under a path such as "tensors[].pieces[].offset". The column of a list, a
// string or an optional has its length, and its elements are under the same path with "[]" added.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "checkpoint/format/record_fields.h"
#include "checkpoint/format/safetensors.h"

namespace fp8opt::detail {

template <class T>
constexpr const char* column_type() {
  static_assert(std::is_arithmetic_v<T>);
  if constexpr (std::is_floating_point_v<T>) return sizeof(T) == 4 ? "F32" : "F64";
  if constexpr (sizeof(T) == 1) return "U8";
  if constexpr (sizeof(T) == 4) return "I32";
  return std::is_signed_v<T> ? "I64" : "U64";
}

// The columns make a tree. A schema always visits its fields in one order, so no record looks up a name.
struct Column {
  std::string name;
  std::vector<std::unique_ptr<Column>> children{};
  std::string bytes{};

  // For the writer.
  const char* type = nullptr;
  std::int64_t count = 0;
  bool is_needed = false;  // some value is not the usual one

  // For the reader, whose `bytes` are a window that starts at `window` in the entry.
  const SafetensorsEntry* entry = nullptr;
  std::int64_t window = 0;
  std::size_t used = 0;

  // `file` is the reader's. An empty key stands for a list's elements.
  Column& child(std::size_t position, std::string_view key, const SafetensorsReader* file = nullptr);

  // Throws ArgumentError if the column is absent, of another type or at its end.
  void read(const SafetensorsReader& file, const char* wanted_type, void* data, std::size_t size);
};

// Writes the needed columns below `root`, and finishes the file.
void write_columns(const Column& root, OutputFile& file);

template <class Schema>
class ColumnWriter {
 public:
  static constexpr bool kReads = false;

  ColumnWriter(Schema& schema, Column& record) : schema_(schema), record_(record) {}

  template <class T>
  void operator()(const char* key, T& value) {
    put(next(key, true), value);
  }
  template <class T>
  void operator()(const char* key, std::optional<T>& value) {
    Column& column = next(key, value.has_value());
    put_length(column, value ? 1 : 0);
    if (value) put(elements_of(column), *value);
  }
  template <class T>
  void operator()(const char* key, T& value, const std::type_identity_t<T>& usual) {
    put(next(key, value != usual), value);
  }

 private:
  Column& next(const char* key, bool is_needed) {
    Column& column = record_.child(position_++, key);
    column.is_needed = column.is_needed || is_needed;
    return column;
  }

  static Column& elements_of(Column& list) {
    Column& elements = list.child(0, "");
    elements.is_needed = true;
    return elements;
  }

  template <class T>
  static void append(Column& column, const T* values, std::size_t count) {
    column.type = column_type<T>();
    column.count += static_cast<std::int64_t>(count);
    column.bytes.append(reinterpret_cast<const char*>(values), count * sizeof(T));
  }

  static void put_length(Column& column, std::size_t size) {
    const auto length = static_cast<std::int32_t>(size);
    append(column, &length, 1);
  }

  static void put_text(Column& column, std::string_view text) {
    put_length(column, text.size());
    append(elements_of(column), text.data(), text.size());
  }

  template <class T>
  void put(Column& column, T& value) {
    if constexpr (std::is_arithmetic_v<T>) {
      append(column, &value, 1);
    } else if constexpr (std::is_enum_v<T>) {
      put_text(column, name_of(value));
    } else if constexpr (std::is_same_v<T, std::string>) {
      put_text(column, value);
    } else if constexpr (kIsVector<T>) {
      put_length(column, value.size());
      for (auto& element : value) put(elements_of(column), element);
    } else {
      ColumnWriter members(schema_, column);
      schema_.fields(members, value);
    }
  }

  Schema& schema_;
  Column& record_;
  std::size_t position_ = 0;
};

// It ignores the columns that it does not know. Every record has a required field, so no length makes it
// allocate more than the file can fill.
template <class Schema>
class ColumnReader {
 public:
  static constexpr bool kReads = true;

  ColumnReader(Schema& schema, const SafetensorsReader& file, Column& record)
      : schema_(schema), file_(file), record_(record) {}

  template <class T>
  void operator()(const char* key, T& value) {
    get(next(key), value);
  }
  template <class T>
  void operator()(const char* key, std::optional<T>& value) {
    Column& column = next(key);
    const std::int32_t length = column.entry == nullptr ? 0 : get_length(column);
    if (length > 1) fail("'{}' has {} values in one record", column.name, length);
    if (length == 1) get(elements_of(column), value.emplace());
  }
  template <class T>
  void operator()(const char* key, T& value, const std::type_identity_t<T>& usual) {
    Column& column = next(key);
    value = usual;
    if (column.entry != nullptr) get(column, value);
  }

 private:
  static constexpr std::int32_t kMostAtOnce = 4096;

  Column& next(const char* key) { return record_.child(position_++, key, &file_); }
  Column& elements_of(Column& list) { return list.child(0, "", &file_); }

  std::int32_t get_length(Column& column) {
    std::int32_t length = 0;
    get(column, length);
    if (length < 0) fail("'{}' holds a length of {}", column.name, length);
    return length;
  }

  void get(Column& column, bool& flag) {
    std::uint8_t byte = 0;
    get(column, byte);
    flag = byte != 0;
  }

  void get(Column& column, std::string& text) {
    text.clear();
    for (std::int32_t left = get_length(column); left > 0; left -= kMostAtOnce) {
      const std::size_t count = std::min(left, kMostAtOnce);
      text.resize(text.size() + count);
      elements_of(column).read(file_, column_type<char>(), text.data() + text.size() - count, count);
    }
  }

  template <class T>
  void get(Column& column, T& value) {
    if constexpr (std::is_arithmetic_v<T>) {
      column.read(file_, column_type<T>(), &value, sizeof value);
    } else if constexpr (std::is_enum_v<T>) {
      std::string name;
      get(column, name);
      value = known_value<T>(name, column.name);
    } else if constexpr (kIsVector<T>) {
      const std::int32_t length = get_length(column);
      value.clear();
      value.reserve(std::min(length, kMostAtOnce));
      while (std::ssize(value) < length) get(elements_of(column), value.emplace_back());
    } else {
      ColumnReader members(schema_, file_, column);
      schema_.fields(members, value);
    }
  }

  Schema& schema_;
  const SafetensorsReader& file_;
  Column& record_;
  std::size_t position_ = 0;
};

}  // namespace fp8opt::detail
