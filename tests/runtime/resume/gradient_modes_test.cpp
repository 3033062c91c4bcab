// Checkpoints of runs whose gradients are held or released.
#include <gmock/gmock.h>

#include "tests/checkpoint/scratch.h"
#include "tests/runtime/resume/training.h"

namespace fp8opt::test {
namespace {

// A released gradient has a norm close to its mean, so this limit clips some tensor on most steps.
Config in_mode(GradientMode mode, DType held = DType::f32) {
  Config config = mixed_config(StatePrecision::compact);
  config.history_length = 20;
  config.gradients = mode;
  config.held_dtype = held;
  if (mode == GradientMode::released) {
    config.gradient_clipping = 0;
    config.tensor_clipping = 1.001;
  }
  return config;
}

class GradientModes : public testing::Test {
 protected:
  // Returns the history of the resumed run.
  std::vector<StepReport> expect_exact_resume(const Config& config, std::int64_t saved_step) {
    Model whole_model = mixed_model(1);
    FP8Optimizer whole = whole_model.optimizer(config);
    train_until(whole_model, whole, saved_step);
    whole.save(path_);
    train_until(whole_model, whole, 12);

    Model model = mixed_model(2);
    FP8Optimizer resumed = model.optimizer(config);
    train_until(model, resumed, 1);
    EXPECT_THAT(resumed.load(path_).changed_settings, testing::IsEmpty());
    train_until(model, resumed, 12);
    EXPECT_TRUE(everything(model, resumed) == everything(whole_model, whole)) << saved_step;
    return resumed.history();
  }

  // The step of a scalar weight under plain SGD, which is its clipped gradient.
  static float movement(Model& model, FP8Optimizer& optimizer, float grad) {
    const float before = model[0].weight.read()[0];
    model[0].grad.write({grad});
    optimizer.take_grad("w", model[0].grad.view());
    optimizer.step();
    return before - model[0].weight.read()[0];
  }

  Scratch scratch_;
  std::string path_ = scratch_ / "saved";
};

TEST_F(GradientModes, AReleasedRunResumesExactlyWithItsLimitsAndItsHistory) {
  for (const int saved_step : {2, 3, 7}) {
    const std::vector<StepReport> history = expect_exact_resume(in_mode(GradientMode::released), saved_step);
    ASSERT_EQ(history.size(), 12);
    EXPECT_FALSE(history[2].skipped);
    EXPECT_EQ(history[2].overflow_parameter, "fp8");
    EXPECT_EQ(history[2].grad_norm, INFINITY);
    EXPECT_TRUE(std::any_of(history.begin() + saved_step, history.end(),
                            [](const StepReport& step) { return step.clip_factor < 1; }));
  }
}

TEST_F(GradientModes, ARunThatIsHeldInE4m3ResumesExactly) {
  for (const int saved_step : {2, 3, 7}) {
    EXPECT_TRUE(expect_exact_resume(in_mode(GradientMode::held, DType::e4m3), saved_step).at(2).skipped);
  }
}

// Without clipping or overflows, the three modes have one trajectory.
TEST_F(GradientModes, ACheckpointMovesFromAnyModeToAnyOther) {
  const auto unclipped = [](GradientMode mode) {
    Config config = in_mode(mode);
    config.gradient_clipping = config.tensor_clipping = 0;
    return config;
  };
  Model whole_model = mixed_model(1);
  FP8Optimizer whole = whole_model.optimizer(unclipped(GradientMode::borrowed));
  train_until(whole_model, whole, 4);
  whole.save(path_);

  using enum GradientMode;
  for (const GradientMode mode : {held, released, borrowed, released, held, borrowed}) {
    Model model = mixed_model(2);
    FP8Optimizer optimizer(FromCheckpoint{path_}, model.parameters(), unclipped(mode), model.context());
    EXPECT_EQ(optimizer.config().gradients, mode);
    const std::int64_t last_step = steps_taken(whole) + 2;
    train_until(model, optimizer, last_step);
    train_until(whole_model, whole, last_step);
    EXPECT_TRUE(model.snapshot(optimizer, {"m", "v"}) == whole_model.snapshot(whole, {"m", "v"}));
    optimizer.save(path_);
  }
}

TEST_F(GradientModes, TheSavedClippingWinsOnlyWhereItIsOfTheSameKind) {
  Model model = mixed_model(1);
  const auto load_into = [&](GradientMode saved, GradientMode loaded) {
    model.optimizer(in_mode(saved)).save(path_);
    Config config = in_mode(loaded);
    (loaded == GradientMode::released ? config.tensor_clipping : config.gradient_clipping) = 3;
    FP8Optimizer optimizer = model.optimizer(config);
    const std::vector<std::string> changes = optimizer.load(path_).changed_settings;
    return std::tuple(optimizer.config().gradient_clipping, optimizer.config().tensor_clipping, changes);
  };
  using enum GradientMode;
  using testing::ElementsAre;
  using testing::FieldsAre;
  using testing::StartsWith;
  EXPECT_THAT(load_into(borrowed, held),
              FieldsAre(1.1, 0, ElementsAre(StartsWith("gradient_clipping: 1.1"))));
  EXPECT_THAT(load_into(released, released),
              FieldsAre(0, 1.001, ElementsAre(StartsWith("tensor_clipping: 1.001"))));
  const auto names_all =
      ElementsAre(StartsWith("gradient_clipping"), StartsWith("gradients"), StartsWith("tensor_clipping"));
  EXPECT_THAT(load_into(borrowed, released), FieldsAre(0, 3, names_all));
  EXPECT_THAT(load_into(released, borrowed), FieldsAre(3, 0, names_all));
}

TEST_F(GradientModes, TheMeanNormIsKeptOnlyByRunsThatFollowIt) {
  Config released = sgd(1);
  released.gradients = GradientMode::released;
  released.tensor_clipping = 2;
  Config held = sgd(1);
  held.gradients = GradientMode::held;
  Model model{{"w", {0}}};
  FP8Optimizer first = model.optimizer(released);
  movement(model, first, 1);
  first.save(path_);

  FP8Optimizer second = model.optimizer(released);
  second.load(path_);
  EXPECT_EQ(movement(model, second, 64), 2);

  FP8Optimizer between = model.optimizer(held);
  between.load(path_);
  between.save(path_);
  second.load(path_);
  EXPECT_EQ(movement(model, second, 64), 64);
}

}  // namespace
}  // namespace fp8opt::test
