// What a step asks of the CUDA runtime, as the emulation counts it.
#include <gtest/gtest.h>

#include <cmath>

#include "fp8opt/fp8opt.h"
#include "optimizer/state_layout.h"
#include "tests/emulation/emulation.h"
#include "tests/support/model.h"
#include "tools/bench/gpu/state_bits.h"
#include "tools/bench/workload.h"

namespace fp8opt::test {
namespace {

using emulation::Counters;
using emulation::take_counters;

void expect_no_waits_or_allocations(const Counters& counters) {
  EXPECT_EQ(counters.waits, 0);
  EXPECT_EQ(counters.allocations, 0);
  EXPECT_EQ(counters.default_stream_uses, 0);
}

// Tensors of 4 elements, each with a gradient of ones.
class Vectors {
 public:
  explicit Vectors(int count)
      : weights_(make_buffer(std::vector<float>(4 * count))),
        grads_(make_buffer(std::vector<float>(4 * count, 1))) {}

  std::vector<Parameter> parameters() const {
    std::vector<Parameter> all;
    for (std::size_t start = 0; start < weights_.size(); start += 4) {
      all.push_back({.name = std::to_string(start / 4),
                     .shape = {4},
                     .weight = {weights_.data() + start, DType::f32},
                     .grad = {grads_.data() + start, DType::f32}});
    }
    return all;
  }

