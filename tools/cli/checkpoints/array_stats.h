#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "tools/cli/checkpoints/input.h"

namespace fp8opt::cli {

struct ArrayStats {
  const TensorRecord* tensor = nullptr;
  std::size_t role = 0;
  std::string role_name{};

  std::int64_t count = 0;
  std::int64_t zeros = 0;
  std::int64_t saturated = 0;  // holds its format's largest code
  std::int64_t nonfinite = 0;
  double sum_of_squares = 0;  // of the finite values, as is amax
  double amax = 0;

  double rms() const { return count == nonfinite ? 0 : std::sqrt(sum_of_squares / (count - nonfinite)); }
  double share(std::int64_t part) const { return count == 0 ? 0 : static_cast<double>(part) / count; }
};

// One for each master and slot, in the tensors' order. It does not check checksums.
std::vector<ArrayStats> collect_stats(const CheckpointReader& reader,
                                      const std::vector<const TensorRecord*>& tensors);

// "e4m3", or "e4m3/flat_128" with blocks.
std::string format_text(DType dtype, Scaling scaling);
// Of its first piece: also "bf16+8" with a remainder of 8 bits, and "-" for an empty tensor.
std::string format_text(const TensorRecord& tensor, std::size_t role);

}  // namespace fp8opt::cli
