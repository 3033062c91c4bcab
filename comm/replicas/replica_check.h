// Catches replicas whose gradients are not the same, before they are applied and the replicas drift apart,
// and ranks whose loops have made different calls.
//
// Every step checks that replicas agree on having a gradient, and ranks on the applied steps, the loss scale
// and the rate. That travels in the tally's all-reduce. Values are compared by a Sketch of each gradient's
// first elements, which takes an all-reduce of its own, with 68 bytes for each replicated piece. This cannot
// see into the library's own reduction, which would average two experts that have one name and equal first
// values.
#pragma once

#include <cstdint>
#include <vector>

#include "comm/layout/layout.h"
#include "comm/reduce/job_runner.h"

namespace fp8opt::detail {

struct ReplicaCheckSetup {
  Link link;  // to the world
  std::vector<ReplicaEntry> entries;
  std::size_t piece_count;  // the size of Layout::replicated
  GradientTable gradients;
  bool compares_values;  // needs the gradients' first elements on every replica

  std::uint64_t* presence_words;        // kWords of the tally
  const std::uint64_t* overflow_words;  // of the tally, one for each rank
  std::uint32_t* fault;
  Progress progress;  // its weight is filled in
};

class ReplicaCheck {
 public:
  static constexpr int kWords = kProgressWord + 1;

  // Values are compared on the first step that does not overflow. A GPU's host cannot know when that has
  // been, so it offers the comparison for this many steps, in which any loss scale can come down.
  static constexpr int kComparedSteps = 128;

  static ReplicaEntry entry_for(int parameter, const PieceLayout& piece, int rank);

  explicit ReplicaCheck(ReplicaCheckSetup setup);

  // These two surround the sum of the tally. The second sets the fault word to kReplicaFault if it must.
  void contribute();
  void judge();

  // The steps that have done nothing because of a fault. It waits.
  std::uint32_t idle_steps() const { return finding_.read(0).idle_steps; }

  // Throws what was found, as an ArgumentError, and forgets it. It waits.
  [[noreturn]] void throw_finding(const Layout& layout, std::string_view outcome);

 private:
  void compare_values();

  ReplicaCheckSetup setup_;
  int comparisons_left_;
  Buffer<ReplicaEntry> entries_;
  Buffer<std::int32_t> pair_starts_;
  Buffer<ReplicaFinding> finding_;

  Buffer<LineEntry> sample_entries_;
  Buffer<std::int64_t> sample_cuts_;
  Buffer<float> samples_;
  Buffer<std::uint32_t> sketch_words_;  // the largest tolerance, then the sketches
};

}  // namespace fp8opt::detail
