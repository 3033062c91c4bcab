#include <gmock/gmock.h>

#include "comm/host_collectives.h"
#include "fp8opt/error.h"
#include "tests/comm/support/ranks.h"
#include "tests/support/backend.h"

namespace fp8opt::test {
namespace {

using testing::ElementsAre;
using testing::StrEq;
using testing::ThrowsMessage;

class Collectives : public RankTest {
 protected:
  // Rank 1 has nothing to say, and the others' lengths are not whole words.
  static std::string message_of(int sender) {
    return sender == 1 ? "" : std::string(3 + 5 * sender, static_cast<char>(0xF0 + sender)) + '\0';
  }

  std::vector<std::string> all_messages() const {
    std::vector<std::string> messages(size);
    for (int sender = 0; sender < size; ++sender) messages[sender] = message_of(sender);
    return messages;
  }

  const Context context = world_context();
  Communicator& world = *context.world;
  const int rank = world.rank();
  const int size = world.size();
  const detail::HostCollectives host{context.world, detail::make_device(context), context.stream};
};

RANK_TEST_F(Collectives, SumIsExactAndWrapsAround) {
  const auto values = make_buffer<std::uint64_t>({(1ULL << 60) + rank, ~0ULL}, context);
  world.sum(values.data(), values.size(), context.stream);
  const std::uint64_t n = size;
  EXPECT_THAT(values.read(), ElementsAre((n << 60) + n * (n - 1) / 2, 0 - n));
}

RANK_TEST_F(Collectives, MaxIsUnsigned) {
  const auto values = make_buffer<std::uint32_t>({rank == 0 ? 0xFFC00000U : 1U, 0U + rank}, context);
  world.max(values.data(), values.size(), context.stream);
  EXPECT_THAT(values.read(), ElementsAre(0xFFC00000U, size - 1));
}

RANK_TEST_F(Collectives, AllGatherFillsEveryPart) {
  std::vector<int> mine(size, -1);
  std::vector<int> expected(size);
  for (int part = 0; part < size; ++part) expected[part] = 100 + part;
  mine[rank] = expected[rank];
  const auto parts = make_buffer(mine, context);
  world.all_gather(parts.data(), sizeof(int), context.stream);
  EXPECT_EQ(parts.read(), expected);
}

RANK_TEST_F(Collectives, TransfersBetweenTwoRanksMatchInOrder) {
  if (size == 1) GTEST_SKIP() << "needs two ranks";
  const int next = (rank + 1) % size;
  const int previous = (rank + size - 1) % size;
  const auto out = make_buffer<int>({rank, 10 + rank, 20 + rank}, context);
  const auto in = make_buffer<int>({0, 0, 0}, context);
  world.exchange({{next, out.data() + 2, 4}, {next, out.data(), 8}},
                 {{previous, in.data(), 4}, {previous, in.data() + 1, 8}}, context.stream);
  EXPECT_THAT(in.read(), ElementsAre(20 + previous, previous, 10 + previous));
}

RANK_TEST_F(Collectives, GathersBytesOfAnyLength) {
  EXPECT_EQ(host.all_gather(message_of(rank)), all_messages());
  EXPECT_EQ(host.gather(message_of(rank)), rank == 0 ? all_messages() : std::vector<std::string>());
  EXPECT_EQ(host.broadcast(message_of(size - 1 - rank)), message_of(size - 1));
}

RANK_TEST_F(Collectives, OneRanksErrorIsEveryRanksError) {
  const auto fail_on_last = [&] {
    if (rank == size - 1) throw IoError("disk full");
  };
  const std::string prefix = size == 1 ? "" : "rank " + std::to_string(size - 1) + ": ";
  EXPECT_THAT([&] { host.together(fail_on_last); }, ThrowsMessage<IoError>(StrEq(prefix + "disk full")));
  EXPECT_THAT([&] { host.together([] { throw ConfigError("bad"); }); },
              ThrowsMessage<ConfigError>(StrEq("bad")));
  EXPECT_NO_THROW(host.together([] {}));
}

}  // namespace
}  // namespace fp8opt::test
