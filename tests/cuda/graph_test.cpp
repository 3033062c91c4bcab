// Steps that are captured in a CUDA graph, and replayed.
#include "tests/cuda/graph.h"

#include <gmock/gmock.h>

#include <cmath>

#include "tests/cuda/twins.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

using Floats = std::vector<float>;

TEST(CudaGraph, ReplaysFollowRatesOverflowsAndGradientViews) {
  Twins twins(small_model());
  const Config config = Config::from_json(R"({
    "fp16": {"enabled": true, "initial_scale_power": 4, "loss_scale_window": 2, "hysteresis": 1},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 3, "total_num_steps": 10}}})");
  FP8Optimizer on_cpu = twins.cpu.optimizer(config);
  FP8Optimizer on_gpu = twins.gpu.optimizer(config);
  const Graph graph([&] {
    on_gpu.step();
    on_gpu.zero_grad();
  });
  EXPECT_EQ(on_gpu.counts().applied, 0);

  for (int step = 1; step <= 9; ++step) {
    SCOPED_TRACE(step);
    twins.write_gradients(step);
    if (step == 3 || step == 4) twins.write_gradient(2, Floats(33, INFINITY));
    for (FP8Optimizer* optimizer : {&on_cpu, &on_gpu}) {
      if (step == 6) optimizer->set_lr(0.03);
      if (step == 8) optimizer->set_grad("bf16", {});
    }
    on_cpu.step();
    graph.replay();
    twins.expect_equal(on_cpu, on_gpu);
    EXPECT_THAT(twins.gpu[0].grad.read(), testing::Each(0));
  }
  EXPECT_EQ(on_gpu.counts().applied, 7);
  EXPECT_EQ(on_gpu.counts().skipped, 2);
  EXPECT_EQ(on_gpu.counts("bf16").updates, 5);
  EXPECT_GT(on_gpu.times().update, 0);
}

TEST(CudaGraph, AGetterIsRefusedAndLeavesTheCaptureWhole) {
  Model model{{.initial = {1}}};
  FP8Optimizer optimizer = model.optimizer(sgd(0.25));
  model[0].grad.write({1});
  const Graph graph([&] {
    optimizer.step();
    EXPECT_TRUE(throws_naming([&] { optimizer.last_step(); }, {"captured"}));
    EXPECT_TRUE(throws_naming([&] { optimizer.read_master("w"); }, {"captured"}));
  });
  graph.replay();
  graph.replay();
  EXPECT_EQ(optimizer.read_master("w"), Floats{0.5});
}

TEST(CudaGraph, ReplaysTakeUpWrittenWeightsAndFollowMovedOnes) {
  Model model{{.initial = {1, 1}, .weight = DType::bf16}};
  FP8Optimizer optimizer = model.optimizer(sgd(0.25));
  model[0].grad.write({1, 1});
  TestArray elsewhere(test_context(), DType::bf16, 2, 0);
  const Parameter moved{"w", {2}, elsewhere.view()};
  const Graph taking([&] {
    optimizer.take_weights(model.parameters());
    EXPECT_TRUE(throws_naming([&] { optimizer.take_weights({moved}); }, {"'w'", "captured"}));
  });
  const Graph stepping([&] { optimizer.step(); });
  model[0].weight.write({5, NAN});
  taking.replay();
  stepping.replay();
  EXPECT_EQ(model[0].weight.read(), (Floats{4.75, 0.75}));

  elsewhere.write({2, 3});
  optimizer.take_weights({moved});
  stepping.replay();
  EXPECT_EQ(elsewhere.read(), (Floats{1.75, 2.75}));
}

TEST(CudaGraph, AFaultMakesLaterReplaysDoNothingUntilItIsThrown) {
  Model model{{.initial = {1}}};
  Config config = sgd(0.25);
  config.loss_scale = {.dynamic = true, .initial = 1, .hysteresis = 1};
  FP8Optimizer optimizer = model.optimizer(config);
  const Graph graph([&] { optimizer.step(); });
  model[0].grad.write({NAN});
  graph.replay();
  model[0].grad.write({1});
  graph.replay();
  detail::CudaStream(test_context()).wait();
  EXPECT_TRUE(throws_naming<LossScaleError>([&] { optimizer.step(); }, {"step 1", "'w'"}));
  EXPECT_EQ(optimizer.read_master("w"), Floats{1});
  graph.replay();
  EXPECT_EQ(optimizer.read_master("w"), Floats{0.75});
}

}  // namespace
}  // namespace fp8opt::test
