// The NCCL transport beside a loop's own graphs, streams and calls, over real NCCL and over the stand-in.
#include <thread>

#include "tests/comm/nccl/nccl_test.h"

namespace fp8opt::test {
namespace {

class NcclBesideTheLoop : public Nccl {
 protected:
  Ring ring{context};
};

RANK_TEST_F(NcclBesideTheLoop, AFailureAndTheDestructionAfterItDoNotWaitForAGraph) {
  ncclComm_t comm = start_comm();
  EXPECT_EQ(ring.pass(comm), ncclSuccess);  // it connects the ranks, which may take long
  ring.received();
  std::optional<Graph> pass(std::in_place, context.stream, [&] { EXPECT_EQ(ring.pass(comm), ncclSuccess); });
  std::shared_ptr<Communicator> communicator = nccl_communicator(comm, std::chrono::milliseconds(100));
  const auto number = make_buffer(std::vector{0}, context);
  const Transfer to_no_rank{rank_count(), number.data(), sizeof(int)};
  const auto send = [&] { communicator->exchange({to_no_rank}, {}, context.stream); };

  const auto fail = [&] { EXPECT_TRUE(throws_naming<CommunicationError>(send, {"invalid argument"})); };
  EXPECT_TRUE(returns_while_alive(pass, fail));
  EXPECT_TRUE(returns_while_alive(pass, [&] { communicator.reset(); }));
}

RANK_TEST_F(NcclBesideTheLoop, TheOwnersCallInProgressIsLeftAlone) {
  ncclComm_t comm = start_comm(Mode::non_blocking);
  std::shared_ptr<Communicator> borrowed = nccl_communicator(comm);
  ring.offer(10);
  EXPECT_EQ(ring.pass(comm), ncclInProgress);
  std::this_thread::sleep_for(std::chrono::milliseconds(200));  // ten rounds of the watchdog
  EXPECT_EQ(settled(comm), ncclSuccess);
  EXPECT_EQ(ring.received(), 10);

  ring.offer(20);
  ring.pass(*borrowed);
  EXPECT_EQ(ring.received(), 20);
  borrowed.reset();
  end_comm(comm);
}

RANK_TEST_F(NcclBesideTheLoop, ThePerThreadStreamIsThatOfTheCaller) {
  context.stream = cudaStreamPerThread;
  Ring own(context);
  own.offer(10);
  own.pass(*context.world);
  EXPECT_EQ(own.received(), 10);

  // On a fast GPU, only a graph is sure to tell the right stream from another.
  const Graph pass(context.stream, [&] { own.pass(*context.world); });
  own.offer(20);
  pass.replay();
  EXPECT_EQ(own.received(), 20);
}

RANK_TEST_F(NcclBesideTheLoop, AStepRunsOnThePerThreadStream) {
  context.stream = cudaStreamPerThread;
  RankModel model(context);
  model.add({"w"}, {}, std::vector<float>(1000, this_rank() == 0 ? static_cast<float>(rank_count()) : 0));
  FP8Optimizer optimizer = model.optimizer(config);
  optimizer.step();
  EXPECT_THAT(model.weight(0), testing::Each(-1));
}

RANK_TEST_F(NcclBesideTheLoop, AGraphReplaysHeldGradientsOnTheirOwnStream) {
  context.bucket_bytes = 1024;
  config.gradients = GradientMode::held;
  RankModel model(context);
  const std::vector<float> gradient(1000, this_rank() == 0 ? static_cast<float>(rank_count()) : 0);
  for (int index = 0; index < 8; ++index) model.add({std::to_string(index)}, {}, gradient);
  FP8Optimizer optimizer = model.optimizer(config);
  const auto step = [&] {
    for (const Parameter& parameter : model.parameters) optimizer.take_grad(parameter.name, parameter.grad);
    optimizer.step();
  };
  step();
  step();
  {
    const Graph graph(context.stream, step);
    graph.replay();
    graph.replay();
    EXPECT_THAT(model.weight(5), testing::Each(-4));
    barrier(*host_world());
  }
  step();
  EXPECT_THAT(model.weight(0), testing::Each(-5));
}

}  // namespace
}  // namespace fp8opt::test
