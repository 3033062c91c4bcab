// The weights and the shape of a model, from its config.json or from the headers of its safetensors files.
#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "fp8opt/throughput.h"

namespace fp8opt::cli {

struct WeightDescription {
  std::string name;
  std::vector<std::int64_t> shape;
  std::int64_t copies = 1;  // one may stand for all the experts of a layer

  std::int64_t size() const {
    return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
  }
};

struct ModelDescription {
  std::string type;  // empty if no config says it
  bool is_from_headers = false;
  std::vector<WeightDescription> weights;  // a tied one stands once
  std::int64_t layers = 0;
  std::int64_t context_length = 0;  // 0 if it is unknown
  std::optional<ModelShape> shape;  // for counting FLOPs
  std::string why_no_shape;
  std::vector<std::string> notices;

  std::int64_t parameters() const;
};

// The path is a folder, a config.json, a safetensors file or an index of shards. Unless it names one of the
// last two, the config of a known family is enough. Throws ConfigError or CheckpointError for a bad model.
ModelDescription read_model_description(const std::string& path);

}  // namespace fp8opt::cli
