// How a loop describes its model.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fp8opt/tensor.h"

namespace fp8opt {

// Where a rank's part of a split tensor lies in the whole. With `offsets` the part is a box of the
// parameter's shape, as under tensor parallelism. Without, it is a range of elements that starts at
// `flat_offset`, as in llm.c, and may be empty. The parts must cover the tensor without overlap.
//
// Splits on multiples of 128 elements give the bits of one process, and others agree within rounding. The
// parts of a weight with one scale agree on it, provided that all of them have a gradient or none has.
struct Place {
  std::vector<std::int64_t> whole_shape;  // empty when the tensor is not split
  std::vector<std::int64_t> offsets;
  std::int64_t flat_offset = 0;
};

// One tensor of the model, which may be empty or have more than 2^31 elements. The same weight memory under
// two names is one tied parameter, with one gradient buffer, and a partial overlap is an error. Between
// ranks, an equal name, expert and place make replicas, and a tied weight goes by its first name.
struct Parameter {
  std::string name;  // the same on every rank; checkpoints match by it
  std::vector<std::int64_t> shape;

  // step() writes its codes and scales, as the nearest cast of the master. It may have any scaling but
  // flat_128.
  TensorView weight;
  // In any format, and multiplied by the loss scale. A step only reads it. Empty means no gradient.
  TensorView grad;
  // Optional: the first value of the master, which is also cast into the weight. Otherwise the weight is.
  TensorView initial;
  // Optional: step() also writes the transpose here, in the weight's format, cast from the master. A stack is
  // transposed matrix by matrix, and with square blocks its sides have to be whole blocks.
  TensorView transposed;

  std::string group;  // one of Config::groups; if empty, their patterns choose

  bool frozen = false;      // no state and no updates
  bool save_frozen = true;  // whether checkpoints hold a frozen weight

  std::int64_t expert = -1;  // the expert's index in the whole model; -1 for a dense parameter
  Place place;
};

}  // namespace fp8opt
