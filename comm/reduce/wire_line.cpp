#include "comm/reduce/wire_line.h"

#include <algorithm>

namespace fp8opt::detail {

WireLine::WireLine(const std::shared_ptr<Device>& device, const ShardGroup& group)
    : group_(&group),
      cuts_(device, group.map.cuts(), kReductionTables),
      shard_length_(longest_shard(group.map.cuts())) {
  constexpr std::int64_t kSlotAlignment = 256;
  const std::int64_t blocks = group.bucket_bytes / group.peers.size() / wire_bytes(group.wire, kWireBlock);
  part_length_ = std::min(std::max<std::int64_t>(blocks, 1) * kWireBlock, shard_length_);
  slot_bytes_ = round_up(wire_bytes(group.wire, part_length_), kSlotAlignment);
}

void WireLine::list_scatter(std::int64_t index, PeerSlots sent, PeerSlots received,
                            Transfers& transfers) const {
  list(index, true, sent, received, transfers);
}

void WireLine::list_gather(std::int64_t index, PeerSlots slots, Transfers& transfers) const {
  list(index, false, slots, slots, transfers);
}

void WireLine::list(std::int64_t index, bool scatters, PeerSlots sent, PeerSlots received,
                    Transfers& transfers) const {
  transfers.sends.clear();
  transfers.receives.clear();
  const int self = peers().self;
  for (int distance = 1; distance < peers().size(); ++distance) {
    const int peer = (self + distance) % peers().size();
    const auto add = [&](std::vector<Transfer>& to, std::uint8_t* slot, int owner) {
      const std::size_t bytes = wire_bytes(wire(), part_of(index, owner).size());
      if (bytes != 0) to.push_back({peers().ranks[peer], slot, bytes});
    };
    add(transfers.sends, sent[scatters ? peer : self], scatters ? peer : self);
    add(transfers.receives, received[peer], scatters ? self : peer);
  }
}

}  // namespace fp8opt::detail
