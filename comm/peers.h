// Collectives among some of a communicator's ranks, such as the replicas of one expert.
#pragma once

#include <cstddef>
#include <vector>

#include "fp8opt/communicator.h"

namespace fp8opt::detail {

struct Peers {
  std::vector<int> ranks;  // ascending
  int self = 0;            // the caller's position in `ranks`

  int size() const { return static_cast<int>(ranks.size()); }
};

// In place: peer i supplies the i-th part.
void gather_among(Communicator& communicator, const Peers& peers, void* parts, std::size_t bytes_per_part,
                  void* stream);

}  // namespace fp8opt::detail
