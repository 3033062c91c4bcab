#include <gtest/gtest.h>

#include <cmath>

#include "tests/support/errors.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

using Floats = std::vector<float>;

Config adamw(double lr, double weight_decay) {
  Config config;
  config.optimizer.lr = lr;
  config.optimizer.weight_decay = weight_decay;
  return config;
}

TEST(Parameters, WithoutAGradientNothingMovesOrCounts) {
  Model model{{.name = "idle", .initial = {1}}, {.name = "busy", .initial = {1}}};
  model[0].parameter.grad = {};
  FP8Optimizer optimizer = model.optimizer(adamw(0.1, 0.1));
  for (int step = 0; step < 5; ++step) optimizer.step();
  EXPECT_EQ(model[0].weight.read(), Floats{1});
  EXPECT_EQ(optimizer.counts("idle").updates, 0);
  EXPECT_EQ(optimizer.counts("busy").updates, 5);

  // Its first update is corrected as a first one: a whole step of lr, and the decay.
  model[0].grad.write({3});
  optimizer.set_grad("idle", model[0].grad.view());
  optimizer.step();
  EXPECT_FLOAT_EQ(model[0].weight.read()[0], 1 - 0.1F - 0.01F);

  model[0].grad.write({NAN});
  optimizer.set_grad("idle", {});
  optimizer.step();
  EXPECT_FALSE(optimizer.last_step().skipped);
  EXPECT_EQ(optimizer.counts("idle").updates, 1);
}

TEST(Parameters, AGradientMayChangeItsAddressAndFormat) {
  Model model{{.initial = {0, 0}}};
  FP8Optimizer optimizer = model.optimizer(sgd(1));
  TestArray other(model.context(), DType::e5m2, 2, 1);
  other.write({3, -1}, 0.25);
  optimizer.set_grad("w", other.view());
  optimizer.step();
  EXPECT_EQ(model[0].weight.read(), (Floats{-3, 1}));
}

TEST(Parameters, FrozenOnesHaveNoStateAndTakeTheirInitialValue) {
  Model model{{.name = "frozen", .initial = Floats(1000000, 1.5), .weight = DType::e4m3},
              {.name = "trained", .initial = Floats(10, 1)}};
  model[0].parameter.frozen = true;
  FP8Optimizer optimizer = model.optimizer(adamw(0.1, 0.1));
  EXPECT_EQ(optimizer.state_bytes(), 10 * 8);
  model[0].grad.write_code(0, 0x7FC00000);
  optimizer.step();
  EXPECT_FALSE(optimizer.last_step().skipped);
  EXPECT_EQ(optimizer.read_master("frozen"), Floats(1000000, 1.5));
  EXPECT_EQ(model[0].weight.scale_inv(), 0x1p-8);
  EXPECT_TRUE(throws_naming([&] { optimizer.read_slot("frozen", "m"); }, {"'frozen' is frozen"}));
}

TEST(Parameters, EmptyGroupsTensorsAndModelsWork) {
  Config config = sgd(1);
  config.groups = {{"unused"}, {"matrices", 0.5}};
  Model model{{.name = "fp8", .initial = Floats(4096, 1), .weight = DType::e4m3, .group = "matrices"}};
  std::vector<Parameter> parameters = model.parameters();
  parameters.push_back({.name = "nothing", .shape = {0, 7}});
  FP8Optimizer optimizer(parameters, config, model.context());
  model[0].grad.write(Floats(4096, 1));
  optimizer.step();
  EXPECT_EQ(model[0].weight.read(), Floats(4096, 0.5));
  EXPECT_TRUE(optimizer.read_master("nothing").empty());

  FP8Optimizer idle({}, config, model.context());
  idle.step();
  EXPECT_EQ(idle.last_step().grad_norm, 0);
}

TEST(Parameters, AScalarHasOneElement) {
  Model model{{.initial = {1}}};
  model[0].parameter.shape = {};
  FP8Optimizer optimizer = model.optimizer(sgd(1));
  model[0].grad.write({3});
  optimizer.step();
  EXPECT_EQ(optimizer.read_master("w"), Floats{-2});
}

TEST(Parameters, TheSameRangeTwiceIsOneTiedParameter) {
  Model model{{.name = "embedding", .initial = {0, 0}}};
  std::vector<Parameter> parameters = {model[0].parameter, model[0].parameter};
  parameters[0].grad = {};
  parameters[1].name = "head";
  FP8Optimizer optimizer(parameters, sgd(1), model.context());
  model[0].grad.write({3, 4});
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().grad_norm, 5);
  EXPECT_EQ(optimizer.read_master("head"), (Floats{-3, -4}));
  EXPECT_EQ(optimizer.read_master("embedding"), (Floats{-3, -4}));
}

