// The library's only output. It goes to the spdlog logger named "fp8opt", or else to the default one.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace fp8opt::detail {

void log_info(std::string_view message);
void log_warning(std::string_view message);

// Registers a logger of that name, in place of any other.
void redirect_log(std::function<void(bool is_warning, const std::string& line)> receive);

}  // namespace fp8opt::detail