 private:
  detail::Buffer<float> weights_;
  detail::Buffer<float> grads_;
};

TEST(CudaCounts, AStepIsTheSameLaunchesFor10And10000TensorsAndNeverWaitsOrAllocates) {
  for (const int count : {10, 10000}) {
    const Vectors vectors(count);
    FP8Optimizer optimizer(vectors.parameters(), {.gradient_clipping = 1}, test_context());
    take_counters();
    optimizer.step();
    const Counters counters = take_counters();
    EXPECT_EQ(counters.launches, 7) << count;
    expect_no_waits_or_allocations(counters);
    EXPECT_DOUBLE_EQ(optimizer.last_step().grad_norm, std::sqrt(4.0 * count));
    EXPECT_LT(optimizer.read_master(std::to_string(count - 1))[3], 0);
    EXPECT_GT(take_counters().waits, 0);
  }
}

// The straight loops give the bits of the general one, so only these tests notice when they go unused.
bool steps_straight(FP8Optimizer& optimizer) {
  optimizer.last_step();
  take_counters();
  optimizer.step();
  EXPECT_FALSE(optimizer.last_step().skipped);
  return take_counters().general_loops == 0;
}

void expect_straight_loops(const Config& config, const std::vector<DType>& weights) {
  for (const DType weight : weights) {
    for (const DType grad : {DType::bf16, DType::f16, DType::f32, DType::e4m3, DType::e5m2}) {
      Model model({{.initial = gaussian(4096, 1), .weight = weight, .grad = grad}});
      model.make_slices_of_matrices();
      FP8Optimizer optimizer = model.optimizer(config);
      EXPECT_TRUE(steps_straight(optimizer)) << detail::name_of(config.state) << ", "
                                             << detail::name_of(weight) << ", " << detail::name_of(grad);
    }
  }
}

TEST(CudaCounts, AdamWHasAStraightLoopForEachStateAndCommonFormat) {
  for (const StatePrecision state : {StatePrecision::fp32, StatePrecision::fp8}) {
    expect_straight_loops({.state = state}, {DType::bf16, DType::f16, DType::e4m3, DType::f32});
  }
  for (const StatePrecision state : {StatePrecision::lean, StatePrecision::minimal}) {
    expect_straight_loops({.state = state}, {DType::bf16, DType::e4m3});
  }
  expect_straight_loops({.state = StatePrecision::compact}, {DType::bf16, DType::e4m3, DType::f32});
}

TEST(CudaCounts, LionAndSgdWithMomentumHaveStraightLoopsInTheDefaultState) {
  for (const OptimizerType type : {OptimizerType::lion, OptimizerType::sgd}) {
    Config config;
    config.optimizer.type = type;
    if (type == OptimizerType::sgd) config.optimizer.momentum = 0.9;
    expect_straight_loops(config, {DType::bf16, DType::f16, DType::e4m3, DType::f32});
  }
}

TEST(CudaCounts, AWeightThatIsCastLaterLeavesItsMasterToAStraightLoop) {
  for (const StatePrecision state : {StatePrecision::fp8, StatePrecision::compact}) {
    for (const Scaling scaling : {Scaling::tensor, Scaling::block_128x128}) {
      const tools::Workload workload({{.shape = {128, 128}, .weight = DType::e4m3, .scaling = scaling}},
                                     test_context(), tools::kGpuWorkload);
      FP8Optimizer optimizer(workload.parameters(), {.state = state}, test_context());
      EXPECT_TRUE(steps_straight(optimizer)) << detail::name_of(state) << ", " << detail::name_of(scaling);
    }
  }
}

TEST(CudaCounts, TheLoopFollowsTheGradientFromStepToStep) {
  Model model({{.initial = gaussian(4096, 1), .weight = DType::e4m3, .grad = DType::bf16}});
  FP8Optimizer optimizer = model.optimizer({});
  const TestArray misaligned(test_context(), DType::f32, 4096, 1);
  optimizer.set_grad("w", misaligned.view());
  EXPECT_FALSE(steps_straight(optimizer));
  optimizer.set_grad("w", model[0].grad.view());
  EXPECT_TRUE(steps_straight(optimizer));
}

TEST(CudaCounts, TakingAGradientNeverWaitsOrAllocates) {
  const Vectors vectors(1);
  for (const auto& [mode, launches] : {std::pair{GradientMode::held, 1}, {GradientMode::released, 4}}) {
    FP8Optimizer optimizer(vectors.parameters(), {.gradients = mode}, test_context());
    take_counters();
    optimizer.take_grad("0", vectors.parameters()[0].grad);
    const Counters taking = take_counters();
    EXPECT_EQ(taking.launches, launches);
    expect_no_waits_or_allocations(taking);
    optimizer.step();
    expect_no_waits_or_allocations(take_counters());
  }
}

TEST(CudaCounts, HeldSumsTakeTheStraightLoops) {
  Model model({{.initial = gaussian(4096, 1), .weight = DType::bf16}});
  for (const DType held : {DType::f32, DType::bf16, DType::f16, DType::e4m3}) {
    FP8Optimizer optimizer = model.optimizer({.gradients = GradientMode::held, .held_dtype = held});
    optimizer.take_grad("w", model[0].grad.view());
    EXPECT_TRUE(steps_straight(optimizer)) << detail::name_of(held);
  }
}

TEST(CudaCounts, SettersAreQueued) {
  const Vectors vectors(2);
  FP8Optimizer optimizer(vectors.parameters(), {.groups = {{.name = "bias"}}}, test_context());
  take_counters();
  optimizer.set_grad("0", vectors.parameters()[1].grad);
  optimizer.set_lr(0.1);
  optimizer.set_lr("bias", 0.2);
  optimizer.set_loss_scale(8);
  optimizer.override_loss_scale(4);
  optimizer.loss_scale_pointer();
  optimizer.measure();
  optimizer.skip();
  optimizer.zero_grad();
  expect_no_waits_or_allocations(take_counters());
}

TEST(CudaCounts, TakingUpAWeightCostsTheSameBeside10And1000Others) {
  std::vector<Counters> costs;
  for (const int count : {10, 1000}) {
    const Vectors vectors(count);
    std::vector<Parameter> parameters = vectors.parameters();
    parameters[0].weight.dtype = DType::bf16;
    FP8Optimizer optimizer(parameters, {}, test_context());
    take_counters();
    optimizer.take_weights({});
    const Counters of_none = take_counters();
    EXPECT_EQ(of_none.launches + of_none.waits, 0);
    optimizer.take_weights({parameters[0]});
    costs.push_back(take_counters());
    EXPECT_EQ(costs.back().allocations, 0);
  }
  EXPECT_EQ(costs[1].launches, costs[0].launches);
  EXPECT_EQ(costs[1].waits, 1);
}

TEST(CudaCounts, NothingUsesTheDefaultStream) {
  take_counters();
  {
    const Vectors vectors(2);
    FP8Optimizer optimizer(vectors.parameters(), {}, test_context());
    optimizer.step();
    optimizer.refresh_masters();
    optimizer.summary();
  }
  EXPECT_EQ(take_counters().default_stream_uses, 0);
}

}  // namespace
}  // namespace fp8opt::test