TEST(Parameters, WithoutInitialValuesTheWeightIsTheFirstMaster) {
  Model model{{.initial = Floats(4096, 0), .weight = DType::e4m3}};
  model[0].parameter.initial = {};
  model[0].weight.write(Floats(4096, 0.75), 0.5);
  const FP8Optimizer optimizer = model.optimizer({});
  EXPECT_EQ(optimizer.read_master("w"), Floats(4096, 0.75));
  EXPECT_EQ(model[0].weight.read(), Floats(4096, 0.75));
  EXPECT_EQ(model[0].weight.scale_inv(), 0x1p-9);
}

TEST(Parameters, RefreshedMastersFollowWeightsChangedFromOutside) {
  for (const StatePrecision state : {StatePrecision::fp32, StatePrecision::fp8, StatePrecision::lean,
                                     StatePrecision::minimal, StatePrecision::compact}) {
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16, DType::e4m3}) {
      Config config = adamw(0, 0);
      config.state = state;
      Model model{{.initial = Floats(4096, 0.9F), .weight = dtype}};
      model.make_slices_of_matrices();
      FP8Optimizer optimizer = model.optimizer(config);
      model[0].weight.write(Floats(4096, 5));
      optimizer.refresh_masters();
      optimizer.step();
      EXPECT_EQ(model[0].weight.read(), Floats(4096, 5));
      EXPECT_EQ(optimizer.read_master("w"), Floats(4096, 5));
    }
  }
}

TEST(Groups, HaveTheirOwnRateAndDecay) {
  Config config = sgd(0.5);
  config.optimizer.weight_decay = 0.25;
  config.groups = {{.name = "fast", .lr = 2}, {.name = "undecayed", .weight_decay = 0}};
  Model model{{.name = "a", .initial = {4}},
              {.name = "b", .initial = {4}, .group = "fast"},
              {.name = "c", .initial = {4}, .group = "undecayed"}};
  FP8Optimizer optimizer = model.optimizer(config);
  for (std::size_t i = 0; i < 3; ++i) model[i].grad.write({1});
  optimizer.step();
  EXPECT_EQ(optimizer.read_master("a"), Floats{3});
  EXPECT_EQ(optimizer.read_master("b"), Floats{0});
  EXPECT_EQ(optimizer.read_master("c"), Floats{3.5});

  optimizer.set_lr(0);
  optimizer.set_lr(0.125);
  EXPECT_EQ(optimizer.lr("fast"), 0.5);
  EXPECT_EQ(optimizer.lr("undecayed"), 0.125);
  optimizer.set_lr("fast", 7);
  EXPECT_EQ(optimizer.lr("fast"), 7);
  EXPECT_EQ(optimizer.lr(), 0.125);
}

TEST(Groups, KeepTheirRatioUnderASchedule) {
  Config config =
      Config::from_json(R"({"gradient_clipping": 0, "optimizer": {"type": "SGD", "params": {"lr": 0.5}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_type": "linear"}}})");
  config.groups = {{.name = "slow", .lr = 0.125}};
  Model model{{.name = "a", .initial = {0}}, {.name = "b", .initial = {0}, .group = "slow"}};
  FP8Optimizer optimizer = model.optimizer(config);
  model[0].grad.write({1});
  model[1].grad.write({1});
  for (int step = 0; step < 6; ++step) optimizer.step();
  EXPECT_EQ(optimizer.read_master("a"), Floats{-0.5 * (0 + 0 + 0.25 + 0.5 + 0.75 + 1)});
  EXPECT_EQ(optimizer.read_master("b"), Floats{-0.125 * (0 + 0 + 0.25 + 0.5 + 0.75 + 1)});
}

class BadInput : public testing::Test {
 protected:
  // The first weight would be written from its initial value if construction got that far.
  template <class ErrorType = ArgumentError>
  testing::AssertionResult refused(std::initializer_list<std::string_view> words) {
    testing::AssertionResult result = throws_naming<ErrorType>([&] { model_.optimizer(config_); }, words);
    if (model_[0].weight.codes() != Bytes(16, 0))
      return testing::AssertionFailure() << "a weight was changed";
    return result;
  }

  Model model_{{.name = "first", .initial = Floats(8, 1), .weight = DType::bf16},
               {.name = "second", .initial = Floats(8, 1), .weight = DType::bf16}};
  Parameter& first_ = model_[0].parameter;
  Parameter& second_ = model_[1].parameter;
  Config config_;
};

