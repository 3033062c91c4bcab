// The first pass: sums of squares of a gradient.
#pragma once

#include "fp8opt/detail/optimizer/exact_sum.h"
#include "tensor/cpu/caster.h"

namespace fp8opt::detail {

// Adds the squares of the range, which starts on a block, to `sum`. Returns false if a value is not finite.
using AddSquares = bool (*)(const Caster& caster, const TensorRef& grad, Range range, ExactSum& sum);

AddSquares add_squares_for(InstructionSet instruction_set);

inline void add_atomically(ExactSum& sum, const ExactSum& more) {
  for (int word = 0; word < ExactSum::kWords; ++word) {
    if (more.words[word] != 0) __atomic_fetch_add(sum.words + word, more.words[word], __ATOMIC_RELAXED);
  }
}

}  // namespace fp8opt::detail
