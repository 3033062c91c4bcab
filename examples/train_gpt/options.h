#pragma once

#include <fp8opt/config.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "model.h"

namespace gpt {

struct Options {
  std::vector<std::filesystem::path> text;
  Architecture architecture;

  std::string config_file;                                         // empty for the built-in settings
  fp8opt::OptimizerType optimizer = fp8opt::OptimizerType::adamw;  // of the built-in settings
  std::map<std::string, fp8opt::ConfigValue> overrides;

  std::int64_t steps = 400;  // applied ones
  std::optional<std::int64_t> stop_after;
  std::uint64_t seed = 0;
  int threads = 0;

  std::string save;
  std::int64_t save_every = 0;
  int keep_last = 0;
  std::string resume;
  bool keep_settings = false;

  std::int64_t report_every = 50;
  std::int64_t validation_bytes = 1 << 17;
  std::int64_t sample_bytes = 300;
  std::optional<double> peak_tflops;
  std::string metrics_file;
};

// Returns an exit status if there is nothing to run: after --help, or a mistake.
std::optional<int> parse_options(int argc, char** argv, Options& options);

// The configuration file or the built-in settings, under the command line's overrides.
fp8opt::Config resolve_config(const Options& options, int ranks);

}  // namespace gpt
