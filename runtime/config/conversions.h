// Each type of a Config's fields, read from a document and written to one without loss.
#pragma once

#include <fmt/format.h>

#include <optional>
#include <type_traits>

#include "fp8opt/config.h"
#include "fp8opt/detail/tensor/format.h"
#include "runtime/config/document/entry.h"
#include "runtime/config/names.h"

namespace fp8opt::detail {

constexpr const auto& names_of(OptimizerType /*tag*/) { return kOptimizerNames; }
constexpr const auto& names_of(ScheduleType /*tag*/) { return kScheduleNames; }
constexpr const auto& names_of(DecayShape /*tag*/) { return kDecayShapeNames; }
constexpr const auto& names_of(MuonScaling /*tag*/) { return kMuonScalingNames; }
constexpr const auto& names_of(MuonCoefficients /*tag*/) { return kMuonCoefficientNames; }
constexpr const auto& names_of(StatePrecision /*tag*/) { return kStateNames; }
constexpr const auto& names_of(GradientMode /*tag*/) { return kGradientModeNames; }
constexpr const auto& names_of(Fp8Format /*tag*/) { return kFp8FormatNames; }
constexpr const auto& names_of(Fp8Scaling /*tag*/) { return kFp8ScalingNames; }

template <class Enum>
concept NamedEnum = requires(Enum value) {
  names_of(value);
};

inline void read(const ConfigEntry& entry, bool& field) { field = entry.flag(); }
inline void read(const ConfigEntry& entry, double& field) { field = entry.number(); }
inline void read(const ConfigEntry& entry, std::int64_t& field) { field = entry.integer(); }
inline void read(const ConfigEntry& entry, std::uint64_t& field) { field = entry.unsigned_integer(); }
inline void read(const ConfigEntry& entry, int& field) {
  field = static_cast<int>(entry.integer(INT_MIN, INT_MAX));
}
inline void read(const ConfigEntry& entry, std::string& field) { field = entry.text(); }
inline void read(const ConfigEntry& entry, DType& field) { field = entry.dtype(); }
void read(const ConfigEntry& entry, std::array<double, 3>& field);

template <NamedEnum Enum>
void read(const ConfigEntry& entry, Enum& field) {
  const auto& names = names_of(field).names;
  field = static_cast<Enum>(entry.choice({names.begin(), names.end()}));
}

template <class T>
void read(const ConfigEntry& entry, std::optional<T>& field) {
  field.reset();
  if (entry) read(entry, field.emplace());
}

template <class T>
void read(const ConfigEntry& entry, std::vector<T>& field) {
  field.clear();
  for (const ConfigEntry& item : entry.list()) read(item, field.emplace_back());
}

inline Value to_value(std::string_view text) { return {Value::Kind::string, std::string(text)}; }
inline Value to_value(DType dtype) { return to_value(name_of(dtype)); }
Value to_value(const std::array<double, 3>& numbers);

// A double takes the shortest text that reads back to it.
template <class Number>
requires std::is_arithmetic_v<Number> Value to_value(Number number) {
  return {std::is_same_v<Number, bool> ? Value::Kind::boolean : Value::Kind::number, fmt::to_string(number)};
}

template <NamedEnum Enum>
Value to_value(Enum value) {
  return to_value(names_of(value).name(value));
}

template <class T>
Value to_value(const std::optional<T>& field) {
  return field ? to_value(*field) : Value{};
}

template <class T>
Value to_value(const std::vector<T>& field) {
  Value list{Value::Kind::array};
  for (const T& item : field) list.items.push_back(to_value(item));
  return list;
}

}  // namespace fp8opt::detail
