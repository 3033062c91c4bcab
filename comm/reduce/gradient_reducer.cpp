#include "comm/reduce/gradient_reducer.h"

#include <algorithm>

namespace fp8opt::detail {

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
    staging.reserve(link_.device, 2 * line.bucket_bytes());
    for (std::size_t member = 0; member < group.parameters.size(); ++member) {
      const int parameter = group.parameters[member];
      const TensorRef& gradient = setup.gradients[parameter];
      const Range share = sharded_ ? group.map.share(member, group.peers.self) : gradient.all();
      parameters[parameter].mean = tensor_on_line(line.mean, group.map.starts()[member], share, gradient);
    }
  }
  parameters_ = Buffer(link_.device, parameters, kReductionTables);
  tables_ = {parameters_.data(),
             {given_.data()},
             setup.reduced,
             status_.data(),
             static_cast<float>(link_.communicator->size())};
  transfers_.sends.reserve(link_.communicator->size());
  transfers_.receives.reserve(link_.communicator->size());
}

GradientReducer::Line GradientReducer::make_line(const ShardGroup& group,
                                                 const std::vector<std::uint32_t>& tensors) const {
  std::vector<LineEntry> entries;
  for (std::size_t member = 0; member < group.parameters.size(); ++member) {
    const int parameter = group.parameters[member];
    entries.push_back({group.map.starts()[member], parameter, tensors[parameter]});
  }
  Line line{WireLine(link_.device, group), Buffer(link_.device, entries, kReductionTables)};
  const DType kept_as = sharded_ ? DType::f32 : group.wire;
  const Range kept =
      sharded_ ? group.map.shard(group.peers.self) : Range{0, line.shard_length() * group.peers.size()};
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
    for (std::int64_t index = 0; index < line.bucket_count(); ++index) reduce_bucket(line, index, staging);
    if (!sharded_) gather_means(line);
  }
  link_.communicator->max(status_.data(), status_.size() - 1, link_.stream);
  link_.jobs->run(PublishMean{tables_}, parameter_count);
}

void GradientReducer::reduce_bucket(const Line& line, std::int64_t index, const BucketMemory& staging) {
  const PeerSlots sent = line.slots_in(staging.data());
  const PeerSlots received = line.slots_in(staging.data() + line.bucket_bytes());
  link_.jobs->run(PackJob{line.bucket(index),
                          line.entries.data(),
                          static_cast<std::int64_t>(line.entries.size()),
                          tables_.given,
                          line.wire(),
                          sent,
                          {status_.data(), first_nonfinite()}});
  line.list_scatter(index, sent, received, transfers_);
  link_.communicator->exchange(transfers_.sends, transfers_.receives, link_.stream);
  link_.jobs->run(AverageJob{line.bucket(index), line.wire(), sent, received, tables_.divisor, line.mean});
}

void GradientReducer::gather_means(const Line& line) {
  const auto gather = [&](void* parts, std::int64_t bytes) {
    gather_among(*link_.communicator, line.peers(), parts, bytes, link_.stream);
  };
  gather(line.mean.data, code_bytes(line.wire(), line.shard_length()));
  if (wire_has_scales(line.wire())) gather(line.mean.block_scales, line.shard_length() / kWireBlock);
}

void GradientReducer::restore() {
  link_.jobs->run(RestoreGiven{tables_}, static_cast<std::int64_t>(parameters_.size()));
}

void GradientReducer::blame_origin(std::uint64_t* overflow_word) {
  link_.jobs->run(BlameOrigin{overflow_word, status_.data(), first_nonfinite()}, 1);
}

}  // namespace fp8opt::detail
