// Held and released gradients, beside the CPU and in graphs.
#include <gmock/gmock.h>

#include <cmath>

#include "tests/cuda/graph.h"
#include "tests/cuda/snapshot.h"
#include "tests/runtime/taken_gradients.h"

namespace fp8opt::test {
namespace {

TEST(CudaGradients, HeldOnesGiveTheBitsOfTheCpuInEveryFormat) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::e4m3}) {
    const Config config = holding(dtype, {.gradient_clipping = 1, .state = StatePrecision::compact});
    EXPECT_TRUE(after_steps(config, 2, test_context()) == after_steps(config, 2, {}));
  }
}

TEST(CudaGradients, ALongOneWithATailIsHeldAsOnTheCpu) {
  constexpr std::int64_t kSize = (1 << 20) + 300;
  const auto run = [&](const Context& context) {
    Model model({{.initial = std::vector<float>(kSize), .grad = DType::bf16}}, context);
    FP8Optimizer optimizer = model.optimizer(holding(DType::e4m3, sgd(1)));
    model[0].grad.write(gaussian(kSize, 1));
    take(optimizer, model[0]);
    take(optimizer, model[0]);
    optimizer.step();
    return optimizer.read_master("w");
  };
  EXPECT_TRUE(run(test_context()) == run({}));
}

TEST(CudaGradients, ReleasedOnesAreClippedWithTheBitsOfTheCpu) {
  Config config = releasing({.state = StatePrecision::compact});
  config.tensor_clipping = 1.5;
  EXPECT_TRUE(after_steps(config, 1, test_context()) == after_steps(config, 1, {}));
}

TEST(CudaGradients, ReplaysOfOneBackwardPassAddUp) {
  const Config config = holding(DType::e4m3, {.gradient_clipping = 1});
  Model model = mixed_model();
  FP8Optimizer optimizer = model.optimizer(config);
  const Graph backward([&] { take_all(optimizer, model); });
  for (int step = 1; step <= 3; ++step) {
    for (int micro_batch = 0; micro_batch < 2; ++micro_batch) {
      write_gradients(model, 10 * step + micro_batch, step == 3 ? 5 : 1);
      backward.replay();
    }
    optimizer.step();
  }
  EXPECT_TRUE(snapshot_of(model, optimizer) == after_steps(config, 2, {}));
}

TEST(CudaGradients, AWholeStepReplaysWithReleasedGradientsAndOffloadedState) {
  Config config = releasing();
  config.tensor_clipping = 1.5;
  config.offload = 1;
  Model model = mixed_model();
  FP8Optimizer optimizer = model.optimizer(config);
  const Graph whole([&] {
    take_all(optimizer, model);
    optimizer.step();
  });
  for (int step = 1; step <= 3; ++step) {
    write_gradients(model, 10 * step, step == 3 ? 5 : 1);
    whole.replay();
  }
  EXPECT_TRUE(snapshot_of(model, optimizer) == after_steps(config, 1, {}));
}

// The host learns of the first step's fault only when the next has begun.
TEST(CudaGradients, ALateFaultLeavesNoStepOpen) {
  for (Config config : {holding(DType::f32, sgd(1)), releasing(sgd(1))}) {
    config.loss_scale = {.dynamic = true, .hysteresis = 1};
    Model model{{.initial = {0}}};
    FP8Optimizer optimizer = model.optimizer(config);
    model[0].grad.write({NAN});
    const Graph overflowing([&] {
      take(optimizer, model[0]);
      optimizer.step();
    });
    overflowing.replay();
    model[0].grad.write({1});
    EXPECT_EQ(model[0].weight.read()[0], 0);  // waits
    take(optimizer, model[0]);
    EXPECT_THROW(optimizer.step(), LossScaleError);

    optimizer.set_loss_scale(2);
    take(optimizer, model[0]);
    optimizer.step();
    EXPECT_EQ(model[0].weight.read()[0], -0.5);
    EXPECT_EQ(optimizer.counts().applied, 1);
  }
}

TEST(CudaGradients, AFaultThatAGetterThrowsLetsAReleasedStepBeginAgain) {
  Config config = releasing(sgd(1));
  config.loss_scale = {.dynamic = true, .hysteresis = 1};
  Model model{{.initial = {0}}};
  FP8Optimizer optimizer = model.optimizer(config);
  model[0].grad.write({NAN});
  const Graph overflowing([&] {
    take(optimizer, model[0]);
    optimizer.step();
    take(optimizer, model[0]);
    EXPECT_THROW(take(optimizer, model[0]), ArgumentError);
  });
  overflowing.replay();
  EXPECT_THROW(optimizer.loss_scale(), LossScaleError);
  model[0].grad.write({1});
  take(optimizer, model[0]);
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().grad_norm, 1);
  EXPECT_EQ(model[0].weight.read()[0], -1);
}

}  // namespace
}  // namespace fp8opt::test
