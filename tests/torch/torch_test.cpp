#include "fp8opt/torch.h"

#include <gtest/gtest.h>
#include <torch/torch.h>

#include <atomic>

#include "tests/checkpoint/scratch.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;

constexpr double kRate = 1e-3;
constexpr double kDecay = 0.1;
constexpr double kClip = 2;

struct Net : nn::Module {
  explicit Net(std::uint64_t seed = 0) {
    torch::manual_seed(seed);
    up = register_module("up", nn::Linear(nn::LinearOptions(64, 80).bias(false)));
    norm = register_module("norm", nn::BatchNorm1d(80));
    down = register_module("down", nn::Linear(80, 1));
    rare = register_parameter("rare", torch::randn({1}));
  }

  // `rare` has a gradient on every third step only.
  torch::Tensor loss(int step) {
    torch::manual_seed(100 + step);
    const torch::Tensor x = torch::randn({16, 64});
    const torch::Tensor y = down(torch::tanh(norm(up(x))));
    return torch::mse_loss(step % 3 == 0 ? y + rare : y, x.slice(1, 0, 1) * (step % 2 == 0 ? 0.1 : 1));
  }

  nn::Linear up{nullptr};
  nn::BatchNorm1d norm{nullptr};
  nn::Linear down{nullptr};
  torch::Tensor rare;
};

Config adamw(StatePrecision state) {
  Config config;
  config.optimizer.lr = kRate;
  config.optimizer.weight_decay = kDecay;
  config.gradient_clipping = kClip;
  config.loss_scale.initial = 1024;
  config.state = state;
  return config;
}

std::shared_ptr<optim::Optimizer> torch_adamw(const NamedTensors& tensors) {
  return std::make_shared<optim::AdamW>(tensors.values(), optim::AdamWOptions(kRate).weight_decay(kDecay));
}

void run_steps(Net& net, TorchOptimizer& optimizer, int first, int last) {
  for (int step = first; step < last; ++step) {
    optimizer.backward(net.loss(step));
    optimizer.step();
    optimizer.zero_grad();
  }
}

torch::Tensor flat(const std::vector<torch::Tensor>& tensors) {
  std::vector<torch::Tensor> parts;
  parts.reserve(tensors.size());
  for (const torch::Tensor& tensor : tensors) parts.push_back(tensor.detach().flatten().to(torch::kFloat64));
  return torch::cat(parts);
}

bool same(const Net& a, const Net& b) {
  return flat(a.parameters()).equal(flat(b.parameters())) && flat(a.buffers()).equal(flat(b.buffers()));
}

torch::Tensor leaf(float value, torch::Dtype dtype = torch::kFloat32) {
  return torch::full({2, 3}, value, dtype).requires_grad_();
}

Config sgd(double lr) {
  Config config;
  config.optimizer.type = OptimizerType::sgd;
  config.optimizer.lr = lr;
  return config;
}

// With the fused AdamW, and with libtorch's over the masters.
class EitherOptimizer : public testing::TestWithParam<bool> {
 protected:
  static TorchOptions options() { return GetParam() ? TorchOptions{torch_adamw} : TorchOptions{}; }
};
INSTANTIATE_TEST_SUITE_P(Wrapped, EitherOptimizer, testing::Bool());

TEST_P(EitherOptimizer, FollowsTorchAdamW) {
  constexpr int kSteps = 200;
  Net plain;
  const torch::Tensor start = flat(plain.parameters());
  const auto reference = torch_adamw(plain.named_parameters());
  int clipped = 0;
  for (int step = 0; step < kSteps; ++step) {
    plain.loss(step).backward();
    clipped += nn::utils::clip_grad_norm_(plain.parameters(), kClip) > kClip ? 1 : 0;
    reference->step();
    reference->zero_grad();
  }
  ASSERT_GT(clipped, 0);
  ASSERT_LT(clipped, kSteps);

  Net net;
  TorchOptimizer optimizer(net, adamw(StatePrecision::fp32), options());
  run_steps(net, optimizer, 0, kSteps);
  const torch::Tensor expected = flat(plain.parameters());
  const auto error = ((flat(net.parameters()) - expected).norm() / (expected - start).norm()).item<double>();
  std::cout << "displacement error " << error << '\n';
  EXPECT_LT(error, 1e-4);
  EXPECT_EQ(optimizer.counts("rare").updates, (kSteps + 2) / 3);
}

