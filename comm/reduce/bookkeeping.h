// Small jobs that run where the gradients are, so that a GPU never waits for the host. Each is called once
// for every index below its count, in any order.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "comm/reduce/jobs.h"
#include "fp8opt/detail/tensor/noise.h"
#include "fp8opt/detail/tensor/scalar_lanes.h"

namespace fp8opt::detail {

// Reduction

struct ReducedParameter {
  TensorRef mean;  // empty if no other data-parallel rank holds the parameter
  std::uint32_t tensor;
  float scale_inv;  // then, what turns the loop's gradient into the mean
};

struct ReductionTables {
  ReducedParameter* parameters;
  GradientTable given;
  GradientTable reduced;
  std::uint32_t* status;
  float divisor;
};

// For each parameter, before the reduction.
struct MarkPresent : ReductionTables {
  FP8OPT_HOST_DEVICE void operator()(std::int64_t index) const {
    if (!given[index].empty()) status[parameters[index].tensor] = kGradientPresent;
  }
};

// For each parameter, after it.
struct PublishMean : ReductionTables {
  FP8OPT_HOST_DEVICE void operator()(std::int64_t index) const {
    ReducedParameter& parameter = parameters[index];
    TensorRef gradient = given[index];
    if (parameter.mean.empty()) {
      parameter.scale_inv = (gradient.scale_inv != nullptr ? *gradient.scale_inv : 1) / divisor;
      gradient.scale_inv = &parameter.scale_inv;
    } else if (status[parameter.tensor] != kGradientAbsent) {
      gradient = parameter.mean;
    }
    reduced[index] = gradient;
  }
};

// For each parameter.
struct RestoreGiven : ReductionTables {
  FP8OPT_HOST_DEVICE void operator()(std::int64_t index) const { reduced[index] = given[index]; }
};

// For each parameter, when a step begins whose gradients are held. The next gradient then starts a new sum.
struct PublishHeld {
  struct Sum {
    TensorRef values;
    const std::uint32_t* status;  // null unless other ranks add to it
  };

  const Sum* sums;
  HeldCount* counts;
  GradientTable published;

  FP8OPT_HOST_DEVICE void operator()(std::int64_t index) const {
    const Sum& sum = sums[index];
    const bool is_present =
        sum.status != nullptr ? *sum.status != kGradientAbsent : counts[index].gradients != 0;
    published[index] = is_present ? sum.values : TensorRef{};
    counts[index] = {};
  }
};

// Once. A mean that is not finite shows on other ranks too, and the report must name the origin.
struct BlameOrigin {
  std::uint64_t* overflow_word;  // 0, or the complement of the lowest tensor that this rank reports
  const std::uint32_t* status;
  const std::uint32_t* first_nonfinite;

  FP8OPT_HOST_DEVICE void operator()(std::int64_t /*index*/) const {
    auto measured = static_cast<std::uint32_t>(*overflow_word);
    if (measured != 0 && status[~measured] == kGradientNotFinite) measured = 0;
    *overflow_word = measured > *first_nonfinite ? measured : *first_nonfinite;
  }
};

// Comparing replicas. A piece is known by its index in Layout::replicated.

struct ReplicaEntry {
  std::int32_t parameter;
  std::uint32_t piece;
  std::uint64_t weight;  // those of a piece's replicas add up to zero
};

struct ReplicaFinding {
  std::uint64_t presence[2];  // the first pair of words that did not cancel
  std::uint32_t differing;    // the complement of the lowest piece whose gradients differ
  std::uint32_t idle_steps;   // since the fault word was set, for whatever reason
  std::uint32_t out_of_step;
  std::uint32_t compared;  // a step without overflow has been looked at
};

// Pieces share a few pairs of words. Summed over the ranks, a pair cancels if the replicas of its pieces
// agree on having a gradient. If only piece p disagrees, the second word is p + 1 times the first.
inline constexpr int kPresencePairs = 64;
inline constexpr int kProgressWord = 2 * kPresencePairs;

// What the loop's calls decide, and must decide alike on every rank. A word after the pairs cancels if so.
struct Progress {
  const std::int64_t* applied_steps;
  const float* loss_scale;
  const double* lr;
  std::uint64_t weight;  // those of all ranks add up to zero

  FP8OPT_HOST_DEVICE std::uint64_t word() const {
    std::uint64_t lr_bits = 0;
    std::memcpy(&lr_bits, lr, sizeof lr_bits);
    return weight * mix64(mix64(mix64(lr_bits) + scalar::to_bits(*loss_scale)) + *applied_steps);
  }
};

// For each pair of words. The entries are sorted by pair.
struct TallyAgreement {
  Progress progress;
  const ReplicaEntry* entries;
  const std::int32_t* pair_starts;
  GradientTable gradients;
  std::uint64_t* words;

  FP8OPT_HOST_DEVICE void operator()(std::int64_t pair) const {
    std::uint64_t plain = 0;
    std::uint64_t indexed = 0;
    for (std::int32_t index = pair_starts[pair]; index < pair_starts[pair + 1]; ++index) {
      const ReplicaEntry& entry = entries[index];
      if (gradients[entry.parameter].empty()) continue;
      // An odd factor has an inverse modulo 2^64, so it cannot turn a sum of weights into zero.
      const std::uint64_t term = entry.weight * (mix64(entry.piece + 1) | 1);
      plain += term;
      indexed += term * (entry.piece + 1);
    }
    words[2 * pair] = plain;
    words[2 * pair + 1] = indexed;
    if (pair == 0) words[kProgressWord] = progress.word();
  }
};

// Sums of a gradient's first elements under random signs. Two replicas' sums differ by about the norm of the
// difference of their gradients. All words are combined by an unsigned maximum.
struct Sketch {
  static constexpr int kSums = 8;
  static constexpr int kElements = 4 * kStateBlock;

