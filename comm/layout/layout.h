// Who holds what: the tensors of the whole model, their replicas and their owners.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "comm/host_collectives.h"
#include "comm/layout/declaration.h"
#include "comm/peers.h"

namespace fp8opt::detail {

// A list of pieces, and every rank that has just this list.
struct Roster {
  std::vector<Declaration> pieces;
  std::vector<int> ranks;  // ascending
};

struct TensorLayout {
  std::string name;
  std::int64_t expert = -1;
  bool has_tensor_scale = false;
  bool is_split = false;
  bool is_replicated = false;
};

// One of this rank's pieces.
struct PieceLayout {
  std::uint32_t tensor = 0;      // in Layout::tensors
  std::int32_t replicated = -1;  // in Layout::replicated, if it has other replicas
  int replica_count = 1;
  int owner = 0;                  // the lowest rank with a replica
  bool owner_is_peer = true;      // whether the owner is one of this rank's data-parallel ranks
  int peers = 0;                  // in Layout::peer_sets: the data-parallel ranks with a replica
  std::uint32_t grad_dtypes = 0;  // of all replicas
};

struct Layout {
  // These two are the same on every rank. Tensors are in the order of rank 0, then of the others.
  std::vector<TensorLayout> tensors;
  std::vector<std::uint32_t> replicated;  // the tensor of each piece that has several replicas

  std::vector<PieceLayout> pieces;  // by Declaration::position
  std::vector<Peers> peer_sets;
};

// The view of `rank`, whose data-parallel communicator holds these ranks of the world. Throws ArgumentError,
// the same for every rank, if the pieces do not fit together.
Layout make_layout(const std::vector<Roster>& rosters, int rank, const std::vector<int>& data_parallel_ranks);

// Tells every rank the pieces of all. Equal lists travel once, and dense pieces apart from experts', so the
// cost follows the size of the model and not the number of its copies.
std::vector<Roster> exchange_rosters(const HostCollectives& world, std::vector<Declaration> pieces);

}  // namespace fp8opt::detail
