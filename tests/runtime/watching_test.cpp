// What a long run is watched by: each tensor's norm, the loss, and the guard against spikes.
#include <gmock/gmock.h>

#include <cmath>

#include "tests/checkpoint/scratch.h"
#include "tests/runtime/taken_gradients.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

using testing::ElementsAre;
using testing::Pair;

// Gradients of 3, 2 and 1 in each of 40000, 9 and 4 elements, times the step's number and the loss scale
// of 8.
class TensorNorms : public testing::TestWithParam<GradientMode> {
 protected:
  Config config() const {
    return {.loss_scale = {.initial = 8}, .gradients = GetParam(), .tensor_norm_history = 2};
  }

  void give(FP8Optimizer& optimizer, float step) {
    model_[0].grad.write(std::vector<float>(40000, 24 * step));
    model_[1].grad.write(std::vector<float>(9, 16 * step));
    if (GetParam() == GradientMode::borrowed) return optimizer.set_grad("idle", {});
    take(optimizer, model_[1]);
    take(optimizer, model_[0]);
    optimizer.take_grad("idle", {});
  }

  Model model_{{"large", gaussian(40000, 1)}, {"small", gaussian(9, 2)}, {"idle", gaussian(4, 3)}};
};

TEST_P(TensorNorms, AreInTheLastReportsAndTheirCheckpoint) {
  const Scratch scratch;
  model_[1].parameter.expert = 3;
  FP8Optimizer optimizer = model_.optimizer(config());
  for (const float step : {1.0F, 2.0F, 3.0F}) {
    give(optimizer, step);
    if (step == 2) optimizer.report_loss(2.5F);
    optimizer.step();
    EXPECT_DOUBLE_EQ(optimizer.last_step().grad_norm, step * std::hypot(600, 6));
  }
  optimizer.save(scratch / "run");
  const FP8Optimizer resumed({scratch / "run"}, model_.parameters(), config(), model_.context());
  for (const std::vector<StepReport>& history : {optimizer.history(), resumed.history()}) {
    ASSERT_EQ(history.size(), 3);
    EXPECT_THAT(history[0].tensor_norms, ElementsAre());
    EXPECT_THAT(history[1].tensor_norms, ElementsAre(Pair("large", 1200), Pair("small[expert 3]", 12)));
    EXPECT_THAT(history[2].tensor_norms, ElementsAre(Pair("large", 1800), Pair("small[expert 3]", 18)));
    EXPECT_THAT((std::vector{history[0].loss, history[1].loss, history[2].loss}),
                ElementsAre(std::nullopt, 2.5, std::nullopt));
  }
  EXPECT_EQ(resumed.last_step().tensor_norms, optimizer.history()[2].tensor_norms);
}

INSTANTIATE_TEST_SUITE_P(EveryMode, TensorNorms,
                         testing::Values(GradientMode::borrowed, GradientMode::held, GradientMode::released));

TEST(MeasuredStep, HasTheLossAndShowsEveryTensorThatOverflowed) {
  Model model{{"a", {0, 0}}, {"b", {0, 0}}, {"c", {0}}};
  FP8Optimizer optimizer = model.optimizer(
      {.loss_scale = {.dynamic = true, .initial = 4, .hysteresis = 1}, .tensor_norm_history = 1});
  model[0].grad.write({1, NAN});
  model[1].grad.write({12, 16});
  model[2].grad.write({INFINITY});
  const auto loss = make_buffer<float>({0});
  optimizer.report_loss(7.0F);
  optimizer.report_loss(loss.data());
  optimizer.measure();
  const StepReport measured = optimizer.measured();
  EXPECT_TRUE(throws_naming([&] { optimizer.report_loss(1.0F); }, {"report_loss", "between measure()"}));
  optimizer.apply();
  for (const StepReport& report : {measured, optimizer.last_step()}) {
    EXPECT_EQ(report.loss, 0.0);
    EXPECT_THAT(report.tensor_norms, ElementsAre(Pair("a", INFINITY), Pair("b", 5), Pair("c", INFINITY)));
  }
}