  std::uint32_t highest[kSums];
  std::uint32_t lowest[kSums];  // negated
  std::uint32_t tolerance;

  // Orders floats of either sign as unsigned integers. The top bit lifts the positive ones, and the
  // complement reverses the negative: -2, -1 and 1 become 0x3FFFFFFF, 0x407FFFFF and 0xBF800000.
  FP8OPT_HOST_DEVICE static std::uint32_t ordered(float value) {
    const std::uint32_t bits = scalar::to_bits(value);
    return (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
  }
  FP8OPT_HOST_DEVICE static float value_of(std::uint32_t word) {
    return scalar::to_float((word >> 31) != 0 ? word & 0x7FFFFFFF : ~word);
  }

  // As a share of the norm: several times what rounding in the format, or a loop's own reordering, can do.
  FP8OPT_HOST_DEVICE static double allowed_difference(DType dtype) {
    const int mantissa_bits = format_of(dtype).mantissa_bits;
    return mantissa_bits > 3 ? 0.1 : 4.0 / (1 << mantissa_bits);
  }
};

struct SketchTables {
  Sketch* sketches;                  // by piece
  std::uint32_t* largest_tolerance;  // combined along with them
  ReplicaFinding* finding;
};

// For each entry. The sketches start as zeros.
struct DrawSketch : SketchTables {
  const ReplicaEntry* entries;
  GradientTable gradients;
  const float* samples;  // Sketch::kElements for each entry

  FP8OPT_HOST_DEVICE void operator()(std::int64_t index) const {
    const TensorRef& gradient = gradients[entries[index].parameter];
    if (finding->compared != 0 || gradient.empty()) return;
    double sums[Sketch::kSums] = {};
    double squares = 0;
    for (int element = 0; element < Sketch::kElements; ++element) {
      const double value = samples[index * Sketch::kElements + element];
      const std::uint64_t signs = mix64(element + 1);  // a bit for each sum, the same on every rank
      for (int sum = 0; sum < Sketch::kSums; ++sum) sums[sum] += (signs >> sum & 1) != 0 ? -value : value;
      squares += value * value;
    }
    // Dividing by the count keeps finite gradients finite as floats.
    Sketch& sketch = sketches[entries[index].piece];
    for (int sum = 0; sum < Sketch::kSums; ++sum) {
      const auto mean = static_cast<float>(sums[sum] / Sketch::kElements);
      sketch.highest[sum] = Sketch::ordered(mean);
      sketch.lowest[sum] = Sketch::ordered(-mean);
    }
    const double allowed = sqrt(squares) * Sketch::allowed_difference(gradient.dtype);
    sketch.tolerance = scalar::to_bits(static_cast<float>(allowed / Sketch::kElements));
    raise_atomically(*largest_tolerance, sketch.tolerance);
  }
};

// For each piece of the model, once the ranks have combined their sketches.
struct CompareSketches : SketchTables {
  // A gradient that should be zero is all rounding error, which may well differ between replicas.
  static constexpr float kNoiseFloor = 1e-3F;

  FP8OPT_HOST_DEVICE void operator()(std::int64_t piece) const {
    const Sketch& sketch = sketches[piece];
    if (finding->compared != 0 || sketch.tolerance == 0) return;
    const float allowed =
        scalar::to_float(sketch.tolerance) + kNoiseFloor * scalar::to_float(*largest_tolerance);
    for (int sum = 0; sum < Sketch::kSums; ++sum) {
      const float spread = Sketch::value_of(sketch.highest[sum]) + Sketch::value_of(sketch.lowest[sum]);
      if (spread > allowed) raise_atomically(finding->differing, ~static_cast<std::uint32_t>(piece));
    }
  }
};

// The value of a step's fault word when replicas disagree.
inline constexpr std::uint32_t kReplicaFault = 2;

// Once, after the words have been summed over the ranks.
struct JudgeReplicas {
  const std::uint64_t* presence_words;
  const std::uint64_t* overflow_words;
  int rank_count;
  bool sketched;
  ReplicaFinding* finding;
  std::uint32_t* fault;

  FP8OPT_HOST_DEVICE void operator()(std::int64_t /*index*/) const {
    finding->idle_steps = *fault != 0 ? finding->idle_steps + 1 : 0;
    if (*fault != 0) return;
    if (sketched && finding->compared == 0 && !overflowed()) {
      finding->compared = finding->differing == 0 ? 1 : 0;
    } else {
      finding->differing = 0;
    }
    for (int word = 0; word < kProgressWord && finding->presence[0] == 0; word += 2) {
      finding->presence[0] = presence_words[word];
      finding->presence[1] = presence_words[word + 1];
    }
    finding->out_of_step = presence_words[kProgressWord] != 0 ? 1 : 0;
    if (finding->presence[0] != 0 || finding->differing != 0 || finding->out_of_step != 0)
      *fault = kReplicaFault;
  }

  FP8OPT_HOST_DEVICE bool overflowed() const {
    std::uint64_t any = 0;
    for (int rank = 0; rank < rank_count; ++rank) any |= overflow_words[rank];
    return any != 0;
  }
};

}  // namespace fp8opt::detail
