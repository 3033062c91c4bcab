// Held and released gradients, which hooks take from autograd.
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <future>
#include <optional>

#include "fp8opt/torch.h"
#include "tests/checkpoint/scratch.h"
#include "tests/comm/threads/thread_communicator.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

using enum GradientMode;

// The embedding is also the head, `rare` has a gradient on every third pass, and `fixed` is frozen.
struct TiedNet {
  explicit TiedNet(torch::Dtype dtype) {
    torch::manual_seed(0);
    const torch::Tensor table = torch::randn({80, 64}).to(dtype).requires_grad_();
    parameters.insert("embedding", table);
    parameters.insert("hidden", (torch::randn({64, 64}) / 8).to(dtype).requires_grad_());
    parameters.insert("rare", torch::randn({64}).to(dtype).requires_grad_());
    parameters.insert("fixed", torch::randn({64}).to(dtype));
    parameters.insert("head", table);
  }

  torch::Tensor loss(int pass) const {
    const torch::Tensor tokens = (torch::arange(16) * (pass + 3)).remainder(80);
    torch::Tensor x = torch::embedding(parameters["embedding"], tokens).mm(parameters["hidden"].t());
    x = (x + parameters[pass % 3 == 0 ? "rare" : "fixed"]).tanh();
    return torch::cross_entropy_loss(x.mm(parameters["head"].t()).to(torch::kFloat32), tokens.flip(0));
  }

  NamedTensors parameters;
};

Config taking(GradientMode mode, Config config) {
  config.gradients = mode;
  config.held_dtype = DType::f32;
  return config;
}

// Every step's norm, and the last weights and masters.
std::vector<double> outcome(const Config& config, torch::Dtype dtype, const TorchOptions& options = {}) {
  const TiedNet net(dtype);
  TorchOptimizer optimizer(net.parameters, config, options);
  std::vector<double> values;
  for (int step = 0, pass = 0; step < 7; ++step) {
    for (int i = 0; i < config.batch.accumulation_steps.value_or(1); ++i)
      optimizer.backward(net.loss(pass++));
    EXPECT_EQ(net.parameters["hidden"].grad().defined(), config.gradients == borrowed);
    optimizer.step();
    optimizer.zero_grad();
    values.push_back(optimizer.last_step().grad_norm);
  }
  for (const auto& item : net.parameters) {
    const torch::Tensor weight = item->detach().to(torch::kFloat64);
    values.insert(values.end(), weight.data_ptr<double>(), weight.data_ptr<double>() + weight.numel());
    for (const float value : optimizer.read_master(item.key())) values.push_back(value);
  }
  return values;
}

TEST(TakenByHooks, HeldInFp32AndReleasedGiveTheBitsOfBorrowed) {
  const Config config{.loss_scale = {.initial = 1024}, .state = StatePrecision::compact};
  for (const torch::Dtype dtype : {torch::kFloat32, torch::kBFloat16}) {
    const std::vector<double> expected = outcome(config, dtype);
    EXPECT_TRUE(outcome(taking(held, config), dtype) == expected);
    EXPECT_TRUE(outcome(taking(released, config), dtype) == expected);
  }
}

TEST(TakenByHooks, HeldMicroBatchesAreClippedAsBorrowedOnesUnderEitherOptimizer) {
  const Config config{.gradient_clipping = 0.1, .batch = {.accumulation_steps = 2}};
  const TorchOptions wrapped{[](const NamedTensors& masters) {
    return std::make_shared<torch::optim::RMSprop>(masters.values(), 1e-3);
  }};
  for (const TorchOptions& options : {TorchOptions{}, wrapped}) {
    const std::vector<double> expected = outcome(config, torch::kFloat32, options);
    EXPECT_GT(expected[0], config.gradient_clipping);
    EXPECT_TRUE(outcome(taking(held, config), torch::kFloat32, options) == expected);
  }
}

// Plain SGD at a rate of 1, over two weights that start at 1.
class HookedSgd : public testing::Test {
 protected:
  HookedSgd() {
    parameters_.insert("a", a_);
    parameters_.insert("b", b_);
    config_.optimizer.type = OptimizerType::sgd;
    config_.optimizer.lr = 1;
  }

