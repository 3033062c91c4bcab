// Groups with optimizers of their own, against one FP8Optimizer for each.
#include <gmock/gmock.h>

#include <cmath>

#include "fp8opt/rule.h"
#include "tests/checkpoint/scratch.h"
#include "tests/runtime/taken_gradients.h"
#include "tests/support/errors.h"
#include "tests/support/host_momentum.h"

namespace fp8opt::test {
namespace {

class OwnOptimizers : public testing::Test {
 protected:
  static Model make_model() {
    Model model{{"adamw.0", gaussian(20000, 1), DType::e4m3}, {"own.0", gaussian(5000, 3), DType::e4m3},
                {"lion.0", gaussian(9000, 5), DType::bf16},   {"tuned.0", gaussian(8000, 7), DType::bf16},
                {"adamw.1", gaussian(100, 2), DType::bf16},   {"own.1", gaussian(50, 4), DType::f32},
                {"lion.1", gaussian(30001, 6), DType::e4m3},  {"tuned.1", gaussian(4100, 8), DType::e4m3}};
    write_gradients(model, 0);
    return model;
  }

  static Config plain_config() { return {.optimizer = {{.lr = 0.01, .weight_decay = 0.5}}}; }

  static Config grouped_config() {
    Config config = plain_config();
    config.groups = {
        {.name = "own", .lr = 0.2, .optimizer = std::make_shared<HostMomentum>(false), .patterns = {"own.*"}},
        {.name = "lion",
         .optimizer = OptimizerConfig{{.lr = 0.003}, OptimizerType::lion},
         .patterns = {"x", "l*"}},
        {.name = "tuned",
         .beta1 = 0.5,
         .beta2 = 0.75,
         .eps = 0.1,
         .state = StatePrecision::compact,
         .patterns = {"t*"}}};
    return config;
  }

  Model model_ = make_model();
};

TEST_F(OwnOptimizers, EachGetsTheBitsOfItsOwnOptimizer) {
  Model apart = make_model();
  const auto kind = [&](int first) {
    return std::vector{apart[first].parameter, apart[first + 4].parameter};
  };
  const Config tuned{.optimizer = {{0.01, 0.5, 0.5, 0.75, 0.1}}, .state = StatePrecision::compact};
  FP8Optimizer optimizers[] = {
      {kind(0), plain_config(), apart.context()},
      {kind(1), {}, std::make_shared<HostMomentum>(false, Hyperparameters{.lr = 0.2}), apart.context()},
      {kind(2), {.optimizer = {{.lr = 0.003}, OptimizerType::lion}}, apart.context()},
      {kind(3), tuned, apart.context()}};
  FP8Optimizer together = model_.optimizer(grouped_config());
  std::int64_t bytes = 0;
  for (FP8Optimizer& optimizer : optimizers) bytes += optimizer.state_bytes();
  EXPECT_EQ(together.state_bytes(), bytes);
  for (int step = 0; step < 3; ++step) {
    together.step();
    for (FP8Optimizer& optimizer : optimizers) optimizer.step();
  }
  for (std::size_t index = 0; index < model_.size(); ++index) {
    const std::string& name = model_[index].parameter.name;
    EXPECT_EQ(together.read_master(name), optimizers[index % 4].read_master(name)) << name;
    EXPECT_EQ(together.read_slot(name, "m"), optimizers[index % 4].read_slot(name, "m")) << name;
    EXPECT_NE(together.read_master(name), model_[index].initial.read());
    EXPECT_EQ(model_[index].weight.read(), apart[index].weight.read());
  }
  EXPECT_TRUE(throws_naming([&] { together.read_slot("lion.0", "v"); }, {"'lion'", "'v'"}));
}

TEST_F(OwnOptimizers, ShareOneNorm) {
  FP8Optimizer plain = model_.optimizer(plain_config());
  FP8Optimizer grouped = model_.optimizer(grouped_config());
  plain.measure();
  grouped.measure();
  EXPECT_EQ(grouped.measured().grad_norm, plain.measured().grad_norm);
}

TEST_F(OwnOptimizers, AnOverflowInOneSkipsAllAndNamesTheFirst) {
  FP8Optimizer optimizer = model_.optimizer(grouped_config());
  const std::vector<Bytes> before = model_.snapshot(optimizer, {"m"});
  model_[2].grad.write(std::vector<float>(9000, INFINITY));
  model_[4].grad.write(std::vector<float>(100, NAN));
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().overflow_parameter, "lion.0");
  EXPECT_TRUE(model_.snapshot(optimizer, {"m"}) == before);
  EXPECT_EQ(optimizer.counts("adamw.1").overflows, 1);
  EXPECT_EQ(optimizer.counts("own.1").overflows, 0);
}

TEST_F(OwnOptimizers, ShareOneCheckpointWithTheBytesOfEachSubclass) {
  const Scratch scratch;
  const auto config_with = [](const std::shared_ptr<Optimizer>& second) {
    Config config = grouped_config();
    config.groups.insert(config.groups.begin(),
                         {.name = "second", .optimizer = second, .patterns = {"own.0"}});
    return config;
  };
  const auto first = std::make_shared<HostMomentum>(true);
  first->own_state = "its own";
  FP8Optimizer optimizer = model_.optimizer(config_with(first));
  optimizer.set_lr("lion", 0.007);
  optimizer.step();
  optimizer.save(scratch / "run");

  Model resumed = make_model();
  const auto second = std::make_shared<HostMomentum>(true);
  Config config = config_with(second);
  config.groups.back().beta1 = 0.1;  // the saved one wins
  FP8Optimizer again({scratch / "run"}, resumed.parameters(), config, resumed.context());
  EXPECT_EQ(second->own_state, "its own");
  optimizer.step();
  again.step();
  EXPECT_TRUE(resumed.snapshot(again, {"m"}) == model_.snapshot(optimizer, {"m"}));

  config.groups[2].patterns = {"lion.0"};
  EXPECT_TRUE(throws_naming<CheckpointError>([&] { resumed.optimizer(config).load(scratch / "run"); },
                                             {"'lion' with slots [m]", "'adamw'", "'lion.1'"}));
}

struct GroupSignRule {
  static constexpr const char* name = "sign";
  static constexpr std::array slots{Slot{"sum", SlotKind::fine}};

