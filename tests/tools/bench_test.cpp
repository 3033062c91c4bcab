#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "tests/tools/run_cli.h"

namespace fp8opt::test {
namespace {

TEST(BenchCommand, CountsTheBytesThatAStepKeepsAndMoves) {
  const CliResult result = run_cli({"bench", "--json", "--model", "tiny", "--steps", "1", "--weights", "f32",
                                    "--grads", "f32", "--state", "fp32"});
  ASSERT_EQ(result.status, 0) << result.err;
  const auto report = nlohmann::json::parse(result.out);
  EXPECT_EQ(report["parameters"], 257 * 768);
  EXPECT_EQ(report["state_bytes_per_parameter"], 8);
  EXPECT_EQ(report["all_bytes_per_parameter"], 16);
  // The gradient is read twice, and the weight and both moments are read and written.
  EXPECT_EQ(report["moved_bytes_per_parameter"], 32);
}

TEST(BenchCommand, SaysWhyItCannotTimeMuon) {
  const CliResult result = run_cli({"bench", "--optimizer", "muon"});
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, testing::HasSubstr("links no BLAS"));
}

TEST(BenchCommand, RefusesACountOfStepsOutOfRange) {
  const CliResult result = run_cli({"bench", "--steps", "0"});
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, testing::HasSubstr("--steps is 0"));
}

}  // namespace
}  // namespace fp8opt::test