  TorchOptimizer make(GradientMode mode) const { return {parameters_, taking(mode, config_)}; }
  std::pair<float, float> weights() const { return {a_.mean().item<float>(), b_.mean().item<float>()}; }

  torch::Tensor a_ = torch::ones({2, 3}).requires_grad_();
  torch::Tensor b_ = torch::ones({2, 3}).requires_grad_();
  NamedTensors parameters_;
  Config config_;
};

TEST_F(HookedSgd, PlainBackwardPassesMayReachAnyParameters) {
  TorchOptimizer optimizer = make(held);
  optimizer.step();
  EXPECT_EQ(optimizer.counts("a").updates, 0);
  a_.sum().backward();
  (a_ + 4 * b_).sum().backward();
  optimizer.backward(a_.sum());
  a_.sum().backward();
  optimizer.step();
  EXPECT_EQ(weights(), std::pair(-3.0F, -3.0F));
  EXPECT_EQ(optimizer.gradient_bytes(), 2 * 128 * 4);
}

TEST_F(HookedSgd, AReleasedWeightChangesDuringItsOwnBackwardPassAndOnlyOnce) {
  TorchOptimizer optimizer = make(released);
  optimizer.backward(a_.sum());
  EXPECT_EQ(weights(), std::pair(0.0F, 1.0F));
  EXPECT_TRUE(throws_naming([&] { optimizer.backward(a_.sum()); }, {"'a'", "has had its gradient"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.measure(); }, {"measure()", "released"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.zero_grad(); }, {"zero_grad()", "middle of a step"}));
  optimizer.backward(3 * b_.sum());
  optimizer.step();
  optimizer.backward(a_.sum());
  optimizer.step();
  EXPECT_EQ(weights(), std::pair(-1.0F, -2.0F));
}

// The gradient of b needs the value of a, which has been updated by then.
TEST_F(HookedSgd, AutogradRefusesAReleasedWeightThatThePassStillNeeds) {
  const TorchOptimizer optimizer = make(released);
  const torch::Tensor product = b_ * a_.detach();
  EXPECT_TRUE(throws_naming<c10::Error>([&] { optimizer.backward((product + a_).sum()); }, {"inplace"}));
  EXPECT_EQ(weights().second, 1);
}

TEST_F(HookedSgd, ZeroGradAndAVetoDropWhatIsHeldAndASaveNamesIt) {
  const Scratch scratch;
  config_.batch.accumulation_steps = 1;
  TorchOptimizer optimizer = make(held);
  optimizer.backward(8 * a_.sum());
  EXPECT_TRUE(throws_naming([&] { optimizer.save(scratch / "run"); }, {"middle of a step", "'a'"}));
  optimizer.zero_grad();
  optimizer.backward(8 * b_.sum());
  optimizer.measure();
  optimizer.skip();
  optimizer.backward(a_.sum());
  EXPECT_TRUE(throws_naming([&] { optimizer.backward(b_.sum()); }, {"'b'", "accumulation_steps is 1"}));
  optimizer.step();
  EXPECT_EQ(weights(), std::pair(0.0F, 1.0F));
}

TEST_F(HookedSgd, WeightsThatWereWrittenOrMovedAreTakenUpFirst) {
  for (const torch::Tensor& weight : {a_, b_}) weight.set_data(weight.detach().to(torch::kBFloat16));
  for (const GradientMode mode : {held, released}) {
    TorchOptimizer optimizer = make(mode);
    a_.set_data(torch::full({2, 3}, 5, torch::kBFloat16));
    optimizer.backward(a_.sum());
    b_.detach().fill_(7);
    optimizer.backward(b_.sum());
    optimizer.step();
    EXPECT_EQ(weights(), std::pair(4.0F, 6.0F));
  }
}

