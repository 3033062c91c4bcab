// How a run is set up: a configuration file, the options that override it, and the ranks.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "fp8opt/config.h"

namespace fp8opt::cli {

struct RunSetup {
  Config config;
  std::int64_t ranks = 1;
  std::int64_t model_parallel = 1;
  std::vector<std::string> notices{};

  std::int64_t copies() const { return ranks / model_parallel; }
  bool shards_state() const { return config.zero_stage != 0 && copies() > 1; }
};

struct RunOptions {
  std::string config_path;  // empty for none
  std::string config_text;
  ConfigOptions settings;
  std::string optimizer;  // empty for the file's
  std::int64_t ranks = 1;
  std::int64_t model_parallel = 1;

  // Throws ConfigError for what the library would refuse.
  RunSetup resolve() const;
};

}  // namespace fp8opt::cli
