// The order of the adapter's work among streams, on a model of them, which needs no GPU.
#include <gtest/gtest.h>
#include <torch/optim/sgd.h>

#include <functional>
#include <map>

#include "fp8opt/torch.h"
#include "tests/checkpoint/scratch.h"
#include "tests/torch/stream_model.h"

namespace fp8opt::test {
namespace {

class Streams : public testing::Test {
 protected:
  Streams() {
    parameters_.insert("w", torch::ones({4}).requires_grad_());
    parameters_["w"].mutable_grad() = torch::ones({4});
    config_.state = StatePrecision::fp32;
  }

  // The factory runs within the constructor, so it sees the optimizer's stream.
  TorchOptimizer make_optimizer() {
    TorchOptions options;
    options.optimizer = [this](const NamedTensors& masters) {
      own_ = model_.current();
      return std::make_shared<torch::optim::SGD>(masters.values(), 0.5);
    };
    return {parameters_, config_, options};
  }

  StreamModel model_;
  NamedTensors parameters_;
  Config config_;
  c10::StreamId own_ = -1;
};

TEST_F(Streams, AnOptimizerMadeOnTheLegacyStreamJoinsACapture) {
  TorchOptimizer optimizer = make_optimizer();
  model_.switch_to_new_stream();
  model_.begin_capture();
  optimizer.step();
  EXPECT_TRUE(model_.is_captured(own_));
}

TEST_F(Streams, TheConstructorFollowsWhatWroteTheWeights) {
  const int initialization = model_.launch(StreamModel::kLegacy);
  const TorchOptimizer optimizer = make_optimizer();
  EXPECT_TRUE(model_.follows(own_, initialization));
  EXPECT_EQ(model_.current(), StreamModel::kLegacy);
}

TEST_F(Streams, CallsThatQueueWorkAreOrderedBothWays) {
  const Scratch scratch;
  TorchOptimizer optimizer = make_optimizer();
  const std::vector<std::pair<const char*, std::function<void()>>> calls{
      {"backward", [&] { optimizer.backward(parameters_["w"].sum()); }},
      {"report_loss", [&] { optimizer.report_loss(1); }},
      {"report_loss of a tensor", [&] { optimizer.report_loss(parameters_["w"].sum()); }},
      {"measure", [&] { optimizer.measure(); }},
      {"skip", [&] { optimizer.skip(); }},
      {"a refused apply", [&] { EXPECT_THROW(optimizer.apply(), ArgumentError); }},
      {"step", [&] { optimizer.step(); }},
      {"set_lr", [&] { optimizer.set_lr(0.25); }},
      {"set_lr of a group", [&] { optimizer.set_lr("", 0.25); }},
      {"set_loss_scale", [&] { optimizer.set_loss_scale(2); }},
      {"override_loss_scale", [&] { optimizer.override_loss_scale(2); }},
      {"refresh_masters", [&] { optimizer.refresh_masters(); }},
      {"save", [&] { optimizer.save(scratch / "run"); }},
      {"wait_for_save", [&] { optimizer.wait_for_save(); }},
      {"load", [&] { optimizer.load(scratch / "run"); }}};
  for (const auto& [name, call] : calls) {
    model_.switch_to_new_stream();
    const c10::StreamId caller = model_.current();
    const int callers_kernel = model_.launch(caller);
    const int own_kernel = model_.launch(own_);
    call();
    EXPECT_TRUE(model_.follows(own_, callers_kernel)) << name;
    EXPECT_TRUE(model_.follows(caller, own_kernel)) << name;
    EXPECT_EQ(model_.current(), caller) << name;
  }
}

TEST_F(Streams, GettersFollowAReplay) {
  TorchOptimizer optimizer = make_optimizer();
  optimizer.measure();
  const std::map<std::string, std::function<void()>> getters{
      {"core", [&] { optimizer.core(); }},
      {"counts", [&] { optimizer.counts(); }},
      {"counts of a parameter", [&] { optimizer.counts("w"); }},
      {"history", [&] { optimizer.history(); }},
      {"last_step", [&] { optimizer.last_step(); }},
      {"loss_scale", [&] { optimizer.loss_scale(); }},
      {"lr", [&] { optimizer.lr(); }},
      {"measured", [&] { optimizer.measured(); }},
      {"read_master", [&] { optimizer.read_master("w"); }},
      {"read_slot", [&] { EXPECT_THROW(optimizer.read_slot("w", "m"), ArgumentError); }},
      {"summary", [&] { optimizer.summary(); }},
      {"times", [&] { optimizer.times(); }}};
  model_.switch_to_new_stream();
  for (const auto& [name, getter] : getters) {
    const int replay = model_.launch(model_.current());
    getter();
    EXPECT_TRUE(model_.follows(own_, replay)) << name;
  }
}

TEST_F(Streams, AStepAfterAReplaySetsItsOwnGradientsAgain) {
  config_.optimizer.type = OptimizerType::sgd;
  config_.optimizer.lr = 0.5;
  detail::TorchParameters followed(parameters_, {});
  FP8Optimizer optimizer(followed.described(), config_);
  followed.follow_gradients(optimizer, /*capturing=*/true);
  followed.follow_gradients(optimizer, /*capturing=*/false);

  const torch::Tensor graphs_gradient = torch::full({4}, 8.0);
  optimizer.set_grad("w", {graphs_gradient.data_ptr(), DType::f32});  // as a replay does
  followed.follow_gradients(optimizer, /*capturing=*/false);
  optimizer.step();
  EXPECT_EQ(optimizer.read_master("w"), std::vector<float>(4, 0.5));
}

// The gradient is freed after the hook, so the pass must not go on before the optimizer has read it.
TEST_F(Streams, AHookIsOrderedBothWaysWithTheBackwardPass) {
  config_.gradients = GradientMode::held;
  const TorchOptimizer optimizer = make_optimizer();
  model_.switch_to_new_stream();
  const c10::StreamId pass = model_.current();
  const int gradients_kernel = model_.launch(pass);
  const int own_kernel = model_.launch(own_);
  parameters_["w"].sum().backward();
  EXPECT_TRUE(model_.follows(own_, gradients_kernel));
  EXPECT_TRUE(model_.follows(pass, own_kernel));
  EXPECT_EQ(model_.current(), pass);
}

}  // namespace
}  // namespace fp8opt::test