TEST_F(HookedSgd, AGradientThatIsSetByHandCountsAndAnUnusableOneIsNamed) {
  for (const GradientMode mode : {held, released}) {
    TorchOptimizer optimizer = make(mode);
    const auto step_with = [&](const torch::Tensor& grad) {
      b_.mutable_grad() = grad;
      optimizer.step();
    };
    const torch::Tensor rows =
        torch::embedding(a_, torch::zeros({1}, torch::kLong), -1, false, /*sparse=*/true);
    EXPECT_TRUE(throws_naming([&] { optimizer.backward(rows.sum()); }, {"'a'", "sparse"}));
    EXPECT_TRUE(throws_naming([&] { step_with(torch::ones({3, 2})); }, {"'b'", "shape [3, 2]"}));
    EXPECT_TRUE(throws_naming([&] { step_with(torch::ones({3, 2}).t()); }, {"'b'", "not contiguous"}));
    step_with(torch::ones({2, 3}));
    EXPECT_FALSE(b_.grad().defined());
  }
  EXPECT_EQ(weights(), std::pair(1.0F, -1.0F));
}

TEST_F(HookedSgd, HooksFollowAMovedOptimizerAndGoWithIt) {
  std::optional<TorchOptimizer> first = make(held);
  std::optional<TorchOptimizer> second = std::move(first);
  first.reset();
  second->backward(a_.sum());
  second->step();
  *second = make(released);
  second->backward(a_.sum());
  EXPECT_EQ(weights().first, -1);
  second.reset();
  a_.sum().backward();
  EXPECT_TRUE(a_.grad().defined());
  EXPECT_EQ(weights().first, -1);
}

TEST_F(HookedSgd, ANewerOptimizerTakesOverAndTheOlderOneSaysSo) {
  for (const GradientMode mode : {borrowed, held}) {
    std::optional<TorchOptimizer> older = make(released);
    TorchOptimizer newer = make(mode);
    EXPECT_TRUE(throws_naming([&] { older->step(); }, {"'a'", "newer optimizer"}));
    older.reset();
    newer.backward(a_.sum());
    newer.step();
    newer.zero_grad();
  }
  EXPECT_EQ(weights().first, -1);
}

TEST_F(HookedSgd, SomebodyElsesHookIsNotReplaced) {
  struct Counter : torch::autograd::PostAccumulateGradHook {
    explicit Counter(int& count) : calls(count) {}
    void operator()(const torch::Tensor& /*weight*/) override { ++calls; }
    int& calls;
  };
  int calls = 0;
  torch::autograd::impl::set_post_acc_grad_hooks(b_, std::make_unique<Counter>(calls));
  EXPECT_TRUE(throws_naming([&] { make(held); }, {"'b'", "already has a hook"}));
  make(borrowed).backward((a_ + b_).sum());
  EXPECT_EQ(calls, 1);
  EXPECT_TRUE(a_.grad().defined());
}

// Rank 1 never reaches the tied weight, and its second pass reaches no parameter at all.
TEST_F(HookedSgd, RanksWhosePassesReachOtherParametersStillAverage) {
  const auto communicators = thread_communicators(2);
  const auto train = [&](int rank) {
    const torch::Tensor tied = torch::zeros({300}).requires_grad_();
    const torch::Tensor own = torch::zeros({300}).requires_grad_();
    NamedTensors parameters;
    for (const char* name : {"embedding", "head"}) parameters.insert(name, tied);
    parameters.insert("own", own);
    Config config = taking(held, config_);
    config.zero_stage = 2;
    TorchOptions options;
    options.context = {.threads = 1, .data_parallel = communicators[rank], .reduce_gradients = true};
    TorchOptimizer optimizer(parameters, config, options);
    for (int step = 0; step < 2; ++step) {
      optimizer.backward(rank == 0 ? 2 * tied.sum() : 8 * own.sum());
      optimizer.backward(rank == 0 ? 4 * (tied + own).sum() : torch::zeros({}).requires_grad_());
      optimizer.step();
    }
    return std::pair(tied.mean().item<float>(), own.mean().item<float>());
  };
  auto other = std::async(std::launch::async, train, 1);
  EXPECT_EQ(train(0), std::pair(-6.0F, -12.0F));
  EXPECT_EQ(other.get(), std::pair(-6.0F, -12.0F));
}

}  // namespace
}  // namespace fp8opt::test