TEST_P(EitherOptimizer, ResumesExactlyWithBuffersAndOwnBytes) {
  const Scratch scratch;
  Net unbroken;
  TorchOptimizer first(unbroken, adamw(StatePrecision::fp8), options());
  run_steps(unbroken, first, 1, 3);  // `rare` has no state yet
  first.save(scratch / "run", {.user_data = "user", .rank_data = "rank"});
  run_steps(unbroken, first, 3, 8);

  Net resumed(1);
  TorchOptimizer second(resumed, adamw(StatePrecision::fp8), options());
  run_steps(resumed, second, 0, 1);
  const LoadReport report = second.load(scratch / "run");
  EXPECT_EQ(report.user_data, "user");
  EXPECT_EQ(report.rank_data, std::vector<std::string>{"rank"});
  EXPECT_EQ(resumed.norm->num_batches_tracked.item<std::int64_t>(), 2);
  run_steps(resumed, second, 3, 8);
  EXPECT_TRUE(same(resumed, unbroken));
}

TEST(TorchOptimizer, ResumesTheCompactStateExactly) {
  const Scratch scratch;
  const auto train = [](nn::Linear& layer, TorchOptimizer& optimizer, int step) {
    torch::manual_seed(step);
    optimizer.backward(layer(torch::randn({4, 64}, torch::kBFloat16)).square().mean());
    optimizer.step();
    optimizer.zero_grad();
  };
  nn::Linear unbroken(nn::LinearOptions(64, 80).bias(false));
  nn::Linear resumed(unbroken->options);
  unbroken->to(torch::kBFloat16);
  resumed->to(torch::kBFloat16);
  TorchOptimizer first(*unbroken, adamw(StatePrecision::compact));
  TorchOptimizer second(*resumed, adamw(StatePrecision::compact));
  EXPECT_EQ(first.state_bytes(), 3 * 64 * 80 + 2 * 40);
  train(unbroken, first, 0);
  first.save(scratch / "run");
  second.load(scratch / "run");
  for (int step = 1; step < 4; ++step) {
    train(unbroken, first, step);
    train(resumed, second, step);
  }
  EXPECT_TRUE(resumed->weight.equal(unbroken->weight));
  EXPECT_EQ(second.read_master("weight"), first.read_master("weight"));
}

TEST_P(EitherOptimizer, AnotherBufferIsRefusedBeforeAnythingChanges) {
  const Scratch scratch;
  Net saved;
  TorchOptimizer(saved, adamw(StatePrecision::fp8), options()).save(scratch / "run");

  Net net(1);
  NamedTensors buffers = net.named_buffers();
  buffers["norm.running_mean"] = torch::zeros({7});
  TorchOptimizer optimizer(net.named_parameters(), adamw(StatePrecision::fp8), options(), buffers);
  EXPECT_TRUE(
      throws_naming<CheckpointError>([&] { optimizer.load(scratch / "run"); }, {"norm.running_mean"}));
  EXPECT_TRUE(same(net, Net(1)));

  buffers["norm.running_mean"].resize_({9});
  EXPECT_TRUE(
      throws_naming([&] { optimizer.save(scratch / "run"); }, {"norm.running_mean", "become Float[9]"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.load(scratch / "run"); }, {"become Float[9]"}));
}

TEST_P(EitherOptimizer, ASecondStageStartsItsOwnRateAndSchedule) {
  const Scratch scratch;
  const torch::Tensor weight = leaf(0);
  const auto make = [&](double lr) {
    Config config = sgd(lr);
    config.schedule = {.type = ScheduleType::warmup, .linear_warmup = true, .warmup_steps = 2};
    const auto own = [lr](const NamedTensors& masters) {
      return std::make_shared<optim::SGD>(masters.values(), lr);
    };
    return TorchOptimizer({{"w", weight}}, config, GetParam() ? TorchOptions{own} : TorchOptions{});
  };
  weight.mutable_grad() = torch::ones({2, 3});
  TorchOptimizer first = make(1);
  for (int step = 0; step < 4; ++step) first.step();  // at 0, 0, 1/2 and all of the rate
  first.save(scratch / "run");
  TorchOptimizer second = make(0.25);
  second.load(scratch / "run", {.stage = 2});
  for (int step = 0; step < 4; ++step) second.step();
  EXPECT_EQ(weight.max().item<float>(), -1.5 * 1.25);
}

TEST(TorchOptimizer, LoadsAnExpandedBuffer) {
  const Scratch scratch;
  const torch::Tensor row = torch::arange(3);
  TorchOptimizer optimizer({{"w", leaf(0)}}, sgd(1), {}, {{"positions", row.expand({2, 3})}});
  optimizer.save(scratch / "run");
  row.zero_();
  optimizer.load(scratch / "run");
  EXPECT_TRUE(row.equal(torch::arange(3)));
}

