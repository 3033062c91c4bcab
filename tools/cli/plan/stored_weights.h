// Which of a model's stored tensors are weights that a run trains, and in what shapes.
#pragma once

#include <string>
#include <vector>

#include "tools/cli/models/model_files.h"
#include "tools/cli/plan/model_description.h"
#include "tools/cli/plan/model_keys.h"

namespace fp8opt::cli {

// Quantized weights get the shapes of their values. Scales, buffers and the copies of tied weights are left
// out, with a notice for each kind. Codes whose shape the headers do not tell are a CheckpointError.
std::vector<WeightDescription> trained_weights(const ModelFiles& files, const ModelKeys& keys,
                                               std::vector<std::string>& notices);

}  // namespace fp8opt::cli