  template <class Real>
  FP8OPT_INLINE void operator()(const RuleStep<Real>& step, Real& weight, const Real& grad,
                                Real* state) const {
    state[0] += grad;
    weight -= step.lr * sign(grad);
  }
};

TEST_F(OwnOptimizers, OneMayHaveARule) {
  CPU_ONLY();  // nvcc does not compile this file
  Config config = plain_config();
  config.groups = {
      {.name = "sign", .optimizer = make_rule(GroupSignRule{}, {.lr = 0.25}), .patterns = {"lion.0"}}};
  FP8Optimizer optimizer = model_.optimizer(config);
  optimizer.set_lr(0.02);
  optimizer.step();
  const std::vector<float> gradient = model_[2].grad.read();
  EXPECT_FLOAT_EQ(optimizer.read_master("lion.0")[0],
                  model_[2].initial.read()[0] - std::copysign(0.5F, gradient[0]));
  const double error =
      displacement_error(std::vector<float>(9000), optimizer.read_slot("lion.0", "sum"), gradient);
  EXPECT_THAT(error, testing::AllOf(testing::Gt(0), testing::Lt(0x1p-10)));
}

TEST(GroupMembers, GoByTheirOwnWordThenByPatternAndDimensions) {
  Model model{{"a.bias", {1, 1}},
              {"a.weight", {1, 1}},
              {"b.weight", {1, 1}},
              {"b.bias", {1, 1}, DType::f32, DType::f32, "chosen"},
              {"c", {1, 1}}};
  for (const int matrix : {1, 2}) model[matrix].parameter.shape = {1, 2};
  model[4].parameter.shape = {1, 1, 2};
  for (std::size_t index = 0; index < model.size(); ++index) model[index].grad.write({1, 1});
  Config config = sgd(1);
  config.groups = {{.name = "chosen", .lr = 2},
                   {.name = "b", .lr = 3, .patterns = {"b.*", "c"}, .min_dims = 2, .max_dims = 2},
                   {.name = "vectors", .lr = 4, .max_dims = 1},
                   {.name = "late", .lr = 5, .patterns = {"*.bias", "a"}}};
  model.optimizer(config).step();
  std::vector<float> rates(model.size());
  for (std::size_t index = 0; index < model.size(); ++index) rates[index] = 1 - model[index].weight.read()[0];
  EXPECT_THAT(rates, testing::ElementsAre(4, 1, 3, 2, 1));
}

TEST(OneTensorAtATime, GivesTheBitsOfAllAtOnceInFp32) {
  Model model = mixed_model();
  Model expected = mixed_model();
  const Config config{.state = StatePrecision::fp32};
  FP8Optimizer optimizer(model.parameters(), config, std::make_shared<HostMomentum>(true), model.context());
  FP8Optimizer at_once(expected.parameters(), config, std::make_shared<HostMomentum>(false), model.context());
  optimizer.set_grad("f32", {});
  at_once.set_grad("f32", {});
  for (int step = 0; step < 3; ++step) {
    write_gradients(model, step);
    write_gradients(expected, step);
    optimizer.step();
    at_once.step();
  }
  EXPECT_TRUE(model.snapshot(optimizer, {"m"}) == expected.snapshot(at_once, {"m"}));
}

TEST(OneTensorAtATime, HasCompressedStateAndTakesReleasedGradients) {
  Model model{{"w", gaussian(8192, 1, 0.02), DType::bf16}, {"x", gaussian(8192, 2, 0.02), DType::e4m3}};
  Model exact{{"w", gaussian(8192, 1, 0.02), DType::bf16}, {"x", gaussian(8192, 2, 0.02), DType::e4m3}};
  const Hyperparameters rates{.lr = 0.1};
  FP8Optimizer optimizer(model.parameters(),
                         {.state = StatePrecision::compact, .gradients = GradientMode::released},
                         std::make_shared<HostMomentum>(true, rates), model.context());
  FP8Optimizer in_fp32(exact.parameters(), {}, std::make_shared<HostMomentum>(false, rates), exact.context());
  EXPECT_EQ(optimizer.state_bytes(), 8192 * (3 + 4) + 3 * 64);
  for (int step = 0; step < 10; ++step) {
    write_gradients(model, step);
    write_gradients(exact, step);
    take_all(optimizer, model, step);
    optimizer.step();
    in_fp32.step();
  }
  for (const int index : {0, 1}) {
    const std::string& name = model[index].parameter.name;
    EXPECT_LT(displacement_error(model[index].initial.read(), optimizer.read_master(name),
                                 in_fp32.read_master(name)),
              0.002);
  }
}

}  // namespace
}  // namespace fp8opt::test
