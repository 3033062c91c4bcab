// Held and released gradients, and offloaded state, beside the CPU and in graphs.
#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>

#include "tests/cuda/graph.h"
#include "tests/runtime/taken_gradients.h"

namespace fp8opt::test {
namespace {

using Snapshot = std::pair<double, std::vector<Bytes>>;

Snapshot snapshot_of(const Model& model, const FP8Optimizer& optimizer) {
  return {optimizer.last_step().grad_norm, model.snapshot(optimizer, {"m", "v"})};
}

// The third step's gradients are large enough to be clipped against their history.
Snapshot after_steps(const Config& config, int micro_batches, const Context& context) {
  Model model = mixed_model(context);
  FP8Optimizer optimizer = model.optimizer(config);
  for (int step = 1; step <= 3; ++step) {
    for (int micro_batch = 0; micro_batch < micro_batches; ++micro_batch) {
      write_gradients(model, 10 * step + micro_batch, step == 3 ? 5 : 1);
      if (config.gradients != GradientMode::borrowed) take_all(optimizer, model, step);
    }
    optimizer.step();
  }
  return snapshot_of(model, optimizer);
}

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

TEST(CudaOffload, AnyShareGivesTheBitsOfTheCpu) {
  for (const StatePrecision state : kAllStates) {
    Config config{.gradient_clipping = 1, .state = state};
    const Snapshot expected = after_steps(config, 1, {});
    for (const double share : {0.4, 1.0}) {
      config.offload = share;
      EXPECT_TRUE(after_steps(config, 1, test_context()) == expected);
    }
  }
}

TEST(CudaOffload, WholeTensorsGoToTheHostUntilTheShareIsReached) {
  Model model{
      {"a", std::vector<float>(1024)}, {"b", std::vector<float>(1024)}, {"c", std::vector<float>(2048)}};
  const auto summary = [&](double share) {
    return model.optimizer({.state = StatePrecision::fp32, .offload = share}).summary();
  };
  // The weights are their own masters, which leaves two floats for each element.
  EXPECT_THAT(summary(0.25), testing::HasSubstr("8.00 KiB of the state"));
  EXPECT_THAT(summary(0.3), testing::HasSubstr("16.00 KiB of the state"));
  EXPECT_THAT(summary(0), testing::Not(testing::HasSubstr("offloaded")));
}

TEST(CudaOffload, ACheckpointMovesInAndOutOfHostMemory) {
  const std::string path = testing::TempDir() + "offloaded" + std::to_string(getpid());
  Model saved = mixed_model();
  FP8Optimizer saver = saved.optimizer({.state = StatePrecision::compact, .offload = 1});
  write_gradients(saved, 1);
  saver.step();
  saver.save(path);
  Model loaded = mixed_model();
  FP8Optimizer loader = loaded.optimizer({.state = StatePrecision::compact, .offload = 0.5});
  loader.load(path);
  std::filesystem::remove_all(path);
  EXPECT_TRUE(snapshot_of(loaded, loader) == snapshot_of(saved, saver));
}

}  // namespace
}  // namespace fp8opt::test
