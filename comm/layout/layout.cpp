#include "comm/layout/layout.h"

#include <xxhash.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "comm/layout/cover.h"

namespace fp8opt::detail {
namespace {

// A piece, as the lowest rank with that roster has it.
struct Holding {
  const Declaration* piece;
  int roster;
  int rank;
};

using Replicas = std::vector<Holding>;  // lowest rank first

struct Tensor {
  Holding first;                                         // with elements, if any piece has some
  std::map<std::vector<std::int64_t>, Replicas> pieces;  // by elements_key
};

bool has_elements(const Holding& holding) { return std::ranges::count(holding.piece->shape, 0) == 0; }

void require_same(const Holding& a, const Holding& b, std::string_view what, std::string_view value_a,
                  std::string_view value_b) {
  if (value_a == value_b) return;
  fail("parameter {} has {}{} on rank {}, but {} on rank {}", tensor_text(a.piece->name, a.piece->expert),
       what, value_a, a.rank, value_b, b.rank);
}

void check_same_tensor(const Holding& a, const Holding& b) {
  require_same(a, b, "whole shape ", shape_text(a.piece->whole_shape()), shape_text(b.piece->whole_shape()));
  if (has_elements(a) && has_elements(b)) require_same(a, b, "", a.piece->settings, b.piece->settings);
}

void check_replicas(const Holding& a, const Holding& b) {
  require_same(a, b, "shape ", shape_text(a.piece->shape), shape_text(b.piece->shape));
  if (a.piece->values_hash == b.piece->values_hash) return;
  fail(
      "parameter {} has different initial values on ranks {} and {}. Replicas must start equal, "
      "so broadcast them first. If they are different experts, give each its index in the whole model "
      "as Parameter::expert; if they are parts of one tensor, give each its Parameter::place",
      tensor_text(a.piece->name, a.piece->expert), a.rank, b.rank);
}

void check_cover(const Tensor& tensor) {
  std::vector<const Declaration*> pieces;
  std::vector<int> ranks;
  for (const auto& [key, replicas] : tensor.pieces) {
    pieces.push_back(replicas.front().piece);
    ranks.push_back(replicas.front().rank);
  }
  const std::optional<CoverFlaw> flaw = find_cover_flaw(pieces);
  if (!flaw) return;
  const Declaration& any = *tensor.first.piece;
  const std::string where =
      fmt::format("element {} of {}", shape_text(flaw->element), shape_text(any.whole_shape()));
  if (flaw->covered_by.empty()) {
    fail("the pieces of parameter {} leave a gap: no rank holds {}. Check each rank's Parameter::place",
         tensor_text(any.name, any.expert), where);
  }
  fail("the pieces of parameter {} overlap: ranks {} and {} both hold {}. Check each rank's Parameter::place",
       tensor_text(any.name, any.expert), ranks[flaw->covered_by[0]], ranks[flaw->covered_by[1]], where);
}

std::vector<Tensor> collect_tensors(const std::vector<Roster>& rosters) {
  std::vector<Holding> holdings;
  for (int roster = 0; roster < std::ssize(rosters); ++roster) {
    for (const Declaration& piece : rosters[roster].pieces) {
      holdings.push_back({&piece, roster, rosters[roster].ranks.front()});
    }
  }
  std::ranges::sort(holdings, {}, [](const Holding& h) { return std::pair(h.rank, h.piece->position); });

  std::vector<Tensor> tensors;
  std::map<std::pair<std::string_view, std::int64_t>, std::size_t> ids;
  for (const Holding& holding : holdings) {
    const auto [id, is_new] = ids.try_emplace({holding.piece->name, holding.piece->expert}, tensors.size());
    if (is_new) tensors.push_back({.first = holding});
    Tensor& tensor = tensors[id->second];
    if (!is_new) check_same_tensor(tensor.first, holding);
    if (!has_elements(tensor.first)) tensor.first = holding;

    std::vector<std::int64_t> key = elements_key(*holding.piece);
    // Pieces without elements have nothing to agree on, so those of each roster stand alone.
    if (!has_elements(holding)) key = {holding.roster};
    Replicas& replicas = tensor.pieces[key];
    if (!replicas.empty()) check_replicas(replicas.front(), holding);
    replicas.push_back(holding);
  }
  return tensors;
}

class LayoutBuilder {
 public:
  LayoutBuilder(const std::vector<Roster>& rosters, int rank, const std::vector<int>& data_parallel_ranks)
      : rosters_(rosters), rank_(rank) {
    for (int position = 0; position < std::ssize(data_parallel_ranks); ++position) {
      peer_positions_[data_parallel_ranks[position]] = position;
    }
    for (const Roster& roster : rosters) {
      is_mine_.push_back(std::ranges::binary_search(roster.ranks, rank));
      if (is_mine_.back()) layout_.pieces.resize(layout_.pieces.size() + roster.pieces.size());
    }
  }

