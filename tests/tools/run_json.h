#pragma once

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "tests/tools/run_cli.h"

namespace fp8opt::test {

using Json = nlohmann::json;

inline Json run_json(std::vector<std::string> arguments, int status = 0) {
  arguments.emplace_back("--json");
  const CliResult result = run_cli(arguments);
  EXPECT_EQ(result.status, status) << result.err;
  return Json::parse(result.out);
}

inline void expect_error(const std::vector<std::string>& arguments, int status, const std::string& cause) {
  EXPECT_THAT(run_json(arguments, status).value("error", ""), testing::HasSubstr(cause));
}

}  // namespace fp8opt::test
