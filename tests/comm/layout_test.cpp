// Layouts, covers and shards as pure functions, at sizes that no test could start.
#include "comm/layout/layout.h"

#include <gmock/gmock.h>

#include <random>

#include "comm/layout/cover.h"
#include "comm/layout/shard_map.h"
#include "fp8opt/detail/tensor/placement.h"

namespace fp8opt::detail {
namespace {

using testing::ElementsAre;

std::vector<int> ranks_from(int first, int count, int stride = 1) {
  std::vector<int> ranks(count);
  for (int index = 0; index < count; ++index) ranks[index] = first + index * stride;
  return ranks;
}

// Rank = stage * 128 + data-parallel rank. Each stage has 4 layers of 256 experts, spread over 64 ranks.
std::vector<Roster> large_mixture_of_experts() {
  constexpr int kLayers = 4;
  std::vector<Roster> rosters;
  for (int stage = 0; stage < 8; ++stage) {
    const auto layer_name = [&](int layer) { return "layers." + std::to_string(stage * kLayers + layer); };
    Roster dense{.ranks = ranks_from(stage * 128, 128)};
    dense.pieces.push_back(
        {.name = stage % 7 == 0 ? "embedding" : "norm" + std::to_string(stage), .shape = {8}});
    rosters.push_back(dense);
    for (int holder = 0; holder < 64; ++holder) {
      Roster experts{.ranks = ranks_from(stage * 128 + holder, 2, 64)};
      for (int index = 0; index < 4 * kLayers; ++index) {
        experts.pieces.push_back({.name = layer_name(index / 4),
                                  .expert = 4 * holder + index % 4,
                                  .shape = {8},
                                  .position = 1 + index});
      }
      rosters.push_back(experts);
    }
  }
  return rosters;
}

TEST(Layout, FindsReplicasOwnersAndPeersAmong1024Ranks) {
  const Layout layout = make_layout(large_mixture_of_experts(), 7 * 128 + 70, ranks_from(7 * 128, 128));
  EXPECT_EQ(layout.tensors.size(), 7 + 8 * 4 * 256);
  ASSERT_EQ(layout.pieces.size(), 17);
  EXPECT_EQ(layout.peer_sets.size(), 2);

  const PieceLayout& tied = layout.pieces[0];
  EXPECT_EQ(tied.tensor, 0);
  EXPECT_EQ(tied.replica_count, 256);
  EXPECT_EQ(tied.owner, 0);
  EXPECT_FALSE(tied.owner_is_peer);
  EXPECT_EQ(layout.peer_sets[tied.peers].ranks, ranks_from(0, 128));
  EXPECT_EQ(layout.peer_sets[tied.peers].self, 70);

  const PieceLayout& expert = layout.pieces[16];
  EXPECT_EQ(layout.tensors[expert.tensor].name, "layers.31");
  EXPECT_EQ(layout.tensors[expert.tensor].expert, 27);
  EXPECT_EQ(expert.owner, 7 * 128 + 6);
  EXPECT_TRUE(expert.owner_is_peer);
  EXPECT_THAT(layout.peer_sets[expert.peers].ranks, ElementsAre(6, 70));
  EXPECT_EQ(layout.peer_sets[expert.peers].self, 1);
}

TEST(Layout, APlaceThatCoversTheWholeTensorIsAReplicaOfIt) {
  const Declaration plain{.name = "w", .shape = {2, 3}};
  const Declaration boxed{.name = "w", .shape = {2, 3}, .place = {{2, 3}, {0, 0}}};
  const Layout layout = make_layout({{{plain}, {0}}, {{boxed}, {1}}}, 1, {1});
  EXPECT_EQ(layout.pieces[0].replica_count, 2);
  EXPECT_FALSE(layout.tensors[0].is_split);
}

TEST(Declarations, ThatAreCutShortAreRefused) {
  const std::string bytes = encode_declarations({{.name = "w", .shape = {2, 3}}});
  EXPECT_THAT(decode_declarations(bytes).at(0).shape, ElementsAre(2, 3));
  for (std::size_t length = 1; length < bytes.size(); ++length) {
    EXPECT_THROW(decode_declarations(bytes.substr(0, length)), CommunicationError);
  }
}

// Cuts a piece in two, along an axis or, if it is consecutive, anywhere.
void split_at_random(std::vector<Declaration>& pieces, std::mt19937& random) {
  Declaration& first = pieces[random() % pieces.size()];
  if (element_count(first.shape, "") == 0) return;
  const Placement placement = make_placement(first.shape, first.place, "");
  if (placement.width == 0 && random() % 3 == 0) {
    first.shape = {element_count(first.shape, "")};
    first.place = {first.place.whole_shape, {}, placement.base};
  }
  const std::size_t dim = random() % first.shape.size();
  const auto cut = static_cast<std::int64_t>(random() % first.shape[dim]);
  Declaration second = first;
  first.shape[dim] = cut;
  second.shape[dim] -= cut;
  (second.place.offsets.empty() ? second.place.flat_offset : second.place.offsets[dim]) += cut;
  pieces.push_back(second);
}

TEST(Cover, FindsTheFirstElementThatCountingFinds) {
  const std::vector<std::int64_t> whole = {3, 4, 5};
  std::mt19937 random(1);
  int flawed = 0;
  for (int trial = 0; trial < 600; ++trial) {
    std::vector<Declaration> pieces = {{.shape = whole, .place = {whole, {0, 0, 0}}}};
    for (int split = 0; split < 2; ++split) split_at_random(pieces, random);
    const Declaration earlier = pieces[random() % pieces.size()];
    for (int split = 0; split < 5; ++split) split_at_random(pieces, random);
    if (trial % 2 == 1) pieces.erase(pieces.begin() + static_cast<int>(random() % pieces.size()));
    if (trial % 3 == 1) pieces.push_back(earlier);

    std::vector<const Declaration*> pointers;
    std::vector<std::vector<int>> covers(60);
    for (const Declaration& piece : pieces) {
      const Placement placement = make_placement(piece.shape, piece.place, "");
      for (std::int64_t index = 0; index < element_count(piece.shape, ""); ++index) {
        covers[placement.whole_index(index)].push_back(static_cast<int>(pointers.size()));
      }
      pointers.push_back(&piece);
    }
    const auto first =
        std::ranges::find_if(covers, [](const std::vector<int>& cover) { return cover.size() != 1; });
    const std::optional<CoverFlaw> flaw = find_cover_flaw(pointers);
    ASSERT_EQ(flaw.has_value(), first != covers.end()) << trial;
    if (!flaw) continue;
    ++flawed;
    const std::int64_t element = first - covers.begin();
    EXPECT_THAT(flaw->element, ElementsAre(element / 20, element / 5 % 4, element % 5));
    EXPECT_EQ(flaw->covered_by, *first);
  }
  EXPECT_GT(flawed, 100);
}

TEST(ShardMap, GivesEveryElementToOnePeerAndCutsOnGranules) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<ShardMap::Tensor> tensors(1 + random() % 5);
    for (ShardMap::Tensor& tensor : tensors) {
      tensor = {static_cast<std::int64_t>(1 + random() % 3000),
                static_cast<std::int64_t>(kStateBlock * (1 + random() % 9))};
    }
    const auto peers = static_cast<int>(1 + random() % 9);
    const ShardMap map = ShardMap::on_granules(tensors, peers);
    for (std::int64_t index = 0; index < std::ssize(tensors); ++index) {
      std::int64_t next = 0;
      for (int peer = 0; peer < peers; ++peer) {
        const Range share = map.share(index, peer);
        EXPECT_EQ(!share.empty(), index >= map.tensors_of(peer).begin && index < map.tensors_of(peer).end);
        if (share.empty()) continue;
        EXPECT_EQ(share.begin, next);
        EXPECT_EQ(share.begin % tensors[index].granule, 0);
        next = share.end;
      }
      EXPECT_EQ(next, tensors[index].size);
    }
  }
}

TEST(ShardMap, CountsPast32Bits) {
  constexpr std::int64_t kHalf = std::int64_t{1} << 40;
  const ShardMap map = ShardMap::on_granules({{2 * kHalf + 1, kStateBlock}}, 2);
  EXPECT_EQ(map.share(0, 1).end, 2 * kHalf + 1);
  EXPECT_LE(std::abs(map.share(0, 1).begin - kHalf), kStateBlock);
}

}  // namespace
}  // namespace fp8opt::detail
