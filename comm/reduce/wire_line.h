// How a group's gradients are cut into the messages of a reduction.
//
// A line is the group's tensors, laid end to end, and the wire is the format in which they travel. A bucket
// is what a rank sends of a line in one exchange.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "comm/layout/shard_map.h"
#include "comm/reduce/job_runner.h"

namespace fp8opt::detail {

inline constexpr std::string_view kReductionTables = "the gradient reduction's bookkeeping";

struct Transfers {
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
};

// The line travels in buckets, each of which has a slot for a part of every peer's shard.
class WireLine {
 public:
  // The group has to outlive it.
  WireLine(const std::shared_ptr<Device>& device, const ShardGroup& group);

  const ShardGroup& group() const { return *group_; }
  const Peers& peers() const { return group_->peers; }
  DType wire() const { return group_->wire; }
  std::int64_t shard_length() const { return shard_length_; }  // the longest
  std::int64_t part_length() const { return part_length_; }    // likewise

  std::int64_t bucket_count() const { return ceil_div(shard_length_, part_length_); }
  std::int64_t bucket_bytes() const { return slot_bytes_ * peers().size(); }
  PeerSlots slots_in(std::uint8_t* memory) const { return {memory, slot_bytes_}; }

  // For jobs, since its cuts are in the backend's memory.
  Bucket bucket(std::int64_t index) const { return bucket_with(cuts_.data(), index); }
  Range part_of(std::int64_t index, int peer) const {
    return bucket_with(group_->map.cuts().data(), index).part_of(peer);
  }

  // Each peer is sent its own part.
  void list_scatter(std::int64_t index, PeerSlots sent, PeerSlots received, Transfers& transfers) const;
  // Each peer is sent this rank's part, and the other slots are filled.
  void list_gather(std::int64_t index, PeerSlots slots, Transfers& transfers) const;

 private:
  Bucket bucket_with(const std::int64_t* cuts, std::int64_t index) const {
    return {cuts, peers().size(), peers().self, index * part_length_, part_length_};
  }
  void list(std::int64_t index, bool scatters, PeerSlots sent, PeerSlots received,
            Transfers& transfers) const;

  const ShardGroup* group_;
  Buffer<std::int64_t> cuts_;
  std::int64_t shard_length_;
  std::int64_t part_length_;
  std::int64_t slot_bytes_;
};

}  // namespace fp8opt::detail