TEST(TorchOptimizer, AWrappedOptimizersStateGoesByItsGivenName) {
  const Scratch scratch;
  struct Renamed : optim::AdamW {
    using optim::AdamW::AdamW;
  };
  TorchOptimizer({{"w", leaf(1)}}, {}, {torch_adamw}).save(scratch / "run");
  TorchOptions options{
      [](const NamedTensors& masters) { return std::make_shared<Renamed>(masters.values()); }};
  const torch::Tensor weight = leaf(0);
  const auto load = [&] { TorchOptimizer({{"w", weight}}, {}, options).load(scratch / "run"); };
  EXPECT_TRUE(throws_naming<CheckpointError>(load, {"torch::optim::AdamW", "Renamed"}));
  options.optimizer_name = "torch::optim::AdamW";
  load();
  EXPECT_EQ(weight.min().item<float>(), 1);
}

TEST(TorchOptimizer, AccumulatesTheMeanOfScaledGradients) {
  const torch::Tensor weight = leaf(1, torch::kBFloat16);
  Config config = sgd(0.25);
  config.loss_scale.initial = 128;
  config.batch.accumulation_steps = 2;
  TorchOptimizer optimizer({{"w", weight}}, config);
  optimizer.backward(weight.sum());
  optimizer.backward(3 * weight.sum());
  EXPECT_EQ(weight.grad().max().item<float>(), 256);
  optimizer.step();
  EXPECT_EQ(weight.max().item<float>(), 0.5);
}

TEST(TorchOptimizer, SkipsAnFp16OverflowAndLowersTheScale) {
  const torch::Tensor weight = leaf(1, torch::kFloat16);
  Config config = sgd(0.25);
  config.loss_scale = {.dynamic = true, .initial = 65536, .hysteresis = 1};
  TorchOptimizer optimizer({{"w", weight}}, config);
  for (const float expected : {1.0F, 0.75F}) {
    optimizer.backward(weight.sum());
    optimizer.step();
    optimizer.zero_grad();
    EXPECT_EQ(weight.min().item<float>(), expected);
  }
  EXPECT_EQ(optimizer.history()[0].overflow_parameter, "w");
  EXPECT_EQ(optimizer.loss_scale(), 32768);
}

TEST(TorchOptimizer, FollowsAGradientThatMovesOrGoes) {
  const torch::Tensor weight = leaf(0);
  TorchOptimizer optimizer({{"w", weight}}, sgd(1));
  const std::vector<torch::Tensor> grads{torch::full({2, 3}, 1.0F), torch::full({2, 3}, 2.0F), {}};
  for (const torch::Tensor& grad : grads) {
    weight.mutable_grad() = grad;
    optimizer.step();
  }
  EXPECT_EQ(weight.max().item<float>(), -3);
}

TEST(TorchOptimizer, AppliesTheMeasuredGradientEvenIfItWasDropped) {
  const torch::Tensor weight = leaf(0);
  TorchOptimizer optimizer({{"w", weight}}, sgd(1));
  optimizer.backward(weight.sum());
  optimizer.measure();
  optimizer.zero_grad();
  const torch::Tensor in_its_place = torch::full({2, 3}, 9.0F);
  optimizer.apply();
  EXPECT_TRUE(weight.equal(torch::full({2, 3}, -1.0F)));
}

TEST(TorchOptimizer, UpdatesATiedWeightOnceAndAFrozenOneNever) {
  const torch::Tensor tied = leaf(1);
  const torch::Tensor frozen = torch::ones({2, 3});
  Config config = sgd(0.5);
  config.optimizer.weight_decay = 0.5;
  TorchOptimizer optimizer({{"embed", tied}, {"head", tied}, {"frozen", frozen}}, config);
  optimizer.backward((tied * frozen).sum());
  optimizer.step();
  EXPECT_EQ(tied.max().item<float>(), 0.25);
  EXPECT_EQ(frozen.min().item<float>(), 1);
  EXPECT_DOUBLE_EQ(optimizer.last_step().grad_norm, std::sqrt(6.0));

  frozen.requires_grad_();
  EXPECT_TRUE(throws_naming([&] { optimizer.step(); }, {"'frozen'", "was frozen"}));
}

