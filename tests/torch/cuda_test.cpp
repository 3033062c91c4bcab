// The adapter on a GPU: its results, its order among streams, and graphs.
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#include <gtest/gtest.h>
#include <torch/optim/adamw.h>

#include <iostream>

#include "fp8opt/torch.h"

namespace fp8opt::test {
namespace {

constexpr double kRate = 1e-3;
constexpr double kDecay = 0.1;

torch::Tensor waves(std::int64_t rows, std::int64_t cols, double frequency) {
  const auto options = torch::dtype(torch::kFloat32).device(torch::kCUDA);
  return (torch::arange(rows * cols, options) * frequency).sin().reshape({rows, cols});
}

torch::Tensor batch(int step) { return waves(16, 200, 0.3 + 0.01 * step); }

// Its sums have a fixed order and use no cuBLAS, so that it gives the same bits on any stream and in a graph.
struct Net {
  explicit Net(torch::Dtype dtype = torch::kFloat32) {
    parameters.insert("up", (waves(48, 200, 0.7) / 8).to(dtype).requires_grad_());
    parameters.insert("down", (waves(1, 48, 1.1) / 8).to(dtype).requires_grad_());
  }

  torch::Tensor loss(const torch::Tensor& x) const {
    const torch::Tensor hidden = (x.unsqueeze(1) * parameters["up"]).sum(2).tanh();
    return ((hidden * parameters["down"]).sum(1) - x.select(1, 0)).square().mean();
  }

  torch::Tensor weights() const {
    return torch::cat({parameters["up"].detach().flatten(), parameters["down"].detach().flatten()})
        .to(torch::kFloat64)
        .cpu();
  }

  NamedTensors parameters;
};

Config adamw(StatePrecision state, GradientMode gradients = GradientMode::borrowed) {
  Config config;
  config.gradients = gradients;
  config.held_dtype = DType::f32;
  config.optimizer.lr = kRate;
  config.optimizer.weight_decay = kDecay;
  config.loss_scale.initial = 1024;
  config.state = state;
  return config;
}

std::shared_ptr<torch::optim::Optimizer> torch_adamw(const NamedTensors& tensors) {
  return std::make_shared<torch::optim::AdamW>(tensors.values(),
                                               torch::optim::AdamWOptions(kRate).weight_decay(kDecay));
}

// Keeps the current stream busy for milliseconds, so that work which fails to wait for it runs too early.
void hold_up_stream() {
  const torch::Tensor large = torch::ones({1 << 26}, torch::kCUDA);
  for (int pass = 0; pass < 50; ++pass) large.sin_();
}

// A bf16 model with the default state. The optimizer is made on the legacy default stream.
struct Training {
  explicit Training(GradientMode gradients = GradientMode::borrowed)
      : optimizer(net.parameters, adamw(StatePrecision::fp8, gradients)) {}

  void step(const torch::Tensor& x) {
    optimizer.backward(net.loss(x));
    optimizer.step();
    optimizer.zero_grad();
  }

  Net net{torch::kBFloat16};
  TorchOptimizer optimizer;
};

class OnCuda : public testing::Test {
 protected:
  void SetUp() override {
    if (c10::cuda::device_count() == 0) GTEST_SKIP() << "libtorch finds no GPU";
  }

  static void capture(at::cuda::CUDAGraph& graph, const std::function<void()>& work) {
    c10::cuda::device_synchronize();
    const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
    graph.capture_begin();
    EXPECT_NO_THROW(work());
    graph.capture_end();
  }

