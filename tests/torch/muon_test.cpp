// Muon over ATen's products, and the rest of a pre-training run.
#include <ATen/autocast_mode.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include "fp8opt/torch.h"
#include "tests/checkpoint/scratch.h"
#include "tests/layers/support/integer_product.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

constexpr double kMuonRate = 0.02;
constexpr double kMuonDecay = 0.1;

Config muon_config(bool fp32_products = true) {
  Config config;
  config.optimizer.type = OptimizerType::muon;
  config.optimizer.lr = kMuonRate;
  config.optimizer.weight_decay = kMuonDecay;
  config.state = StatePrecision::fp32;
  config.muon.fp32_products = fp32_products;
  return config;
}

// Wide, tall, square, stacked, and large enough for strips. The last two are AdamW's.
NamedTensors muon_weights() {
  torch::manual_seed(0);
  NamedTensors weights;
  const std::pair<const char*, std::vector<std::int64_t>> shapes[] = {
      {"wide", {16, 48}},    {"tall", {40, 12}},           {"square", {24, 24}}, {"experts", {3, 8, 20}},
      {"large", {256, 300}}, {"embedding.weight", {9, 8}}, {"bias", {7}}};
  for (const auto& [name, shape] : shapes) weights.insert(name, (torch::randn(shape) / 8).requires_grad_());
  return weights;
}

torch::Tensor gradient_at(int step, const torch::Tensor& weight) {
  torch::manual_seed(100 + step);
  return torch::randn(weight.sizes());
}

void step_on_gradients(TorchOptimizer& optimizer, const NamedTensors& weights, int step) {
  for (const auto& weight : weights) weight->mutable_grad() = gradient_at(step, *weight);
  optimizer.step();
}

// Through the singular values, in float64, so that it has no product in common with the library.
torch::Tensor orthogonalized(const torch::Tensor& matrices) {
  auto [u, s, vh] = torch::linalg_svd(matrices, /*full_matrices=*/false);
  s = s / s.square().sum(-1, true).sqrt();
  for (int step = 0; step < 5; ++step) s = 3.4445 * s - 4.7750 * s.pow(3) + 2.0315 * s.pow(5);
  return (u * s.unsqueeze(-2)).matmul(vh);
}

torch::Tensor after_muon(const torch::Tensor& start, int steps) {
  torch::Tensor weight = start.detach().to(torch::kFloat64);
  torch::Tensor momentum = torch::zeros_like(weight);
  const double scale = std::sqrt(std::max(1.0, static_cast<double>(start.size(-2)) / start.size(-1)));
  for (int step = 0; step < steps; ++step) {
    const torch::Tensor grad = gradient_at(step, start).to(torch::kFloat64);
    momentum = 0.95 * momentum + 0.05 * grad;
    weight = weight * (1 - kMuonRate * kMuonDecay) -
             kMuonRate * scale * orthogonalized(0.05 * grad + 0.95 * momentum);
  }
  return weight;
}

torch::Tensor after_adamw(const torch::Tensor& start, int steps) {
  const torch::Tensor weight = start.detach().clone().requires_grad_();
  torch::optim::AdamW adamw({weight}, torch::optim::AdamWOptions(kMuonRate).weight_decay(kMuonDecay));
  for (int step = 0; step < steps; ++step) {
    weight.mutable_grad() = gradient_at(step, weight);
    adamw.step();
  }
  return weight;
}

double displacement_error(const torch::Tensor& actual, const torch::Tensor& expected,
                          const torch::Tensor& start) {
  return ((actual - expected).norm() / (expected - start).norm()).item<double>();
}

TEST(TorchProducts, AreExactOnIntegersAndWriteOnlyTheResult) {
  detail::TorchProducts products(c10::Stream(c10::Stream::DEFAULT, c10::kCPU));
  for (const auto& [dtype, type] :
       {std::pair(DType::f32, torch::kFloat32), {DType::bf16, torch::kBFloat16}}) {
    // ATen takes other routes for small products.
    for (const std::int64_t rows : {2, 37}) {
      for (const auto& wanted : product_cases(dtype, rows, rows + 4, 2 * rows + 1)) {
        const IntegerProduct integers(wanted);
        const torch::Tensor left = torch::tensor(integers.left, type),
                            right = torch::tensor(integers.right, type);
        const torch::Tensor addend = torch::tensor(integers.addend, type);
        const torch::Tensor result = torch::tensor(integers.result, type);
        products.multiply(
            integers.at(left.data_ptr(), right.data_ptr(), addend.data_ptr(), result.data_ptr()), nullptr);
        EXPECT_TRUE(result.equal(torch::tensor(integers.expected, type)))
            << type << ", " << wanted.count << " of " << rows << " rows, beta " << wanted.beta
            << ", transposed " << wanted.left.transposed << wanted.right.transposed;
      }
    }
  }
}

