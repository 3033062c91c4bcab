// What transformers can load quantized. Without an FP8 GPU it decodes each weight as it loads, and takes the
// size of the blocks from the shape of the scales. With one it replaces every nn.Linear and every module of
// experts that it is not told to leave, and ignores the scales of all else. A model must suit both.
#pragma once

#include <vector>

#include "tools/cli/quantize/conversion.h"

namespace fp8opt::cli {

struct LoaderPlan {
  WeightLayout layout;
  bool decodes_on_load = false;  // even on a GPU, since its layers could not stay quantized
  std::vector<std::string> notices{};
};

// Takes back the conversions that would not load, with a note, and gives the others the loader's layout. With
// `writes_config`, layers that it can only decode are quantized too, if the model has no others.
LoaderPlan fit_to_transformers(const ModelConfig& config, bool writes_config, TensorFormat format, DType wide,
                               std::vector<Conversion>& conversions);

// "model.layers.3.mlp.experts" for a tensor inside that module, or nothing.
std::string experts_module_of(const std::string& name);

}  // namespace fp8opt::cli
