// Stages of training, and settings that belong to the precision.
#include <gmock/gmock.h>

#include <cstddef>

#include "fp8opt/c.h"
#include "tests/checkpoint/scratch.h"
#include "tests/runtime/resume/training.h"
#include "tests/support/errors.h"
#include "tests/support/warnings.h"

namespace fp8opt::test {
namespace {

// A line from `lr` down to 0 at `total`, after two steps of warmup.
Config decaying(double lr, std::int64_t total) {
  Config config = mixed_config(StatePrecision::fp32);
  config.optimizer.lr = lr;
  config.schedule = {
      .type = ScheduleType::warmup_decay, .linear_warmup = true, .warmup_steps = 2, .total_steps = total};
  return config;
}

// DeepSpeed's WarmupDecayLR, whose counter lags one behind the applied steps.
double decayed(double lr, std::int64_t total, std::int64_t applied) {
  const double k = std::max(0.0, static_cast<double>(applied - 1));
  return lr * (k < 2 ? k / 2 : (static_cast<double>(total) - k) / static_cast<double>(total - 2));
}

class Stages : public testing::Test {
 protected:
  // Six of its eight steps are applied.
  Stages() {
    train_until(first_model_, first_, 8);
    first_.save(stage1_);
  }

  Scratch scratch_;
  std::string stage1_ = scratch_ / "stage1";
  std::string stage2_ = scratch_ / "stage2";
  Model first_model_ = mixed_model(1);
  FP8Optimizer first_ = first_model_.optimizer(decaying(0.5, 10));
  Model model_ = mixed_model(2);
  FP8Optimizer second_ = model_.optimizer(decaying(0.25, 18));
};

TEST_F(Stages, ANewOneKeepsTheStateAndCountsItsScheduleFromTheLoad) {
  second_.load(stage1_, {.stage = 2});
  EXPECT_TRUE(model_.snapshot(second_, {"m", "v"}) == first_model_.snapshot(first_, {"m", "v"}));
  EXPECT_EQ(second_.loss_scale(), first_.loss_scale());
  for (int step = 0; step < 8; ++step) {
    train_until(model_, second_, 9 + step);
    EXPECT_DOUBLE_EQ(second_.last_step().lr, decayed(0.25, 18, step)) << step;
  }
  EXPECT_EQ(second_.last_step().step, 16);
  EXPECT_EQ(second_.counts("gain").updates, 14);
}

TEST_F(Stages, KeptSettingsAloneExtendTheSchedule) {
  second_.load(stage1_, {.keep_settings = true});
  EXPECT_DOUBLE_EQ(second_.lr(), decayed(0.25, 18, 6));

  second_.load(stage1_, {.stage = 2});
  train_until(model_, second_, 12);
  second_.save(stage2_);
  for (const int stage : {0, 2}) {
    FP8Optimizer longer = model_.optimizer(decaying(0.25, 34));
    longer.load(stage2_, {.keep_settings = true, .stage = stage});
    EXPECT_DOUBLE_EQ(longer.lr(), decayed(0.25, 34, 4));
  }
}

TEST_F(Stages, KeptSettingsWhoseScheduleIsOverPointToANewOne) {
  const auto warnings = collect_warnings();
  second_.load(stage1_, {.keep_settings = true});
  EXPECT_THAT(*warnings, testing::Each(testing::Not(testing::HasSubstr("LoadOptions::stage"))));
  model_.optimizer(decaying(0.25, 6)).load(stage1_, {.keep_settings = true});
  EXPECT_THAT(warnings->back(), testing::HasSubstr("LoadOptions::stage"));
}

TEST_F(Stages, ARestartWithOrWithoutTheOptionEqualsAnUnbrokenStage) {
  second_.load(stage1_, {.stage = 2});
  second_.set_lr(0.125);
  second_.save(stage2_ + "unstepped");
  train_until(model_, second_, 14);
  for (const int stage : {0, 2}) {
    std::string path = stage2_ + "unstepped";
    for (const int last_step : {9, 12, 14}) {
      Model model = mixed_model(3);
      FP8Optimizer restarted(FromCheckpoint{path, {.stage = stage}}, model.parameters(), decaying(0.25, 18),
                             model.context());
      EXPECT_THAT(restarted.last_load().changed_settings, testing::Each(testing::StartsWith("set_lr")));
      train_until(model, restarted, last_step);
      restarted.save(path = stage2_);
      EXPECT_EQ(everything(model, restarted) == everything(model_, second_), last_step == 14);
    }
  }
}

TEST_F(Stages, AThirdMayRepeatTheScheduleAndNoneGoesBack) {
  second_.load(stage1_, {.stage = 2});
  train_until(model_, second_, 13);
  second_.save(stage2_);
  second_.load(stage2_, {.stage = 3});
  train_until(model_, second_, 16);
  EXPECT_DOUBLE_EQ(second_.lr(), decayed(0.25, 18, 3));

  const std::vector<Bytes> before = everything(model_, second_);
  EXPECT_TRUE(throws_naming<CheckpointError>([&] { second_.load(stage2_, {.stage = 1}); },
                                             {"from stage 2", "earlier stage 1"}));
  EXPECT_TRUE(throws_naming([&] { second_.load(stage2_, {.stage = -1}); }, {"stage is -1"}));
  EXPECT_TRUE(everything(model_, second_) == before);

  second_.load(stage1_);
  EXPECT_TRUE(everything(model_, second_) == everything(first_model_, first_));
}

TEST_F(Stages, OneThatBeganFromWeightsAloneIsNotBegunAgain) {
  second_.load(stage1_, {.optimizer_state = false, .stage = 2});
  train_until(model_, second_, 7);
  second_.save(stage2_);
  FP8Optimizer restarted = model_.optimizer(decaying(0.25, 18));
  restarted.load(stage2_, {.stage = 2});
  EXPECT_DOUBLE_EQ(restarted.lr(), decayed(0.25, 18, 5));
}

TEST_F(Stages, ANewOptimizerWithALaterStagesSettingsCountsFromItsOwnStart) {
  second_.load(stage1_, {.stage = 2});
  FP8Optimizer fresh = model_.optimizer(second_.config());
  train_until(model_, fresh, 2);
  EXPECT_DOUBLE_EQ(fresh.lr(), decayed(0.25, 18, 2));
}

// The layout of release 1.0.
static_assert(sizeof(fp8opt_load_options) == 48 && offsetof(fp8opt_load_options, stage) == 16);

TEST_F(Stages, CStartsOneToo) {
  float weight[7] = {};
  const std::int64_t shape = 7;
  const fp8opt_parameter parameter{.name = "gain", .shape = &shape, .dimensions = 1, .weight = {weight}};
  const fp8opt_options options{.config_json =
                                   R"({"fp8opt": {"schedule": {"type": "warmup", "min_lr": 0.5}}})"};
  fp8opt_optimizer* optimizer = nullptr;
  ASSERT_EQ(fp8opt_create(&parameter, 1, &options, &optimizer), FP8OPT_OK);
  const fp8opt_load_options load{.partial = 1, .stage = 2};
  EXPECT_EQ(fp8opt_load(optimizer, stage1_.c_str(), &load, nullptr), FP8OPT_OK) << fp8opt_last_error();
  double lr = 0;
  EXPECT_EQ(fp8opt_lr(optimizer, nullptr, &lr), FP8OPT_OK);
  EXPECT_EQ(lr, 0.5);
  fp8opt_destroy(optimizer);
}

struct ScaledRun {
  const char* config;
  DType weight = DType::f32;
};

class SavedScaler : public testing::Test {
 protected:
  // The saved run has a rate of 0.5, and has moved its scale to 8 and overridden it with 2.
  FP8Optimizer resumed(const ScaledRun& saved, const ScaledRun& loading, const LoadOptions& options = {}) {
    const Model model{{"w", {1}, saved.weight}};
    FP8Optimizer first = model.optimizer(ResolvedConfig::from_json(saved.config).config);
    first.set_lr(0.5);
    first.set_loss_scale(8);
    first.override_loss_scale(2);
    first.save(path_);
    model_.emplace(std::vector<TensorSpec>{{"w", {0}, loading.weight}});
    FP8Optimizer second = model_->optimizer(ResolvedConfig::from_json(loading.config).config);
    second.load(path_, options);
    return second;
  }

