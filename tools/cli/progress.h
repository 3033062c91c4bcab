#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace fp8opt::cli {

// Any thread may call it, with an amount that is done.
using Advance = std::function<void(std::int64_t)>;

// A line on stderr, if that is a terminal and the work takes a while. It is erased when the result goes.
Advance show_progress(std::string_view label, std::int64_t total);

}  // namespace fp8opt::cli