TEST_F(BadInput, NullWeight) {
  second_.weight = {};
  EXPECT_TRUE(refused({"'second'", "weight is null"}));
}

TEST_F(BadInput, OverlappingWeights) {
  second_.weight.data = static_cast<char*>(first_.weight.data) + 12;
  EXPECT_TRUE(refused({"'first'", "'second'", "overlaps", "4 bytes"}));
  second_.weight.data = first_.weight.data;
  second_.shape = {4};
  EXPECT_TRUE(refused({"'first'", "'second'", "overlaps"}));
}

TEST_F(BadInput, OverlappingGradients) {
  second_.grad = first_.grad;
  EXPECT_TRUE(refused({"grad of parameter 'second' overlaps the grad of parameter 'first'"}));
  second_.grad = first_.weight;
  EXPECT_TRUE(refused({"grad of parameter 'second' overlaps the weight of parameter 'first'"}));
}

TEST_F(BadInput, TiedWeightsWithTwoGradients) {
  second_.weight = first_.weight;
  EXPECT_TRUE(refused({"'first'", "'second'", "share their weight", "grad"}));
}

TEST_F(BadInput, Names) {
  second_.name = "first";
  EXPECT_TRUE(refused({"'first' is given twice"}));
  second_.name = "";
  EXPECT_TRUE(refused({"no name"}));
  second_.name = "red\x1b[31m";
  EXPECT_TRUE(refused({"'red\\x1b[31m'"}));
  second_.name = std::string(2000, 'x');
  EXPECT_TRUE(refused({"2000 bytes"}));
}

TEST_F(BadInput, Shapes) {
  second_.shape = {-2, -4};
  EXPECT_TRUE(refused({"'second'", "[-2, -4]", "negative"}));
  second_.shape = {1LL << 40, 1LL << 40};
  EXPECT_TRUE(refused({"'second'", "2^48"}));
  second_.shape = {2, 4};
  second_.place = {.whole_shape = {2, 6}, .offsets = {0, 3}};
  EXPECT_TRUE(refused({"'second'", "[0, 3]", "[2, 6]"}));
}

TEST_F(BadInput, Misalignment) {
  second_.grad.data = static_cast<char*>(second_.grad.data) + 2;
  EXPECT_TRUE(refused({"'second'", "grad", "aligned to 4"}));
}

TEST_F(BadInput, AnFp8WeightWithoutAUsableScale) {
  second_.weight.dtype = DType::e4m3;
  EXPECT_TRUE(refused({"'second'", "scale_inv"}));
  const auto zero = make_buffer(Floats{0});
  second_.weight.scale_inv = zero.data();
  second_.initial = {};
  EXPECT_TRUE(refused({"'second'", "scale_inv is 0"}));
}

TEST_F(BadInput, NonFiniteValues) {
  model_[1].initial.write_code(7, 0x7FC00000);
  EXPECT_TRUE(refused({"'second'", "initial value holds a NaN"}));
  second_.initial = {};
  model_[1].weight.write_code(3, 0xFF80);
  EXPECT_TRUE(refused({"'second'", "weight holds an infinity"}));
}

TEST_F(BadInput, Settings) {
  second_.group = "typo";
  EXPECT_TRUE(refused({"'second'", "'typo'"}));
  second_.group = "";
  config_.optimizer.lr = NAN;
  EXPECT_TRUE(refused<ConfigError>({"lr", "nan"}));
  config_.optimizer.lr = 1;
  config_.optimizer.beta2 = 1;
  EXPECT_TRUE(refused<ConfigError>({"beta2", "1"}));
}

TEST_F(BadInput, LaterCalls) {
  FP8Optimizer optimizer = model_.optimizer(config_);
  EXPECT_TRUE(throws_naming([&] { optimizer.set_lr(NAN); }, {"set_lr", "nan"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.set_lr("typo", 1); }, {"'typo'"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.set_grad("third", {}); }, {"'third'"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.set_grad("first", second_.weight); }, {"overlaps"}));
  EXPECT_TRUE(throws_naming([&] { optimizer.read_slot("first", "x"); }, {"'x'", "[m, v]"}));
  model_[0].weight.write(Floats(8, 2));
  model_[1].weight.write(Floats(8, NAN));
  EXPECT_TRUE(throws_naming([&] { optimizer.refresh_masters(); }, {"'second'", "NaN"}));
  EXPECT_EQ(optimizer.read_master("first"), Floats(8, 1));
  EXPECT_EQ(optimizer.lr(), 1e-3);
}

}  // namespace
}  // namespace fp8opt::test
