#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/text.h"

namespace fp8opt::detail {

// "'a', 'b' and 3 more"
inline std::string name_list(const std::vector<std::string>& names) {
  constexpr std::size_t kMostNamed = 32;
  std::string text;
  for (std::size_t index = 0; index < std::min(names.size(), kMostNamed); ++index) {
    text += (index == 0 ? "" : ", ") + quote(names[index]);
  }
  return names.size() > kMostNamed ? fmt::format("{} and {} more", text, names.size() - kMostNamed) : text;
}

}  // namespace fp8opt::detail
