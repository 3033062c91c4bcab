#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fp8opt/tensor.h"

namespace fp8opt {

// Where a rank's piece of a split tensor lies in the whole. With `offsets` the piece is a box of the
// parameter's shape; without, it is a range of elements that starts at `flat_offset`.
struct Place {
  std::vector<std::int64_t> whole_shape;  // empty when the tensor is not split
  std::vector<std::int64_t> offsets;
  std::int64_t flat_offset = 0;
};

// One tensor of the model. The same weight memory given under two names is one tied parameter.
struct Parameter {
  std::string name;  // the same on every rank; checkpoints match by it
  std::vector<std::int64_t> shape;

  TensorView weight;      // step() writes its codes and scales
  TensorView grad;        // multiplied by the loss scale; empty means no gradient
  TensorView initial;     // optional first value of the master, also cast into the weight
  TensorView transposed;  // optional; step() also writes the transposed weight here

  std::string group;  // one of Config::groups; if empty, their patterns choose

  bool frozen = false;      // no state and no updates
  bool save_frozen = true;  // whether checkpoints hold a frozen weight

  std::int64_t expert = -1;  // the expert's index in the whole model; -1 for a dense parameter
  Place place;
};

}  // namespace fp8opt
