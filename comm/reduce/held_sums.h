// The library's own copy of the gradients, into which each is added as it comes.
#pragma once

#include <cstdint>
#include <vector>

#include "comm/reduce/job_runner.h"

namespace fp8opt::detail {

struct HeldTensor {
  TensorRef like;  // has its shape
  Range kept;      // starts on a block
  Placement placement;
  std::uint64_t noise_id;
  const std::uint32_t* status;  // null unless other ranks add to it
  float divisor;                // of the sum, when it is read
};

struct HeldSumsSetup {
  Link link;
  DType dtype;
  std::vector<HeldTensor> tensors;  // by parameter
  const std::uint64_t* seed;
  const StepCounts* steps;
  GradientTable published;
};

// A rank's own gradients, or the means of all ranks'. Where both pass through one sum, their noise must
// differ.
enum class Addend : std::uint8_t { own, mean };

class HeldSums {
 public:
  explicit HeldSums(const HeldSumsSetup& setup);

  std::int64_t bytes() const { return static_cast<std::int64_t>(memory_.size()); }
  const TensorRef& sum(int parameter) const { return jobs_[parameter].sum; }
  Range kept(int parameter) const { return jobs_[parameter].range; }

  // The job that adds a range of a gradient, whose ranges together have `whole_size` elements.
  HoldJob job(int parameter, Addend addend, const TensorRef& gradient, Range range,
              std::int64_t whole_size) const;

  // For a tensor without elements, to which no job can add.
  void mark_present(int parameter) { counts_.write(parameter, {.gradients = 1}); }

  // After each of these, the next gradient replaces the sum. The last gives the step the sums that have any.
  void restart(int parameter) { counts_.write(parameter, {}); }
  void restart();
  void publish();

 private:
  Link link_;
  GradientTable published_;
  Buffer<std::uint8_t> memory_;
  Buffer<HeldCount> counts_;
  Buffer<float> scale_invs_;
  Buffer<PublishHeld::Sum> sums_;
  std::vector<HoldJob> jobs_;  // without a gradient, for all that is kept
};

}  // namespace fp8opt::detail
