// The machine's limit for a step: its memory traffic, on the same buffers, with no arithmetic.
#pragma once

#include <cstdint>
#include <vector>

#include "fp8opt/detail/optimizer/plan.h"
#include "tensor/cpu/processor.h"

namespace fp8opt::cli {

class StreamingLimit {
 public:
  StreamingLimit(const std::vector<detail::ParameterPlan>& plans, std::size_t slot_count,
                 const Context& context);

  // Reads the gradients; then reads them again, rewrites the state as it is, and overwrites the weights that
  // are not masters, which the next step puts right.
  void run() const;

  // Moved by one run, and so by one step.
  std::int64_t bytes() const { return bytes_; }

  struct Array {
    std::uint8_t* data;
    int bits;  // for each element
  };

  struct Task {
    std::int64_t elements;
    Array read;
    Array written;
    int rewritten_count;
    Array rewritten[2 + kMaxSlots];
  };

 private:
  detail::Processor processor_;
  std::vector<Task> tasks_;
  std::int64_t bytes_ = 0;
};

}  // namespace fp8opt::cli