TEST(HistoryOfNorms, IsBoundedWhateverIsAskedFor) {
  CPU_ONLY();
  std::vector<TensorSpec> specs(2048);
  for (std::size_t index = 0; index < specs.size(); ++index) specs[index] = {std::to_string(index), {0}};
  const Model model(specs);
  FP8Optimizer optimizer = model.optimizer({.tensor_norm_history = 1000});
  for (int step = 0; step < 40; ++step) optimizer.step();
  std::size_t norms = 0;
  for (const StepReport& report : optimizer.history()) norms += report.tensor_norms.size();
  EXPECT_EQ(norms, 65536);
}

class SpikeGuard : public testing::Test {
 protected:
  // A letter for each step: 'a' if it was applied, 's' for a spike, and 'o' for anything else.
  std::string run(const std::vector<float>& norms) {
    std::string outcomes;
    for (const float norm : norms) {
      model_[0].grad.write({norm * optimizer_.loss_scale()});
      optimizer_.step();
      const SkipReason reason = optimizer_.last_step().skip_reason;
      outcomes += reason == SkipReason::none ? 'a' : reason == SkipReason::spike ? 's' : 'o';
    }
    return outcomes;
  }
  void settle() { EXPECT_EQ(run(std::vector<float>(60, 1)), std::string(60, 'a')); }

  Model model_{{"w", {0}}};
  const Config config_{.loss_scale = {.dynamic = true, .initial = 1024, .window = 7},
                       .gradient_clipping = 1,
                       .spike_threshold = 5};
  FP8Optimizer optimizer_ = model_.optimizer(config_);
};

TEST_F(SpikeGuard, SkipsAStepFarAboveTheRecentOnesAndChangesNothing) {
  settle();
  const std::vector<Bytes> before = model_.snapshot(optimizer_, {"m", "v"});
  const float scale = optimizer_.loss_scale();
  EXPECT_EQ(run({5.01F}), "s");
  EXPECT_TRUE(model_.snapshot(optimizer_, {"m", "v"}) == before);
  EXPECT_EQ(optimizer_.loss_scale(), scale);
  EXPECT_EQ(run({1e9F, 1, 4.9F, INFINITY, 0, 10}), "saaoas");  // the huge one has not blinded it
}

TEST_F(SpikeGuard, WaitsUntilItKnowsTheUsualNorm) { EXPECT_EQ(run({0, 0, 1e-3F, 1e-3F, 1}), "aaaaa"); }

TEST_F(SpikeGuard, TakesALastingJumpForTheNewLevel) {
  settle();
  EXPECT_EQ(run(std::vector<float>(16, 1e6F)), "ssss" + std::string(12, 'a'));
  EXPECT_EQ(run({1e7F}), "s");
}

TEST_F(SpikeGuard, LargeStepsThatKeepComingBecomeUsual) {
  settle();
  std::string outcomes;
  for (int pair = 0; pair < 60; ++pair) outcomes += run({20, 1});
  EXPECT_THAT(outcomes, testing::AllOf(testing::StartsWith("sasa"), testing::EndsWith(std::string(20, 'a'))));
}

TEST_F(SpikeGuard, GoesOnAfterAResume) {
  const Scratch scratch;
  settle();
  EXPECT_EQ(run({1e6F, 1e6F}), "ss");
  optimizer_.save(scratch / "run");
  optimizer_ = FP8Optimizer({scratch / "run"}, model_.parameters(), config_, model_.context());
  EXPECT_EQ(optimizer_.last_step().skip_reason, SkipReason::spike);
  EXPECT_EQ(run({1e6F, 1e6F, 1e6F}), "ssa");
}

}  // namespace
}  // namespace fp8opt::test
