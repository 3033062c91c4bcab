#include "comm/layout/shard_map.h"

#include <algorithm>

namespace fp8opt::detail {

ShardMap::ShardMap(const std::vector<Tensor>& tensors) {
  for (const Tensor& tensor : tensors) {
    sizes_.push_back(tensor.size);
    starts_.push_back(starts_.back() + round_up(tensor.size, kStateBlock));
  }
}

ShardMap ShardMap::on_granules(const std::vector<Tensor>& tensors, int peers,
                               const std::vector<std::int64_t>& earlier) {
  ShardMap map(tensors);
  const std::int64_t length = map.starts_.back();
  const auto before = [&](int peer) { return earlier.empty() ? 0 : earlier[peer]; };
  const std::int64_t total = before(peers) + length;
  for (int peer = 1; peer <= peers; ++peer) {
    // total * peer / peers, without the product, which could overflow.
    const std::int64_t even = total / peers * peer + total % peers * peer / peers;
    const std::int64_t ideal = std::clamp(even - before(peer), map.cuts_.back(), length);
    if (ideal == length) {
      map.cuts_.push_back(length);
      continue;
    }
    const std::size_t tensor = map.tensor_at(ideal);
    const std::int64_t below = ideal - (ideal - map.starts_[tensor]) % tensors[tensor].granule;
    const std::int64_t above = std::min(below + tensors[tensor].granule, map.starts_[tensor + 1]);
    map.cuts_.push_back(ideal - below < above - ideal ? below : above);
  }
  return map;
}

bool ShardMap::fill(const std::vector<Tensor>& tensors, double limit, std::vector<double>& loads) {
  cuts_ = {0};
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const Tensor& tensor = tensors[index];
    for (std::int64_t begin = 0; begin < tensor.size; begin += tensor.granule) {
      const double cost = tensor.cost * static_cast<double>(std::min(tensor.granule, tensor.size - begin));
      while (loads[cuts_.size() - 1] + cost > limit) {
        if (cuts_.size() == loads.size()) return false;
        cuts_.push_back(starts_[index] + begin);
      }
      loads[cuts_.size() - 1] += cost;
    }
  }
  cuts_.resize(loads.size() + 1, starts_.back());
  return true;
}

ShardMap ShardMap::by_cost(const std::vector<Tensor>& tensors, std::vector<double>& loads) {
  constexpr int kHalvings = 40;
  ShardMap map(tensors);
  double too_little = 0;
  double enough = std::ranges::max(loads);
  for (const Tensor& tensor : tensors) enough += 2 * tensor.cost * static_cast<double>(tensor.size);
  for (int halving = 0; halving < kHalvings; ++halving) {
    const double limit = (too_little + enough) / 2;
    std::vector<double> tried = loads;
    (map.fill(tensors, limit, tried) ? enough : too_little) = limit;
  }
  map.fill(tensors, enough, loads);
  return map;
}

ShardMap ShardMap::in_equal_parts(const std::vector<Tensor>& tensors, int peers) {
  ShardMap map(tensors);
  const std::int64_t length = map.starts_.back();
  const std::int64_t part = round_up(ceil_div(length, peers), kStateBlock);
  for (int peer = 1; peer <= peers; ++peer) map.cuts_.push_back(std::min(part * peer, length));
  return map;
}

Range ShardMap::share(std::size_t tensor, int peer) const {
  const auto inside = [&](std::int64_t cut) {
    return std::clamp<std::int64_t>(cut - starts_[tensor], 0, sizes_[tensor]);
  };
  const Range range{inside(cuts_[peer]), inside(cuts_[peer + 1])};
  return range.empty() ? Range() : range;
}

Range ShardMap::tensors_of(int peer) const {
  const Range line = shard(peer);
  if (line.empty()) return {};
  return {static_cast<std::int64_t>(tensor_at(line.begin)),
          static_cast<std::int64_t>(tensor_at(line.end - 1)) + 1};
}

std::size_t ShardMap::tensor_at(std::int64_t position) const {
  return std::ranges::upper_bound(starts_, position) - starts_.begin() - 1;
}

std::int64_t longest_shard(const std::vector<std::int64_t>& cuts) {
  std::int64_t longest = 0;
  for (std::size_t peer = 1; peer < cuts.size(); ++peer)
    longest = std::max(longest, cuts[peer] - cuts[peer - 1]);
  return longest;
}

}  // namespace fp8opt::detail