  static void expect_same(const Training& actual, const Training& expected) {
    EXPECT_EQ(actual.optimizer.counts().applied, expected.optimizer.counts().applied);
    EXPECT_EQ(actual.optimizer.last_step().grad_norm, expected.optimizer.last_step().grad_norm);
    EXPECT_TRUE(actual.optimizer.read_master("up") == expected.optimizer.read_master("up"));
    EXPECT_EQ((actual.net.weights() - expected.net.weights()).abs().max().item<double>(), 0);
  }
};

TEST_F(OnCuda, FollowsTorchAdamW) {
  constexpr int kSteps = 100;
  const Net plain;
  const torch::Tensor start = plain.weights();
  const auto reference = torch_adamw(plain.parameters);
  for (int step = 0; step < kSteps; ++step) {
    plain.loss(batch(step)).backward();
    reference->step();
    reference->zero_grad();
  }
  const torch::Tensor expected = plain.weights();

  for (const bool wrapped : {false, true}) {
    const Net net;
    TorchOptimizer optimizer(net.parameters, adamw(StatePrecision::fp32),
                             wrapped ? TorchOptions{torch_adamw} : TorchOptions{});
    for (int step = 0; step < kSteps; ++step) {
      optimizer.backward(net.loss(batch(step)));
      optimizer.step();
      optimizer.zero_grad();
    }
    const auto error = ((net.weights() - expected).norm() / (expected - start).norm()).item<double>();
    std::cout << (wrapped ? "wrapped" : "fused") << " displacement error " << error << '\n';
    EXPECT_LT(error, 1e-4);
  }
}

TEST_F(OnCuda, TheConstructorWaitsForTheWeights) {
  const Net net;
  hold_up_stream();
  net.parameters["down"].detach().fill_(3);
  const TorchOptimizer optimizer(net.parameters, adamw(StatePrecision::fp32));
  EXPECT_EQ(optimizer.read_master("down"), std::vector<float>(48, 3));
}

TEST_F(OnCuda, StepsFromASideStream) {
  Training expected;
  Training actual;
  for (int step = 0; step < 5; ++step) expected.step(batch(step));
  c10::cuda::device_synchronize();

  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  for (int step = 0; step < 5; ++step) {
    hold_up_stream();
    actual.step(batch(step));
  }
  expect_same(actual, expected);
}

TEST_F(OnCuda, ReplaysOfACapturedStepMatchPlainSteps) {
  Training expected;
  Training actual;
  const torch::Tensor x = batch(0);
  expected.step(x);
  actual.step(x);
  at::cuda::CUDAGraph graph;
  capture(graph, [&] { actual.step(x); });
  EXPECT_EQ(actual.optimizer.counts().applied, 1);

  for (int step = 1; step < 8; ++step) {
    x.copy_(batch(step));
    expected.optimizer.set_lr(kRate * step);
    expected.step(x);
    actual.optimizer.set_lr(kRate * step);
    hold_up_stream();
    graph.replay();
  }
  expect_same(actual, expected);
}

// The graph's gradients lie in a pool of its own, and the plain steps' elsewhere.
TEST_F(OnCuda, ReplaysAndPlainStepsTakeTurns) {
  Training expected;
  Training actual;
  const torch::Tensor x = batch(0);
  for (int step = 0; step < 9; ++step) expected.step(batch(step));
  actual.step(x);
  at::cuda::CUDAGraph graph;
  capture(graph, [&] { actual.step(x); });
  for (int step = 1; step < 9; ++step) {
    x.copy_(batch(step));
    if (step % 2 == 0) {
      graph.replay();
    } else {
      actual.step(x);
    }
  }
  expect_same(actual, expected);
}

TEST_F(OnCuda, ARefusedGetterLeavesTheCaptureWhole) {
  Training training;
  const torch::Tensor x = batch(0);
  training.step(x);
  at::cuda::CUDAGraph graph;
  capture(graph, [&] {
    training.optimizer.set_lr(0.25);
    training.step(x);
    EXPECT_THROW(training.optimizer.last_step(), ArgumentError);
  });
  EXPECT_FLOAT_EQ(training.optimizer.lr(), kRate);
  graph.replay();
  EXPECT_EQ(training.optimizer.last_step().lr, 0.25);
}

// Hooks run on autograd's own thread, and each gradient is freed as soon as its hook returns.
class OnCudaWithHooks : public OnCuda, public testing::WithParamInterface<GradientMode> {};
INSTANTIATE_TEST_SUITE_P(HeldAndReleased, OnCudaWithHooks,
                         testing::Values(GradientMode::held, GradientMode::released));

TEST_P(OnCudaWithHooks, GiveTheBitsOfBorrowedOnAnyStream) {
  Training expected;
  Training actual(GetParam());
  for (int step = 0; step < 6; ++step) expected.step(batch(step));
  const auto held_up_step = [&](int step) {
    const torch::Tensor loss = actual.net.loss(batch(step));
    hold_up_stream();
    actual.optimizer.backward(loss);
    EXPECT_FALSE(actual.net.parameters["up"].grad().defined());
    actual.optimizer.step();
  };
  for (int step = 0; step < 3; ++step) held_up_step(step);
  c10::cuda::device_synchronize();

  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  for (int step = 3; step < 6; ++step) held_up_step(step);
  expect_same(actual, expected);
}

TEST_P(OnCudaWithHooks, JoinTheCaptureOfAStep) {
  Training expected;
  Training actual(GetParam());
  const torch::Tensor x = batch(0);
  for (int step = 0; step < 7; ++step) expected.step(batch(step));
  actual.step(x);
  at::cuda::CUDAGraph graph;
  capture(graph, [&] { actual.step(x); });
  EXPECT_EQ(actual.optimizer.counts().applied, 1);
  for (int step = 1; step < 7; ++step) {
    x.copy_(batch(step));
    if (step == 4) {
      actual.step(x);
    } else {
      graph.replay();
    }
  }
  expect_same(actual, expected);
}

}  // namespace
}  // namespace fp8opt::test