  void add(const Tensor& tensor) {
    const Declaration& first = *tensor.first.piece;
    layout_.tensors.push_back({.name = first.name,
                               .expert = first.expert,
                               .has_tensor_scale = first.has_tensor_scale,
                               .is_split = tensor.pieces.size() > 1});
    for (const auto& [key, replicas] : tensor.pieces) add_piece(replicas);
  }

  Layout take() { return std::move(layout_); }

 private:
  void add_piece(const Replicas& replicas) {
    PieceLayout piece{.tensor = static_cast<std::uint32_t>(layout_.tensors.size() - 1),
                      .replica_count = 0,
                      .owner = replicas.front().rank,
                      .owner_is_peer = peer_positions_.contains(replicas.front().rank)};
    for (const Holding& holding : replicas) {
      piece.replica_count += static_cast<int>(rosters_[holding.roster].ranks.size());
      piece.grad_dtypes |= holding.piece->grad_dtypes;
    }
    if (piece.replica_count > 1) {
      piece.replicated = static_cast<std::int32_t>(layout_.replicated.size());
      layout_.replicated.push_back(piece.tensor);
      layout_.tensors.back().is_replicated = true;
    }
    const auto mine = std::ranges::find_if(replicas, [&](const Holding& h) { return is_mine_[h.roster]; });
    if (mine == replicas.end()) return;
    piece.peers = peer_set_of(replicas);
    layout_.pieces.at(mine->piece->position) = piece;
  }

  // Most pieces come from the same few rosters, so each set of ranks is worked out once.
  int peer_set_of(const Replicas& replicas) {
    std::vector<int> rosters;
    for (const Holding& holding : replicas) rosters.push_back(holding.roster);
    const auto [known, is_new] = sets_by_rosters_.try_emplace(rosters);
    if (!is_new) return known->second;

    Peers peers;
    for (const int roster : rosters) {
      for (const int rank : rosters_[roster].ranks) {
        const auto peer = peer_positions_.find(rank);
        if (peer != peer_positions_.end()) peers.ranks.push_back(peer->second);
      }
    }
    std::ranges::sort(peers.ranks);
    peers.self =
        static_cast<int>(std::ranges::find(peers.ranks, peer_positions_.at(rank_)) - peers.ranks.begin());
    const auto [set, is_new_set] = sets_by_ranks_.try_emplace(peers.ranks, layout_.peer_sets.size());
    if (is_new_set) layout_.peer_sets.push_back(std::move(peers));
    known->second = set->second;
    return set->second;
  }

  const std::vector<Roster>& rosters_;
  int rank_;
  std::map<int, int> peer_positions_;  // by rank in the world
  std::vector<bool> is_mine_;          // by roster
  std::map<std::vector<int>, int> sets_by_rosters_;
  std::map<std::vector<int>, int> sets_by_ranks_;
  Layout layout_;
};

void exchange_list(const HostCollectives& world, const std::vector<Declaration>& pieces,
                   std::vector<Roster>& rosters) {
  const std::string bytes = encode_declarations(pieces);
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  const std::vector<std::string> hashes =
      world.all_gather({reinterpret_cast<const char*>(&hash), sizeof hash});
  std::map<std::string_view, std::vector<int>> ranks_by_hash;
  for (int rank = 0; rank < world.size(); ++rank) ranks_by_hash[hashes[rank]].push_back(rank);

  const bool speaks = ranks_by_hash.at(hashes[world.rank()]).front() == world.rank();
  const std::vector<std::string> lists = world.all_gather(speaks ? bytes : std::string_view());
  for (auto& [list_hash, ranks] : ranks_by_hash) {
    std::vector<Declaration> list = decode_declarations(lists[ranks.front()]);
    rosters.push_back({std::move(list), std::move(ranks)});
  }
}

}  // namespace

Layout make_layout(const std::vector<Roster>& rosters, int rank,
                   const std::vector<int>& data_parallel_ranks) {
  LayoutBuilder builder(rosters, rank, data_parallel_ranks);
  for (const Tensor& tensor : collect_tensors(rosters)) {
    check_cover(tensor);
    builder.add(tensor);
  }
  return builder.take();
}

std::vector<Roster> exchange_rosters(const HostCollectives& world, std::vector<Declaration> pieces) {
  std::vector<Declaration> dense;
  std::vector<Declaration> experts;
  for (std::size_t position = 0; position < pieces.size(); ++position) {
    pieces[position].position = static_cast<std::int64_t>(position);
    (pieces[position].expert < 0 ? dense : experts).push_back(std::move(pieces[position]));
  }
  std::vector<Roster> rosters;
  exchange_list(world, dense, rosters);
  exchange_list(world, experts, rosters);
  return rosters;
}

}  // namespace fp8opt::detail