TEST(TorchMuon, FollowsTheDefinitionWithAdamWForTheRest) {
  constexpr int kSteps = 4;
  const NamedTensors start = muon_weights();
  for (const auto& [fp32_products, bound] : {std::pair(true, 1e-3), {false, 0.03}}) {
    const NamedTensors weights = muon_weights();
    TorchOptimizer optimizer(weights, muon_config(fp32_products));
    for (int step = 0; step < kSteps; ++step) step_on_gradients(optimizer, weights, step);
    for (const auto& first : start) {
      const bool is_adamws = first.key() == "bias" || first.key() == "embedding.weight";
      const torch::Tensor expected = is_adamws ? after_adamw(*first, kSteps) : after_muon(*first, kSteps);
      const double error = displacement_error(weights[first.key()], expected, *first);
      EXPECT_LT(error, is_adamws ? 1e-4 : bound) << first.key() << ", fp32 products " << fp32_products;
    }
  }
}

torch::Tensor weights_after_two_steps(const Config& config) {
  const NamedTensors weights = muon_weights();
  TorchOptimizer optimizer(weights, config);
  for (int step = 0; step < 2; ++step) {
    torch::Tensor loss = torch::zeros({});
    for (const auto& weight : weights) loss = loss + (*weight * gradient_at(step, *weight)).sum();
    optimizer.backward(loss);
    optimizer.step();
    optimizer.zero_grad();
  }
  return torch::nn::utils::parameters_to_vector(weights.values());
}

TEST(TorchMuon, GivesTheSameBitsUnderAutocastAndLooserProducts) {
  const torch::Tensor expected = weights_after_two_steps(muon_config());
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const torch::Tensor under_autocast = weights_after_two_steps(muon_config());
  at::autocast::set_autocast_enabled(at::kCPU, false);
  EXPECT_TRUE(under_autocast.equal(expected));

  at::globalContext().setFloat32MatmulPrecision("medium");
  EXPECT_TRUE(weights_after_two_steps(muon_config()).equal(expected));
  at::globalContext().setFloat32MatmulPrecision("highest");
  EXPECT_TRUE(at::globalContext().userEnabledMkldnn());
}

// Released gradients step within the backward pass, where grad mode is off.
TEST(TorchMuon, GivesTheSameBitsForHeldAndReleasedGradients) {
  Config config = muon_config();
  config.held_dtype = DType::f32;
  const torch::Tensor expected = weights_after_two_steps(config);
  for (const GradientMode mode : {GradientMode::held, GradientMode::released}) {
    config.gradients = mode;
    EXPECT_TRUE(weights_after_two_steps(config).equal(expected));
  }
}

TEST(TorchMuon, KeepsTheProductsThatItIsGiven) {
  struct Refusing : MatrixProducts {
    void multiply(const Product& /*product*/, void* /*stream*/) override { throw ArgumentError("my own"); }
  };
  TorchOptions options;
  options.context.products = std::make_shared<Refusing>();
  const NamedTensors weights = muon_weights();
  TorchOptimizer optimizer(weights, muon_config(), options);
  EXPECT_TRUE(throws_naming([&] { step_on_gradients(optimizer, weights, 0); }, {"my own"}));
}

std::shared_ptr<torch::optim::Optimizer> adagrad_over(const std::vector<torch::Tensor>& tensors) {
  return std::make_shared<torch::optim::Adagrad>(tensors, 0.1);
}