  Scratch scratch_;
  std::string path_ = scratch_ / "last";
  std::optional<Model> model_;
};

constexpr const char* kPlain = "{}";
constexpr const char* kBf16 = "bf16: {enabled: true}";
constexpr const char* kFp16 = "fp16: {enabled: true}";
constexpr const char* kStaticFp16 = "fp16: {enabled: true, loss_scale: 128}";
constexpr const char* kDynamic = "fp8opt: {loss_scale: {dynamic: true, initial: 65536}}";
constexpr const char* kStatic = "fp8opt: {loss_scale: {initial: 128}}";

TEST_F(SavedScaler, OfAnotherPrecisionOrKindIsLeftOut) {
  const struct {
    ScaledRun saved;
    ScaledRun loading;
    float scale;
    bool dynamic;
  } cases[] = {{{kBf16}, {kFp16}, 65536, true},
               {{kBf16}, {kStaticFp16}, 128, false},
               {{kPlain}, {kFp16}, 65536, true},
               {{kFp16}, {kBf16}, 1, false},
               {{kFp16}, {kPlain}, 1, false},
               {{kStaticFp16}, {kBf16}, 1, false},
               {{kStaticFp16}, {kFp16}, 65536, true},
               {{kFp16}, {kStaticFp16}, 128, false},
               {{kPlain}, {kDynamic}, 65536, true},
               {{kPlain, DType::bf16}, {kStatic, DType::f16}, 128, false},
               {{kDynamic, DType::bf16}, {kDynamic, DType::f16}, 65536, true},
               {{kDynamic, DType::f16}, {kPlain, DType::bf16}, 1, false}};
  for (const auto& each : cases) {
    for (const bool keep : {false, true}) {
      SCOPED_TRACE(fmt::format("{} into {}, keep_settings {}", each.saved.config, each.loading.config, keep));
      FP8Optimizer optimizer = resumed(each.saved, each.loading, {.keep_settings = keep});
      EXPECT_EQ(optimizer.lr(), keep ? 1e-3 : 0.5);
      EXPECT_EQ(optimizer.loss_scale(), each.scale);
      (*model_)[0].grad.write({INFINITY});
      optimizer.step();
      optimizer.step();
      EXPECT_EQ(optimizer.loss_scale(), each.dynamic ? each.scale / 2 : each.scale);
    }
  }
}

TEST_F(SavedScaler, OfTheSamePrecisionIsRestoredEvenWhereNoneIsConfigured) {
  for (const char* loading : {kFp16, kDynamic, kPlain}) {
    FP8Optimizer optimizer = resumed({kFp16, DType::f16}, {loading, DType::f16});
    EXPECT_TRUE(optimizer.config().loss_scale.dynamic);
    EXPECT_EQ(optimizer.loss_scale(), 2);
    optimizer.override_loss_scale(std::nullopt);
    EXPECT_EQ(optimizer.loss_scale(), 8);
  }
}

TEST_F(SavedScaler, ThatIsLeftOutIsReportedAndLeavesThisRunsOverride) {
  FP8Optimizer optimizer = resumed({kBf16}, {kFp16});
  optimizer.override_loss_scale(512);
  EXPECT_THAT(optimizer.load(path_).changed_settings,
              testing::Contains("loss_scale.dynamic: false saved, true configured"));
  EXPECT_EQ(optimizer.loss_scale(), 512);
}

TEST(SavedDelayedScaling, CountsOnlyIfTheSavedRunUsedIt) {
  const Scratch scratch;
  for (const Scaling scaling : {Scaling::tensor_pow2, Scaling::delayed}) {
    Model model{{"w", {1}, DType::e4m3}};
    model[0].parameter.weight.scaling = scaling;
    model.optimizer({}).save(scratch / "last");
    model[0].parameter.weight.scaling = Scaling::delayed;
    FP8Optimizer optimizer = model.optimizer({.delayed_scaling = {.margin = 2}});
    optimizer.load(scratch / "last");
    EXPECT_EQ(optimizer.config().delayed_scaling.margin, scaling == Scaling::delayed ? 0 : 2);
  }
}

}  // namespace
}  // namespace fp8opt::test
