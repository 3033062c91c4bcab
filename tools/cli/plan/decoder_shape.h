// Recognizes a plain transformer decoder by its weights, so that its FLOPs can be counted.
#pragma once

#include "tools/cli/plan/model_description.h"
#include "tools/cli/plan/model_keys.h"

namespace fp8opt::cli {

// Sets the model's `shape`, or its `why_no_shape` if any of its weights may do work that the formula lacks.
void find_decoder_shape(ModelDescription& model, const ModelKeys& keys);

}  // namespace fp8opt::cli