// Adagrad has state from its construction on.
TEST(TorchGroups, AWrappedOptimizerKeepsWhatNoGroupTakes) {
  Config config;
  config.state = StatePrecision::fp32;
  const Config muon = muon_config();
  config.groups = {
      {.name = "hidden", .optimizer = muon.optimizer, .patterns = {"wide", "tall"}, .muon = muon.muon}};
  std::shared_ptr<torch::optim::Optimizer> inner;
  const TorchOptions all{[&](const NamedTensors& masters) { return inner = adagrad_over(masters.values()); }};
  const NamedTensors start = muon_weights();
  const auto some_of = [](const NamedTensors& tensors) {
    return NamedTensors{{"wide", tensors["wide"]}, {"tall", tensors["tall"]}, {"bias", tensors["bias"]}};
  };
  const Scratch scratch;
  {
    const NamedTensors weights = some_of(muon_weights());
    TorchOptimizer optimizer(weights, config, all);
    EXPECT_EQ(inner->param_groups()[0].params().size(), 1);
    EXPECT_EQ(inner->state().size(), 1);
    step_on_gradients(optimizer, weights, 0);
    optimizer.save(scratch / "run");
  }
  const NamedTensors weights = some_of(muon_weights());
  TorchOptimizer resumed(weights, config,
                         {[](const NamedTensors& masters) { return adagrad_over({masters["bias"]}); }});
  resumed.load(scratch / "run");
  step_on_gradients(resumed, weights, 1);

  const torch::Tensor bias = start["bias"].detach().clone().requires_grad_();
  const auto reference = adagrad_over({bias});
  for (int step = 0; step < 2; ++step) {
    bias.mutable_grad() = gradient_at(step, bias);
    reference->step();
  }
  EXPECT_TRUE(weights["bias"].equal(bias));
  for (const char* name : {"wide", "tall"})
    EXPECT_LT(displacement_error(weights[name], after_muon(start[name], 2), start[name]), 1e-3) << name;
}

TEST(TorchGroups, AWrappedOptimizerRefusesAGroupWithoutOneOfItsOwn) {
  Config config;
  config.groups = {{.name = "vectors", .weight_decay = 0, .max_dims = 1}};
  const TorchOptions options{[](const NamedTensors& masters) { return adagrad_over(masters.values()); }};
  EXPECT_TRUE(
      throws_naming([&] { TorchOptimizer(muon_weights(), config, options); }, {"'bias'", "'vectors'"}));
}

Config plain_sgd() {
  Config config;
  config.optimizer.type = OptimizerType::sgd;
  config.optimizer.lr = 1;
  config.state = StatePrecision::fp32;
  return config;
}

TEST(TorchRun, ReportsALossOfAnyFloatType) {
  const torch::Tensor weight = torch::full({2}, 1.25, torch::kBFloat16).requires_grad_();
  TorchOptimizer optimizer({{"w", weight}}, plain_sgd());
  optimizer.report_loss(weight.sum());
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().loss, 2.5);
  optimizer.report_loss(0.75);
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().loss, 0.75);
  EXPECT_TRUE(throws_naming([&] { optimizer.report_loss(weight); }, {"one element", "[2]"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.report_loss(torch::Tensor()); }, {"one element"}));
}

TEST(TorchRun, AveragesTheWeights) {
  const torch::Tensor weight = torch::zeros({2}).requires_grad_();
  Config config = plain_sgd();
  config.weight_average = 0.5;
  TorchOptimizer optimizer({{"w", weight}}, config);
  for (int step = 0; step < 40; ++step) {
    optimizer.backward(weight.sum());
    optimizer.step();
    optimizer.zero_grad();
  }
  // Once its start is forgotten, it lags a steady fall by decay / (1 - decay) steps.
  EXPECT_NEAR(optimizer.read_slot("w", "weight_average")[0], -39, 1e-4);
}

TEST(TorchRun, KeepsTheTrainedRowsOfAGrownEmbedding) {
  const Scratch scratch;
  const NamedTensors before{{"embedding", torch::ones({4, 8}).requires_grad_()}};
  TorchOptimizer first(before, {});
  step_on_gradients(first, before, 0);
  first.save(scratch / "run");

  const torch::Tensor grown = torch::full({6, 8}, 3.0F).requires_grad_();
  TorchOptimizer second({{"embedding", grown}}, {});
  EXPECT_EQ(second.load(scratch / "run", {.grow_rows = true}).grown, std::vector<std::string>{"embedding"});
  EXPECT_TRUE(grown.equal(torch::cat({before["embedding"], torch::full({2, 8}, 3.0F)})));
}

}  // namespace
}  // namespace fp8opt::test
