#include <gmock/gmock.h>

#include "fp8opt/mpi.h"
#include "tests/comm/support/mpi_world.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

TEST(MpiTransport, RefusesBadArguments) {
  EXPECT_TRUE(throws_naming([] { mpi_communicator(MPI_COMM_NULL); }, {"MPI_COMM_NULL"}));
  EXPECT_TRUE(throws_naming([] { mpi_communicator(MPI_COMM_WORLD, std::chrono::seconds(0)); }, {"deadline"}));
}

TEST(MpiTransport, LeavesTheCallersMessagesAlone) {
  Communicator& world = *mpi_world();
  if (world.size() == 1) GTEST_SKIP() << "needs two ranks";
  const int next = (world.rank() + 1) % world.size();
  const int previous = (world.rank() + world.size() - 1) % world.size();
  int callers = -1;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&callers, 1, MPI_INT, previous, 0, MPI_COMM_WORLD, &request);

  int out = 1;
  int in = -1;
  world.exchange({{next, &out, sizeof out}}, {{previous, &in, sizeof in}}, nullptr);
  out = 2;
  MPI_Send(&out, 1, MPI_INT, next, 0, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  EXPECT_EQ(in, 1);
  EXPECT_EQ(callers, 2);
}

TEST(MpiTransport, ChannelsDoNotWaitAndKeepTheirMessagesApart) {
  Communicator& world = *mpi_world();
  if (world.size() != 2) GTEST_SKIP() << "needs two ranks";
  const int own = world.rank();
  const std::unique_ptr<Channel> channels[] = {world.open_channel(), world.open_channel()};
  int out[] = {10, 11, 12};
  int in[] = {0, 0, 0};
  const auto start = [&](int index) {
    channels[index]->start({{1 - own, out + index, sizeof(int)}}, {{1 - own, in + index, sizeof(int)}});
  };
  start(own);
  EXPECT_FALSE(channels[own]->finish(false));
  world.exchange({{1 - own, out + 2, sizeof(int)}}, {{1 - own, in + 2, sizeof(int)}}, nullptr);
  start(1 - own);
  for (const auto& channel : channels) EXPECT_TRUE(channel->finish(true));
  EXPECT_THAT(in, testing::ElementsAre(10, 11, 12));
}

TEST(MpiTransport, ReducesLongArraysInParts) {
  Communicator& world = *mpi_world();
  if (world.size() != 2) GTEST_SKIP() << "two ranks are enough";
  std::vector<std::uint64_t> values((1 << 21) + 1);
  values.front() = 1;
  values.back() = 5 + world.rank();
  world.sum(values.data(), values.size(), nullptr);
  EXPECT_EQ(values.front(), 2);
  EXPECT_EQ(values.back(), 11);
}

// CTest runs it under the label "large": it takes 4 GiB.
TEST(MpiTransport, DISABLED_MovesMoreThan2To31Bytes) {
  Communicator& world = *mpi_world();
  std::vector<std::uint8_t> bytes((std::size_t{1} << 31) + 3);
  const std::size_t marks[] = {0, std::size_t{1} << 30, bytes.size() - 1};
  const Transfer transfer{1 - world.rank(), bytes.data(), bytes.size()};
  if (world.rank() == 0) {
    for (std::uint8_t index = 0; index < 3; ++index) bytes[marks[index]] = index + 1;
    world.exchange({transfer}, {}, nullptr);
  } else {
    world.exchange({}, {transfer}, nullptr);
  }
  for (int index = 0; index < 3; ++index) EXPECT_EQ(bytes[marks[index]], index + 1);
}

}  // namespace
}  // namespace fp8opt::test
