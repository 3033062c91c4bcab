#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <iostream>

#include "tools/cli/command.h"

namespace fp8opt::cli {

int run_in_terminal(const std::vector<std::string>& arguments) {
  spdlog::drop("fp8opt");
  spdlog::stderr_logger_mt("fp8opt")->set_pattern("fp8opt: %l: %v");
  return static_cast<int>(run_program(arguments, std::cout, std::cerr));
}

}  // namespace fp8opt::cli
