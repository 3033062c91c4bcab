#include "comm/peers.h"

#include <numeric>

namespace fp8opt {
namespace {

using detail::Peers;

void gather_by_exchange(Communicator& communicator, const Peers& peers, void* parts,
                        std::size_t bytes_per_part, void* stream) {
  if (peers.size() == 1 || bytes_per_part == 0) return;
  const auto part = [&](int position) { return static_cast<std::byte*>(parts) + position * bytes_per_part; };
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  // Each rank starts with its neighbour, so that they do not all address the first at once.
  for (int distance = 1; distance < peers.size(); ++distance) {
    const int other = (peers.self + distance) % peers.size();
    sends.push_back({peers.ranks[other], part(peers.self), bytes_per_part});
    receives.push_back({peers.ranks[other], part(other), bytes_per_part});
  }
  communicator.exchange(sends, receives, stream);
}

}  // namespace

void Communicator::all_gather(void* parts, std::size_t bytes_per_part, void* stream) {
  Peers everyone{.ranks = std::vector<int>(size()), .self = rank()};
  std::iota(everyone.ranks.begin(), everyone.ranks.end(), 0);
  gather_by_exchange(*this, everyone, parts, bytes_per_part, stream);
}

void detail::gather_among(Communicator& communicator, const Peers& peers, void* parts,
                          std::size_t bytes_per_part, void* stream) {
  if (peers.size() == 1 || bytes_per_part == 0) return;
  if (peers.size() == communicator.size()) {
    communicator.all_gather(parts, bytes_per_part, stream);
  } else {
    gather_by_exchange(communicator, peers, parts, bytes_per_part, stream);
  }
}

}  // namespace fp8opt
