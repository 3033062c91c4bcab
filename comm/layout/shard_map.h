// How tensors with the same replicas are shared out among them.
//
// A line is a group's tensors, laid end to end. A shard is the part of a line that one data-parallel rank
// looks after. A granule is the multiple at which a tensor may be cut: it holds whole blocks of the state and
// whole rows of the weight's blocks, so no scale belongs to two shards.
#pragma once

#include <cstdint>
#include <vector>

#include "comm/peers.h"
#include "fp8opt/detail/tensor/tensor_ref.h"

namespace fp8opt::detail {

// The tensors lie end to end, each padded to whole blocks, and each peer takes one shard of that line. So a
// peer has one range of any tensor, and only the tensors at the cuts are split.
class ShardMap {
 public:
  struct Tensor {
    std::int64_t size;
    std::int64_t granule;  // a multiple of kStateBlock
    double cost = 1;       // of each element
  };

  // Cuts at the granule nearest to each equal share. `earlier` has the sums of the cuts of other lines, if
  // this one is to even out their shares.
  static ShardMap on_granules(const std::vector<Tensor>& tensors, int peers,
                              const std::vector<std::int64_t>& earlier = {});
  // For few, large granules: cuts so that the largest of the peers' `loads`, to which it adds, is least.
  static ShardMap by_cost(const std::vector<Tensor>& tensors, std::vector<double>& loads);
  // Shards of one length, but for those that the end of the line cuts short.
  static ShardMap in_equal_parts(const std::vector<Tensor>& tensors, int peers);

  Range shard(int peer) const { return {cuts_[peer], cuts_[peer + 1]}; }
  // The tensor's own elements in that shard.
  Range share(std::size_t tensor, int peer) const;
  // The tensors that reach into that shard.
  Range tensors_of(int peer) const;

  // Each ends with the length of the line.
  const std::vector<std::int64_t>& starts() const { return starts_; }
  const std::vector<std::int64_t>& cuts() const { return cuts_; }

 private:
  explicit ShardMap(const std::vector<Tensor>& tensors);

  // Gives each peer in turn all that keeps its load within the limit. Returns whether nothing is left over.
  bool fill(const std::vector<Tensor>& tensors, double limit, std::vector<double>& loads);
  std::size_t tensor_at(std::int64_t position) const;

  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> starts_{0};
  std::vector<std::int64_t> cuts_{0};
};

// Parameters that have the same data-parallel replicas and the same formats. Held gradients travel group by
// group, so there each is only a bucket's worth of them.
struct ShardGroup {
  Peers peers;
  DType wire;                   // of reduced gradients
  std::vector<int> parameters;  // this rank's indices of the map's tensors
  ShardMap map;
  std::int64_t bucket_bytes;  // what a rank sends in one round of their reduction, at most
};

// The longest shard between two neighbouring cuts.
std::int64_t longest_shard(const std::vector<std::int64_t>& cuts);

}  // namespace fp8opt::detail
