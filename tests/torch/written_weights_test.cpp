// Weights that libtorch writes or moves behind the optimizer.
#include <gtest/gtest.h>
#include <torch/torch.h>

#include "fp8opt/torch.h"
#include "tests/checkpoint/scratch.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

namespace nn = torch::nn;

// Large enough for compressed state.
constexpr std::int64_t kSide = 64;

struct Kind {
  torch::Dtype type;
  StatePrecision state;
  bool wrapped = false;
};

class Written : public testing::TestWithParam<Kind> {
 protected:
  Written() {
    torch::manual_seed(0);
    layer_->to(GetParam().type);
    write(1);
  }

  static TorchOptimizer sgd_over(const NamedTensors& tensors, double lr) {
    Config config;
    config.optimizer.type = OptimizerType::sgd;
    config.optimizer.lr = lr;
    config.state = GetParam().state;
    if (!GetParam().wrapped) return {tensors, config};
    const auto make = [lr](const NamedTensors& masters) {
      return std::make_shared<torch::optim::SGD>(masters.values(), lr);
    };
    return {tensors, config, {make}};
  }

  static torch::Tensor filled(float value) { return torch::full({kSide, kSide}, value, GetParam().type); }

  void write(float value) { nn::init::constant_(weight_, value); }

  void descend(TorchOptimizer& optimizer, float by) const {
    weight_.mutable_grad() = filled(by);
    optimizer.step();
  }

  Scratch scratch_;
  nn::Linear layer_{nn::LinearOptions(kSide, kSide).bias(false)};
  torch::Tensor weight_ = layer_->weight;
};

INSTANTIATE_TEST_SUITE_P(Kinds, Written,
                         testing::Values(Kind{torch::kBFloat16, StatePrecision::fp8},
                                         Kind{torch::kBFloat16, StatePrecision::lean},
                                         Kind{torch::kBFloat16, StatePrecision::minimal},
                                         Kind{torch::kBFloat16, StatePrecision::compact},
                                         Kind{torch::kBFloat16, StatePrecision::fp32, true},
                                         Kind{torch::kFloat16, StatePrecision::fp32},
                                         Kind{torch::kFloat16, StatePrecision::lean},
                                         Kind{torch::kFloat16, StatePrecision::compact},
                                         Kind{torch::kFloat32, StatePrecision::fp8},
                                         Kind{torch::kFloat32, StatePrecision::fp32, true}));

TEST_P(Written, EveryWayOfWritingOutlastsTheStep) {
  TorchOptimizer optimizer = sgd_over(layer_->named_parameters(), 1);
  const torch::Tensor lent = filled(5);
  const std::vector<std::pair<const char*, std::function<void()>>> ways{
      {"an initializer", [&] { write(5); }},
      {"a view", [&] { weight_.detach().view({-1}).fill_(5); }},
      {"set_data", [&] { weight_.set_data(lent); }},
      {"torch::load",
       [&] {
         nn::Linear saved(layer_->options);
         saved->weight.set_data(filled(5));
         torch::save(saved, scratch_ / "model.pt");
         torch::load(layer_, scratch_ / "model.pt");
       }},
      {"to and back",
       [&] {
         layer_->to(torch::kFloat64);
         weight_.data().fill_(5);
         layer_->to(GetParam().type);
       }},
      {"new memory at the old address",
       [&] {
         const torch::Tensor old = weight_.data();
         weight_.set_data(torch::from_blob(
                              old.data_ptr(), old.sizes(), [old](void*) {}, old.options())
                              .fill_(5));
       }},
      {"data() and refresh_masters", [&] {
         weight_.data().fill_(5);
         optimizer.refresh_masters();
       }}};
  for (const auto& [name, way] : ways) {
    way();
    descend(optimizer, 0.5);
    EXPECT_TRUE(weight_.equal(filled(4.5))) << name;
  }
  EXPECT_TRUE(lent.equal(filled(4.5)));
}

TEST_P(Written, AreSeenByReadsSavesAndTheSecondHalfOfAStep) {
  TorchOptimizer optimizer = sgd_over(layer_->named_parameters(), 1);
  write(2);
  EXPECT_EQ(optimizer.read_master("weight").back(), 2);

  weight_.set_data(filled(3));
  optimizer.save(scratch_ / "run");
  weight_.set_data(filled(4));
  optimizer.load(scratch_ / "run");
  EXPECT_TRUE(weight_.equal(filled(3)));

  weight_.mutable_grad() = filled(1);
  optimizer.measure();
  write(8);
  optimizer.apply();
  EXPECT_TRUE(weight_.equal(filled(7)));
}

TEST_P(Written, OutlastALoadThatLeavesThemOut) {
  sgd_over({{"other", filled(0).requires_grad_()}}, 1).save(scratch_ / "run");
  TorchOptimizer optimizer = sgd_over(layer_->named_parameters(), 1);
  write(5);
  optimizer.load(scratch_ / "run", {.optimizer_state = false, .partial = true});
  descend(optimizer, 1);
  EXPECT_TRUE(weight_.equal(filled(4)));
}

// Each step is far too small for a 16-bit weight, so only the master can add them up.
TEST_P(Written, OneRowOnEveryStepLeavesTheOthersTheirPrecision) {
  if (GetParam().state == StatePrecision::minimal) GTEST_SKIP() << "it has no extra precision";
  TorchOptimizer optimizer = sgd_over(layer_->named_parameters(), 0x1p-14);
  for (int step = 0; step < 64; ++step) {
    weight_.detach()[0].zero_();
    descend(optimizer, 1);
  }
  EXPECT_TRUE(weight_.slice(0, 1).equal(filled(1 - 0x1p-8F).slice(0, 1)));
  EXPECT_TRUE(weight_[0].equal(filled(-0x1p-14F)[0]));
}

