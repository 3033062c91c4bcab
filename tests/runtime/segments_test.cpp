// A step in several segments, each with its own optimizer, against one FP8Optimizer for each.
#include <gtest/gtest.h>

#include <cmath>

#include "runtime/step/masters.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

// Moves each master to its gradient.
class Follower final : public Optimizer {
 public:
  std::string name() const override { return "follower"; }
  void step(const std::vector<OptimizerTensor>& tensors, const Context& context) override {
    for (const OptimizerTensor& tensor : tensors) {
      if (!tensor.has_grad) continue;
      detail::make_device(context)->copy(tensor.master, tensor.grad, tensor.size * sizeof(float));
    }
  }
};

class Segments : public testing::Test {
 protected:
  // The subclass needs fp32 masters, which tensors this small have in any state.
  static Model make_model() {
    Model model{{"adamw.0", gaussian(20000, 1), DType::e4m3}, {"adamw.1", gaussian(100, 2), DType::bf16},
                {"own.0", gaussian(300, 3), DType::e4m3},     {"own.1", gaussian(50, 4), DType::f32},
                {"adam.0", gaussian(9000, 5), DType::bf16},   {"adam.1", gaussian(30001, 6), DType::e4m3}};
    for (std::size_t index = 0; index < model.size(); ++index) {
      model[index].grad.write(gaussian(model[index].parameter.shape[0], 10 + index));
    }
    return model;
  }

  static Config config_of(OptimizerType type) {
    Config config{.optimizer = OptimizerConfig{{.lr = 0.01, .weight_decay = 0.5}}};
    config.optimizer.type = type;
    return config;
  }

  Model model_ = make_model();
  const Config config_ = config_of(OptimizerType::adamw);
  const detail::Algorithm adamw_{config_.optimizer};
  const detail::Algorithm own_{std::make_shared<Follower>()};
  const detail::Algorithm adam_{config_of(OptimizerType::adam).optimizer};

  const detail::Ranks ranks_{model_.context()};
  detail::ParameterTable table_{model_.parameters(), config_, *ranks_.device()};
  const detail::Sharding sharding_{ranks_, table_, adamw_, config_, detail::Start::from_weights};
  detail::StateStore store_{ranks_.device(), table_, sharding_, adamw_, config_};
  detail::StepState state_{ranks_, sharding_, store_, config_};
  detail::Stepper stepper_{ranks_,    table_,
                           sharding_, store_,
                           state_,    {{{0, 2}, adamw_}, {{2, 4}, own_}, {{4, 4}, adamw_}, {{4, 6}, adam_}}};
  detail::Masters masters_{ranks_, table_, sharding_, store_, state_, stepper_, detail::Start::from_weights};
};

TEST_F(Segments, EachGetsTheBitsOfItsOwnOptimizer) {
  Model apart = make_model();
  const auto two_from = [&](int first) {
    return std::vector{apart[first].parameter, apart[first + 1].parameter};
  };
  FP8Optimizer optimizers[] = {{two_from(0), config_, apart.context()},
                               {two_from(2), config_, std::make_shared<Follower>(), apart.context()},
                               {two_from(4), config_of(OptimizerType::adam), apart.context()}};
  for (int step = 0; step < 3; ++step) {
    stepper_.step();
    for (FP8Optimizer& optimizer : optimizers) optimizer.step();
  }
  for (const detail::Entry& entry : table_.entries()) {
    SCOPED_TRACE(entry.label);
    const std::vector<float> master = store_.read_master(entry);
    EXPECT_EQ(master, optimizers[entry.index / 2].read_master(entry.parameter.name));
    EXPECT_NE(master, model_[entry.index].initial.read());
    EXPECT_EQ(model_[entry.index].weight.read(), apart[entry.index].weight.read());
  }
}

TEST_F(Segments, ShareOneNorm) {
  const Model whole = make_model();
  FP8Optimizer optimizer = whole.optimizer(config_);
  optimizer.step();
  stepper_.measure();
  EXPECT_EQ(stepper_.measured().grad_norm, optimizer.last_step().grad_norm);
}

TEST_F(Segments, AnOverflowInOneSkipsAllAndNamesTheFirst) {
  const std::vector<float> before = model_[0].weight.read();
  model_[3].grad.write(std::vector<float>(50, NAN));
  model_[4].grad.write(std::vector<float>(9000, INFINITY));
  stepper_.step();
  EXPECT_EQ(state_.last_step(stepper_.read_scalars()).overflow_parameter, "own.1");
  EXPECT_EQ(model_[0].weight.read(), before);
  EXPECT_EQ(state_.parameter(4).overflows, 1);
  EXPECT_EQ(state_.parameter(5).overflows, 0);
}

}  // namespace
}  // namespace fp8opt::test
