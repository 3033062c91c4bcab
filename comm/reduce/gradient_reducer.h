// Averages gradients over the data-parallel ranks.
//
// Each rank sends every peer that peer's part, narrow, and adds what it receives in fp32 and in rank order.
// So nothing saturates, the transport only moves bytes, and no bucket size or algorithm changes the result.
//
// A rank with P elements of w bytes on the wire, and n replicas of them, sends P w (n - 1) / n bytes in about
// P w / bucket_bytes exchanges. Unless the state is sharded, it sends as much again to gather the means. One
// all-reduce, of 4 bytes for each tensor of the model, tells which gradients are present. On a GPU a bucket
// takes two launches, however many tensors it holds.
#pragma once

#include <cstdint>
#include <vector>

#include "comm/reduce/wire_line.h"

namespace fp8opt::detail {

struct ReducerSetup {
  Link link;
  const std::vector<ShardGroup>& groups;  // a parameter that is in none has no other replica to add
  std::vector<TensorRef> gradients;       // the loop's, by parameter
  std::vector<std::uint32_t> tensors;     // by parameter
  std::size_t tensor_count;
  // Whether a rank needs only its own share, which then stays fp32. If not, the means are gathered in the
  // wire's format, and the groups' maps must be in equal parts.
  bool sharded;
  GradientTable reduced;  // receives references to the means
};

class GradientReducer {
 public:
  GradientReducer(const ReducerSetup& setup, BucketMemory& staging);

  void set_gradient(int parameter, const TensorRef& gradient) { given_.write(parameter, gradient); }

  // The loop's gradients are only read.
  void reduce(const BucketMemory& staging);

  // Puts the loop's own gradients in the place of the means.
  void restore();

  // Corrects this rank's overflow word, once the means have been measured. See BlameOrigin.
  void blame_origin(std::uint64_t* overflow_word);

 private:
  struct Line : WireLine {
    Buffer<LineEntry> entries;
    Buffer<std::uint8_t> memory;
    TensorRef mean;
  };

  Line make_line(const ShardGroup& group, const std::vector<std::uint32_t>& tensors) const;
  void reduce_bucket(const Line& line, std::int64_t index, const BucketMemory& staging);
  void gather_means(const Line& line);
  std::uint32_t* first_nonfinite() const { return status_.data() + status_.size() - 1; }

  Link link_;
  bool sharded_;
  std::vector<Line> lines_;
  Buffer<TensorRef> given_;
  Buffer<ReducedParameter> parameters_;
  Buffer<std::uint32_t> status_;  // by tensor, and then first_nonfinite
  ReductionTables tables_{};
  Transfers transfers_;
};

}  // namespace fp8opt::detail
