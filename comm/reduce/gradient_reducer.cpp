#include "comm/reduce/gradient_reducer.h"

#include <algorithm>

namespace fp8opt::detail {
namespace {

constexpr std::string_view kReductionTables = "the gradient reduction's bookkeeping";
constexpr std::int64_t kSlotAlignment = 256;

// One tensor's part of the mean of its line. An empty share still needs an address, to count as present.
TensorRef mean_of(const TensorRef& line, std::int64_t start, Range share, const TensorRef& gradient) {
  TensorRef mean = line;
  mean.first = share.begin;
  mean.rows = gradient.rows;
  mean.cols = gradient.cols;
  if (share.empty()) return mean;
  mean.data = line.codes_at(start + share.begin);
  if (line.block_scales != nullptr) mean.block_scales = line.flat_scale_at(start + share.begin);
  return mean;
}

}  // namespace

GradientReducer::GradientReducer(const ReducerSetup& setup, BucketMemory& staging)
    : link_(setup.link),
      sharded_(setup.sharded),
      given_(link_.device, setup.gradients, kReductionTables),
      status_(link_.device, setup.tensor_count + 1, kReductionTables) {
  std::vector<ReducedParameter> parameters;
  parameters.reserve(setup.tensors.size());
  for (const std::uint32_t tensor : setup.tensors) parameters.push_back({.tensor = tensor});

  for (const ShardGroup& group : setup.groups) {
    const Line& line = lines_.emplace_back(make_line(group, setup.tensors));
    staging.reserve(link_.device, 2 * line.slot_bytes * group.peers.size());
    for (std::size_t member = 0; member < group.parameters.size(); ++member) {
      const int parameter = group.parameters[member];
      const TensorRef& gradient = setup.gradients[parameter];
      const Range share = sharded_ ? group.map.share(member, group.peers.self) : gradient.all();
      parameters[parameter].mean = mean_of(line.mean, group.map.starts()[member], share, gradient);
    }
  }
  parameters_ = Buffer(link_.device, parameters, kReductionTables);
  tables_ = {parameters_.data(),
             {given_.data()},
             setup.reduced,
             status_.data(),
             static_cast<float>(link_.communicator->size())};
  sends_.reserve(link_.communicator->size());
  receives_.reserve(link_.communicator->size());
}

GradientReducer::Line GradientReducer::make_line(const ShardGroup& group,
                                                 const std::vector<std::uint32_t>& tensors) const {
  std::vector<LineEntry> entries;
  for (std::size_t member = 0; member < group.parameters.size(); ++member) {
    const int parameter = group.parameters[member];
    entries.push_back({group.map.starts()[member], parameter, tensors[parameter]});
  }
  Line line{.peers = group.peers,
            .wire = group.wire,
            .host_cuts = group.map.cuts(),
            .cuts = Buffer(link_.device, group.map.cuts(), kReductionTables),
            .entries = Buffer(link_.device, entries, kReductionTables),
            .shard_length = longest_shard(group.map.cuts())};

  const std::int64_t blocks = link_.bucket_bytes / group.peers.size() / wire_bytes(group.wire, kWireBlock);
  line.bucket_length = std::min(std::max<std::int64_t>(blocks, 1) * kWireBlock, line.shard_length);
  line.slot_bytes = round_up(wire_bytes(group.wire, line.bucket_length), kSlotAlignment);

  const DType kept_as = sharded_ ? DType::f32 : group.wire;
  const Range kept =
      sharded_ ? group.map.shard(group.peers.self) : Range{0, line.shard_length * group.peers.size()};
  const std::int64_t bytes = wire_bytes(kept_as, std::max<std::int64_t>(kept.size(), kWireBlock));
  line.memory = Buffer<std::uint8_t>(link_.device, bytes, "the reduced gradients");
  line.mean = wire_ref(kept_as, line.memory.data(), kept);
  return line;
}

void GradientReducer::reduce(const BucketMemory& staging) {
  const auto parameter_count = static_cast<std::int64_t>(parameters_.size());
  link_.device->zero(status_.data(), status_.size() * sizeof(std::uint32_t));
  link_.jobs->run(MarkPresent{tables_}, parameter_count);
  for (const Line& line : lines_) {
    for (std::int64_t offset = 0; offset < line.shard_length; offset += line.bucket_length) {
      reduce_bucket(line, offset, staging);
    }
    if (!sharded_) gather_means(line);
  }
  link_.communicator->max(status_.data(), status_.size() - 1, link_.stream);
  link_.jobs->run(PublishMean{tables_}, parameter_count);
}

void GradientReducer::reduce_bucket(const Line& line, std::int64_t offset, const BucketMemory& staging) {
  const Peers& peers = line.peers;
  const Bucket bucket{line.cuts.data(), peers.size(), peers.self, offset, line.bucket_length};
  const PeerSlots sent{staging.data(), line.slot_bytes};
  const PeerSlots received{sent[peers.size()], line.slot_bytes};
  link_.jobs->run(PackJob{bucket, line.entries.data(), static_cast<std::int64_t>(line.entries.size()),
                          tables_.given, line.wire, sent, status_.data(), first_nonfinite()});

  Bucket on_host = bucket;
  on_host.cuts = line.host_cuts.data();
  const auto bytes_for = [&](int peer) -> std::size_t {
    return wire_bytes(line.wire, on_host.part_of(peer).size());
  };
  sends_.clear();
  receives_.clear();
  for (int distance = 1; distance < peers.size(); ++distance) {
    const int peer = (peers.self + distance) % peers.size();
    if (bytes_for(peer) != 0) sends_.push_back({peers.ranks[peer], sent[peer], bytes_for(peer)});
    if (bytes_for(peers.self) != 0)
      receives_.push_back({peers.ranks[peer], received[peer], bytes_for(peers.self)});
  }
  link_.communicator->exchange(sends_, receives_, link_.stream);
  link_.jobs->run(AverageJob{bucket, line.wire, sent, received, tables_.divisor, line.mean});
}

void GradientReducer::gather_means(const Line& line) {
  Communicator& communicator = *link_.communicator;
  gather_among(communicator, line.peers, line.mean.data, code_bytes(line.wire, line.shard_length),
               link_.stream);
  if (wire_has_scales(line.wire)) {
    gather_among(communicator, line.peers, line.mean.block_scales, line.shard_length / kWireBlock,
                 link_.stream);
  }
}

void GradientReducer::restore() {
  link_.jobs->run(RestoreGiven{tables_}, static_cast<std::int64_t>(parameters_.size()));
}

void GradientReducer::blame_origin(std::uint64_t* overflow_word) {
  link_.jobs->run(BlameOrigin{overflow_word, status_.data(), first_nonfinite()}, 1);
}

}  // namespace fp8opt::detail