TEST(TorchOptimizer, PutsParametersIntoGroups) {
  const NamedTensors tensors{{"fast", leaf(0)}, {"slow", leaf(0)}};
  Config config = sgd(1);
  config.groups = {{"slowly", 0.25}};
  const auto describe = [](Parameter& parameter) {
    parameter.group = parameter.name == "slow" ? "slowly" : "";
  };
  TorchOptimizer optimizer(tensors, config, {.describe = describe});
  optimizer.backward((tensors["fast"] + tensors["slow"]).sum());
  optimizer.step();
  EXPECT_EQ(tensors["fast"].max().item<float>(), -1);
  EXPECT_EQ(tensors["slow"].max().item<float>(), -0.25);
}

TEST(TorchOptimizer, SetLrMultipliesAWrappedOptimizersOwnRate) {
  const torch::Tensor weight = leaf(0, torch::kBFloat16);
  std::shared_ptr<optim::SGD> inner;
  const auto make = [&](const NamedTensors& masters) {
    return inner = std::make_shared<optim::SGD>(masters.values(), 1.0);
  };
  TorchOptimizer optimizer({{"w", weight}}, {}, {make});
  EXPECT_EQ(optimizer.lr(), 1);
  inner->param_groups()[0].options().set_lr(0.5);
  optimizer.set_lr(0.25);
  optimizer.backward(weight.sum());
  optimizer.step();
  EXPECT_EQ(weight.max().item<float>(), -0.125);
  EXPECT_EQ(inner->param_groups()[0].options().get_lr(), 0.5);
}

TEST(TorchOptimizer, SharesWorkAmongLibtorchsThreads) {
  at::set_num_threads(2);
  std::atomic<int> threads_seen = 0;
  detail::run_on_torch_threads(2, [&] { threads_seen |= 1 << at::get_thread_num(); });
  EXPECT_EQ(threads_seen, 0b11);
}

TEST(TorchOptimizer, AStepInvalidatesAnOlderGraph) {
  const torch::Tensor weight = leaf(1);
  TorchOptimizer optimizer({{"w", weight}}, sgd(1));
  const torch::Tensor stale = (weight * weight).sum();
  optimizer.backward(weight.sum());
  optimizer.step();
  EXPECT_THROW(stale.backward(), c10::Error);
}

TEST(TorchOptimizer, RefusesUnusableTensorsByName) {
  const auto refuses = [](const NamedTensors& tensors, std::string_view reason) {
    return throws_naming([&] { TorchOptimizer(tensors, Config{}); }, {"'w'", reason});
  };
  EXPECT_TRUE(refuses({{"w", leaf(1).t()}}, "not contiguous"));
  EXPECT_TRUE(refuses({{"w", torch::eye(2).to_sparse()}}, "sparse"));
  EXPECT_TRUE(refuses({{"w", leaf(1, torch::kFloat64)}}, "Double"));
  const torch::Tensor weight = leaf(1);
  EXPECT_TRUE(refuses({{"first", weight}, {"w", weight.detach().requires_grad_()}}, "shares memory"));

  TorchOptimizer optimizer({{"w", weight}}, Config{});
  weight.mutable_grad() = torch::ones({2, 3}).to_sparse();
  EXPECT_TRUE(throws_naming([&] { optimizer.step(); }, {"'w'", "gradient is sparse"}));
  weight.mutable_grad() = torch::ones({3, 2}).t();
  EXPECT_TRUE(throws_naming([&] { optimizer.step(); }, {"'w'", "gradient is not contiguous"}));
  weight.mutable_grad() = torch::ones({5});
  EXPECT_TRUE(throws_naming([&] { optimizer.step(); }, {"'w'", "shape [5]"}));
  weight.set_data(weight.to(torch::kBFloat16));
  EXPECT_TRUE(throws_naming([&] { optimizer.step(); }, {"'w'", "has moved"}));
}

TEST(TorchOptimizer, RefusesAWrappedOptimizerOverTheWrongTensors) {
  const NamedTensors tensors{{"a", leaf(1)}, {"b", leaf(1)}};
  const auto start = [&](const decltype(TorchOptions::optimizer)& make) {
    return [&tensors, make] { TorchOptimizer(tensors, {}, {make}); };
  };
  EXPECT_TRUE(
      throws_naming(start([&](const NamedTensors&) { return torch_adamw(tensors); }), {"each master"}));
  const auto only_a = [](const NamedTensors& masters) { return torch_adamw({{"a", masters["a"]}}); };
  EXPECT_TRUE(throws_naming(start(only_a), {"leaves out", "'b'"}));
}

}  // namespace
}  // namespace fp8opt::test
