#pragma once

#include <cstdint>
#include <string_view>

#include "base/text.h"

namespace fp8opt::cli {

// Throws ArgumentError unless the option's value is from `least` to `most`.
inline void require_option_in_range(std::string_view name, std::int64_t value, std::int64_t least,
                                    std::int64_t most = INT32_MAX) {
  if (value < least || value > most)
    detail::fail("{} is {}, but must be from {} to {}", name, value, least, most);
}

}  // namespace fp8opt::cli
