// Gives every replica the working weights that the others have updated, as the bytes that they are.
// A rank with P elements of b bytes, and n replicas of them, sends P b (n - 1) / n bytes in about P b /
// bucket_bytes all-gathers.
#pragma once

#include <cstdint>
#include <vector>

#include "comm/layout/shard_map.h"
#include "comm/reduce/job_runner.h"

namespace fp8opt::detail {

struct WorkingWeight {
  TensorRef weight;
  TensorRef transposed;  // may be empty
};

class WeightGather {
 public:
  // `weights` goes by parameter. Shards share no byte or scale, in a weight or in its transposed copy.
  WeightGather(Link link, const std::vector<ShardGroup>& groups, const std::vector<WorkingWeight>& weights,
               BucketMemory& staging);

  // Takes new addresses of the same weights. The tables stay where they are, as a graph may hold them.
  void follow(const std::vector<ShardGroup>& groups, const std::vector<WorkingWeight>& weights);

  void gather(const BucketMemory& staging) const;

 private:
  struct Line {
    Peers peers;
    Buffer<std::int64_t> cuts;
    Buffer<CopySpan> spans;
    std::int64_t shard_length;  // the longest
    std::int64_t bucket_length;
  };

  Line make_line(const ShardGroup& group, const std::vector<WorkingWeight>& weights) const;

  Link link_;
  std::vector<Line> lines_;
};

}  // namespace fp8opt::detail