TEST_P(Written, AnEmbeddingWithMaxNormFollowsTorchInFp32) {
  nn::Embedding plain(nn::EmbeddingOptions(kSide, kSide).max_norm(1));
  nn::Embedding table(plain->options);
  table->weight.set_data(plain->weight.detach().clone().to(GetParam().type));
  torch::optim::SGD reference(plain->parameters(), 0.125);
  TorchOptimizer optimizer = sgd_over(table->named_parameters(), 0.125);
  const torch::Tensor rows = torch::tensor({1, 7});
  const torch::Tensor direction = torch::randn({2, kSide}).sign() / 8;
  (plain(rows) * direction).sum().backward();
  reference.step();
  optimizer.backward((table(rows) * direction).sum());
  optimizer.step();
  // The rows had norms near 8. Five roundings of bf16 at most separate the two.
  const torch::Tensor error = (table->weight - plain->weight).index({rows}).norm(2, 1);
  EXPECT_LT(error.max().item<float>(), 5 * 0x1p-8);
}

TEST_P(Written, TiedAndFrozenOnesAreFollowedToo) {
  const torch::Tensor frozen = filled(1);
  const torch::Tensor alias = frozen.detach();
  TorchOptimizer optimizer =
      sgd_over({{"embed", weight_}, {"head", weight_}, {"frozen", frozen}, {"alias", alias}}, 1);
  weight_.set_data(filled(5));
  frozen.set_data(filled(6));
  EXPECT_TRUE(throws_naming([&] { optimizer.step(); }, {"'alias'", "no longer shares", "'frozen'"}));
  alias.set_data(frozen);
  descend(optimizer, 1);
  EXPECT_TRUE(weight_.equal(filled(4)));
  optimizer.save(scratch_ / "run");
  frozen.zero_();
  optimizer.load(scratch_ / "run");
  EXPECT_TRUE(frozen.equal(filled(6)));
}

TEST_P(Written, ValuesThatAreNotFiniteAreRefusedUntilTheyAreMended) {
  TorchOptimizer optimizer = sgd_over(layer_->named_parameters(), 1);
  optimizer.save(scratch_ / "run");
  for (const bool by_a_load : {true, false}) {
    weight_.set_data(filled(NAN));
    for (int attempt = 0; attempt < 2; ++attempt) {
      EXPECT_TRUE(throws_naming([&] { descend(optimizer, 1); }, {"'weight'", "NaN"}));
      EXPECT_TRUE(throws_naming([&] { optimizer.save(scratch_ / "run"); }, {"'weight'", "NaN"}));
      EXPECT_TRUE(throws_naming([&] { optimizer.refresh_masters(); }, {"'weight'", "NaN"}));
    }
    if (by_a_load) {
      optimizer.load(scratch_ / "run");
    } else {
      write(1);
    }
    descend(optimizer, 0.5);
    EXPECT_TRUE(weight_.equal(filled(0.5)));
  }
  EXPECT_EQ(optimizer.counts().applied, 2);
}

TEST_P(Written, AnotherTypeShapeOrLayoutIsRefused) {
  TorchOptimizer optimizer = sgd_over(layer_->named_parameters(), 1);
  const auto refuses = [&](const torch::Tensor& data, std::string_view words) {
    weight_.set_data(data);
    return throws_naming([&] { optimizer.step(); }, {"'weight'", words});
  };
  EXPECT_TRUE(refuses(filled(2).to(torch::kFloat64), "to Double[64, 64]"));
  EXPECT_TRUE(refuses(filled(2).flatten(), "[4096]"));
  EXPECT_TRUE(refuses(filled(2).t(), "not contiguous"));
  weight_.set_data(filled(2));
  descend(optimizer, 1);
  EXPECT_TRUE(weight_.equal(filled(1)));
}

// A write that libtorch does not count shows whether a weight was looked at.
TEST(WrittenWeights, OnlyThoseThatLibtorchCountsAreTakenUp) {
  const torch::Tensor flat = torch::ones({4}, torch::kBFloat16);
  const NamedTensors tensors{{"first", flat.slice(0, 0, 2).detach().requires_grad_()},
                             {"second", flat.slice(0, 2).detach().requires_grad_()},
                             {"apart", torch::ones({2}, torch::kBFloat16).requires_grad_()}};
  TorchOptimizer optimizer(tensors, {});
  optimizer.step();
  tensors["first"].data().fill_(5);
  tensors["apart"].detach().fill_(6);
  EXPECT_EQ(optimizer.read_master("first")[0], 1);
  EXPECT_EQ(optimizer.read_master("apart")[0], 6);
  torch::autograd::impl::bump_version(tensors["first"]);
  EXPECT_EQ(optimizer.read_master("first")[0], 5);
}

TEST(WrittenWeights, StayDueAfterACaptureWhichRunsNothing) {
  const torch::Tensor weight = torch::ones({2}, torch::kBFloat16).requires_grad_();
  detail::TorchParameters followed({{"w", weight}}, {});
  FP8Optimizer optimizer(followed.described(), {});
  weight.detach().fill_(2);
  followed.follow_weights(optimizer, /*capturing=*/true);
  weight.data().fill_(3);
  followed.follow_weights(optimizer, /*capturing=*/false);
  EXPECT_EQ(optimizer.read_master("w")[0], 3);
}

}  // namespace
}  // namespace fp8opt::test
