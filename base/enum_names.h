#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>

namespace fp8opt::detail {

// The names of an enumeration whose values count from zero.
template <class Enum, std::size_t Count>
struct EnumNames {
  std::array<std::string_view, Count> names;

  constexpr std::string_view name(Enum value) const {
    const auto index = static_cast<std::size_t>(value);
    return index < Count ? names[index] : "invalid";
  }

  constexpr std::optional<Enum> find(std::string_view wanted) const {
    for (std::size_t index = 0; index < Count; ++index) {
      if (names[index] == wanted) return static_cast<Enum>(index);
    }
    return std::nullopt;
  }
};

}  // namespace fp8opt::detail
