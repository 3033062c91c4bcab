#include <gmock/gmock.h>

#include <array>

#include "fp8opt/rule.h"
#include "optimizer/state_layout.h"
#include "tests/checkpoint/sample.h"
#include "tests/checkpoint/scratch.h"
#include "tests/runtime/resume/training.h"
#include "tests/support/backend.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr std::array kStates{StatePrecision::fp32, StatePrecision::fp8, StatePrecision::lean,
                             StatePrecision::minimal, StatePrecision::compact};

class Resume : public testing::Test {
 protected:
  Scratch scratch_;
  std::string path_ = scratch_ / "last";
};

TEST_F(Resume, AtAnyStepInAnyStateEqualsAnUnbrokenRun) {
  constexpr int kSteps = 7;
  for (const StatePrecision state : kStates) {
    Model model = mixed_model(1);
    FP8Optimizer unbroken = model.optimizer(mixed_config(state));
    std::vector<std::vector<Bytes>> expected;
    for (int step = 0; step <= kSteps; ++step) {
      train_until(model, unbroken, step);
      unbroken.save(path_ + std::to_string(step));
      expected.push_back(everything(model, unbroken));
    }
    for (int step = 0; step < kSteps; ++step) {
      Model other = mixed_model(50);
      FP8Optimizer resumed = other.optimizer(mixed_config(state));
      train_until(other, resumed, 1);
      const LoadReport report = resumed.load(path_ + std::to_string(step));
      EXPECT_EQ(report.step, step);
      EXPECT_THAT(report.changed_settings, IsEmpty());
      EXPECT_TRUE(everything(other, resumed) == expected[step]) << detail::name_of(state) << " at " << step;
      train_until(other, resumed, kSteps);
      EXPECT_TRUE(everything(other, resumed) == expected[kSteps])
          << detail::name_of(state) << " from " << step;
    }
  }
}

TEST_F(Resume, ConstructingFromACheckpointReadsNoWeight) {
  for (const StatePrecision state : kStates) {
    Model model = mixed_model(1);
    FP8Optimizer first = model.optimizer(mixed_config(state));
    train_until(model, first, 5);
    first.save(path_, {.user_data = std::string("a\0b", 3), .rank_data = "mine"});

    Model raw = mixed_model(2);
    for (std::size_t index = 0; index + 1 < raw.size(); ++index) {
      raw[index].parameter.initial = {};
      raw[index].weight.write_code(0, 0xFFFFFFFF);
      if (raw[index].weight.view().scale_inv != nullptr) raw[index].weight.write_scale_inv(NAN);
    }
    const FP8Optimizer second(FromCheckpoint{path_}, raw.parameters(), mixed_config(state), raw.context());
    EXPECT_TRUE(everything(raw, second) == everything(model, first));
    EXPECT_EQ(second.last_load().user_data, std::string("a\0b", 3));
    EXPECT_THAT(second.last_load().rank_data, ElementsAre("mine"));
  }
}

TEST_F(Resume, ConstructingFromACheckpointInitializesOnlyWhatItLacks) {
  Model({{"old", {1, 2}}}).optimizer({}).save(path_);
  Model model{{"old", {NAN, NAN}}, {"new", {3}, DType::bf16}, {"unsaved", {4}}};
  model[2].parameter.frozen = true;
  model[2].parameter.save_frozen = false;
  const FP8Optimizer optimizer(FromCheckpoint{path_, {.partial = true}}, model.parameters(), {},
                               model.context());
  EXPECT_THAT(model[0].weight.read(), ElementsAre(1, 2));
  EXPECT_THAT(model[1].weight.read(), ElementsAre(3));
  EXPECT_THAT(model[2].weight.read(), ElementsAre(4));
  EXPECT_THAT(optimizer.last_load().missing, ElementsAre("new"));
}

// Half the spacing of the format at each value, or at the smallest normal one under the block's scale.
void expect_within_one_rounding(const std::vector<float>& actual, const std::vector<float>& saved,
                                int mantissa_bits) {
  float amax = 0;
  for (const float value : saved) amax = std::max(amax, std::abs(value));
  for (std::size_t i = 0; i < saved.size(); ++i) {
    ASSERT_NEAR(actual[i], saved[i],
                std::ldexp(std::max(std::abs(saved[i]), amax * 0x1p-11F), -mantissa_bits - 1))
        << i;
  }
}

// The unit of an integer master is under 1/16383 of its block's largest value. A root has six mantissa bits,
// and the largest direction is at least 7.5 units.
void expect_compact_rounding(const FP8Optimizer& loaded, const FP8Optimizer& saved) {
  const std::vector<float> master = saved.read_master("fp8");
  const float amax = std::abs(std::ranges::max(master, {}, [](float value) { return std::abs(value); }));
  EXPECT_THAT(loaded.read_master("fp8"), testing::Pointwise(testing::FloatNear(amax / 32767), master));
  expect_within_one_rounding(loaded.read_master("bf16"), saved.read_master("bf16"), 15);

  const std::vector<float> m = saved.read_slot("fp8", "m");
  const std::vector<float> v = saved.read_slot("fp8", "v");
  const std::vector<float> kept_m = loaded.read_slot("fp8", "m");
  const std::vector<float> kept_v = loaded.read_slot("fp8", "v");
  double largest = 0;
  for (std::size_t i = 0; i < m.size(); ++i)
    largest = std::max<double>(largest, std::abs(m[i]) / std::sqrt(kept_v[i]));
  for (std::size_t i = 0; i < m.size(); ++i) {
    ASSERT_NEAR(std::sqrt(kept_v[i]), std::sqrt(v[i]), std::sqrt(v[i]) * 0x1p-7) << i;
    ASSERT_NEAR(kept_m[i], m[i], largest / 15 * (std::sqrt(kept_v[i]) + saved.config().optimizer.eps)) << i;
  }
}

TEST_F(Resume, LoadsIntoAnotherPrecisionWithinOneRounding) {
  for (const StatePrecision from : kStates) {
    Model model = mixed_model(1);
    FP8Optimizer saved = model.optimizer(mixed_config(from));
    train_until(model, saved, 6);
    saved.save(path_);
    for (const StatePrecision to : kStates) {
      SCOPED_TRACE(fmt::format("{} to {}", detail::name_of(from), detail::name_of(to)));
      Model other = mixed_model(9);
      FP8Optimizer loaded = other.optimizer(mixed_config(to));
      loaded.load(path_);
      EXPECT_EQ(loaded.config().state, to);
      expect_within_one_rounding(other[0].weight.read(), loaded.read_master("fp8"), 3);
      if (to == StatePrecision::compact) {
        expect_compact_rounding(loaded, saved);
        continue;
      }
      const bool minimal = to == StatePrecision::minimal;
      const bool exact = to == StatePrecision::fp32;
      expect_within_one_rounding(loaded.read_master("fp8"), saved.read_master("fp8"),
                                 exact     ? 99
                                 : minimal ? 3
                                           : 10);
      expect_within_one_rounding(loaded.read_master("bf16"), saved.read_master("bf16"), minimal ? 7 : 99);
      expect_within_one_rounding(loaded.read_slot("fp8", "m"), saved.read_slot("fp8", "m"), exact ? 99 : 3);
      expect_within_one_rounding(loaded.read_slot("fp8", "v"), saved.read_slot("fp8", "v"),
                                 exact                       ? 99
                                 : to == StatePrecision::fp8 ? 10
                                                             : 3);
    }
  }
}

TEST_F(Resume, ANarrowerVarianceIsNeverRoundedToZero) {
  Model model{{"w", std::vector(4096, 1.0F)}};
  FP8Optimizer wide = model.optimizer({.state = StatePrecision::fp32});
  std::vector grad(4096, 1e-12F);
  grad[0] = 1;
  model[0].grad.write(grad);
  wide.step();
  wide.save(path_);
  for (const StatePrecision state : {StatePrecision::lean, StatePrecision::compact}) {
    FP8Optimizer narrow = model.optimizer({.state = state});
    narrow.load(path_);
    EXPECT_THAT(narrow.read_slot("w", "v"), Each(testing::Gt(0)));
  }
}

TEST_F(Resume, MastersRefreshedAfterALoadFollowTheNewWeights) {
  Model model{{"w", {0.9F}, DType::bf16}};
  FP8Optimizer optimizer = model.optimizer(sgd(0));
  optimizer.save(path_);
  optimizer.load(path_);
  model[0].weight.write({5});
  optimizer.refresh_masters();
  optimizer.step();
  EXPECT_THAT(model[0].weight.read(), ElementsAre(5));
}

TEST_F(Resume, MatchesByNameAndExpertWhateverTheOrder) {
  Model model{{"a", {1, 2}}, {"b\"/ü", {3, 4}}, {"e", {5}}, {"e", {6}}};
  model[2].parameter.expert = 0;
  model[3].parameter.expert = 1;
  model.optimizer({}).save(path_);
  Model other{{"e", {0}}, {"e", {0}}, {"b\"/ü", {0, 0}}, {"a", {0, 0}}};
  other[0].parameter.expert = 1;
  other[1].parameter.expert = 0;
  other.optimizer({}).load(path_);
  EXPECT_THAT(other[0].weight.read(), ElementsAre(6));
  EXPECT_THAT(other[1].weight.read(), ElementsAre(5));
  EXPECT_THAT(other[2].weight.read(), ElementsAre(3, 4));
  EXPECT_THAT(other[3].weight.read(), ElementsAre(1, 2));
}

TEST_F(Resume, ATiedWeightIsSavedOnceAndLoadsUnderEitherName) {
  const Model model{{"embed", {1, 2}}};
  std::vector<Parameter> tied(2, model.parameters()[0]);
  tied[1].name = "head";
  FP8Optimizer(tied, {}, model.context()).save(path_);
  EXPECT_EQ(read_manifest(path_).tensors.size(), 1U);
  Model other{{"head", {0, 0}}};
  other.optimizer({}).load(path_);
  EXPECT_THAT(other[0].weight.read(), ElementsAre(1, 2));
}

TEST_F(Resume, RestoresTheFloorAnOverrideAndHalfSpentHysteresis) {
  Model model{{"w", {1}}};
  FP8Optimizer first =
      model.optimizer({.loss_scale = {.dynamic = true, .initial = 256, .min = 128, .hysteresis = 2}});
  model[0].grad.write({INFINITY});
  first.step();
  first.override_loss_scale(32);
  first.save(path_);

  FP8Optimizer second = model.optimizer({.loss_scale = {.dynamic = true, .initial = 65536}});
  second.load(path_);
  EXPECT_EQ(second.loss_scale(), 32);
  second.override_loss_scale(std::nullopt);
  EXPECT_EQ(second.loss_scale(), 256);
  second.step();
  EXPECT_EQ(second.loss_scale(), 128);
  const auto step_and_wait = [&] {
    second.step();
    second.counts();
  };
  EXPECT_TRUE(throws_naming<LossScaleError>(step_and_wait, {"floor of 128"}));
  second.save(path_);
}

TEST_F(Resume, TheSavedSettingsWinUnlessTheCallerKeepsTheConfiguredOnes) {
  Model model{{"w", {0}}};
  Config config = sgd(1);
  config.gradient_clipping = 1;
  FP8Optimizer first = model.optimizer(config);
  first.set_lr(2);
  first.save(path_);

  config.gradient_clipping = 0.5;
  config.loss_scale.initial = 4;
  for (const bool keep : {false, true}) {
    FP8Optimizer second = model.optimizer(config);
    EXPECT_THAT(second.load(path_, {.keep_settings = keep}).changed_settings,
                ElementsAre(testing::StartsWith("loss_scale.initial: 1"),
                            testing::ContainsRegex("clipping: 1.* saved, 0.5 conf"),
                            "set_lr: 2 saved, 1 configured"));
    EXPECT_EQ(second.loss_scale(), keep ? 4 : 1);
    EXPECT_EQ(second.config().gradient_clipping, keep ? 0.5 : 1);
    model[0].grad.write({1024});
    second.step();
    EXPECT_NEAR(model[0].weight.read()[0], keep ? -0.5 : -2, 1e-6);
  }
}

TEST_F(Resume, AShorterHistoryKeepsTheNewestStepsAndNamesThatAreGone) {
  Model model = mixed_model(1);
  FP8Optimizer first = model.optimizer(mixed_config());
  train_until(model, first, 5);
  first.save(path_);
  const Model small{{"gain", gaussian(7, 1)}};
  FP8Optimizer second = small.optimizer({.history_length = 2});
  second.load(path_, {.partial = true});
  ASSERT_EQ(second.history().size(), 2U);
  EXPECT_EQ(second.history()[0].overflow_parameter, "fp8");
  EXPECT_EQ(second.last_step().step, 5);
}

TEST_F(Resume, ListsMissingExtraAndReshapedParameters) {
  Model({{"kept", {1}}, {"gone", {2}}, {"grown", {3}}}).optimizer({}).save(path_);
  Model model{{"kept", {7}}, {"new", {8}}, {"grown", {9, 9}}};
  FP8Optimizer optimizer = model.optimizer({});
  EXPECT_TRUE(throws_naming<CheckpointError>(
      [&] { optimizer.load(path_); },
      {"Missing from it: 'new'", "Extra in it: 'gone'", "grown is [1] there and [2] here"}));
  EXPECT_THAT(model[0].weight.read(), ElementsAre(7));

  const LoadReport report = optimizer.load(path_, {.partial = true});
  EXPECT_THAT(report.missing, ElementsAre("new"));
  EXPECT_THAT(report.extra, ElementsAre("gone"));
  EXPECT_THAT(report.reshaped, ElementsAre("grown"));
  EXPECT_THAT(model[0].weight.read(), ElementsAre(1));
  EXPECT_THAT(model[2].weight.read(), ElementsAre(9, 9));
}

TEST_F(Resume, WeightsAloneLoadIntoAnyOptimizer) {
  Model model = mixed_model(1);
  FP8Optimizer first = model.optimizer(mixed_config());
  train_until(model, first, 2);
  first.save(path_);
  first.save(scratch_ / "weights", {.optimizer_state = false});

  Config config = mixed_config();
  config.optimizer.type = OptimizerType::lion;
  for (const bool saved_without : {false, true}) {
    const Model other = mixed_model(3);
    FP8Optimizer lion = other.optimizer(config);
    EXPECT_TRUE(
        throws_naming<CheckpointError>([&] { lion.load(path_); }, {"'adamw'", "'lion'", "optimizer_state"}));
    const LoadReport report =
        saved_without ? lion.load(scratch_ / "weights") : lion.load(path_, {.optimizer_state = false});
    EXPECT_FALSE(report.optimizer_state);
    EXPECT_TRUE(other.snapshot(lion) == model.snapshot(first));
    EXPECT_EQ(steps_taken(lion), 0);
    EXPECT_THAT(lion.read_slot("fp8", "m"), Each(0));
  }
}

TEST_F(Resume, AWeightMayBeFrozenOrThawedBetweenRuns) {
  Model model = mixed_model(1);
  FP8Optimizer first = model.optimizer(mixed_config());
  train_until(model, first, 2);
  first.save(path_);

  Model other = mixed_model(2);
  other[0].parameter.frozen = true;
  other[4].parameter.frozen = false;
  FP8Optimizer second = other.optimizer(mixed_config());
  train_until(other, second, 2);
  second.load(path_);
  EXPECT_EQ(other[0].weight.read(), model[0].weight.read());
  EXPECT_EQ(second.read_master("frozen"), model[4].weight.read());
  EXPECT_THAT(second.read_slot("frozen", "m"), Each(0));
  EXPECT_EQ(second.counts("frozen").updates, 0);
}

// Its step size halves on every step, and is state that only its hooks can save.
class Halving final : public Optimizer {
 public:
  std::string name() const override { return "halving"; }
  std::vector<std::string> slots() const override { return {"last_grad"}; }

  void step(const std::vector<OptimizerTensor>& tensors, const Context& context) override {
    const auto device = detail::make_device(context);
    for (const OptimizerTensor& tensor : tensors) {
      if (tensor.size == 0) continue;
      device->upload(tensor.master, &size_, sizeof size_);
      device->copy(tensor.slots[0], tensor.grad, tensor.size * sizeof(float));
    }
    size_ /= 2;
  }

  std::string save_state() const override { return fmt::format("{}", size_); }
  void load_state(const std::string& bytes) override {
    if (refuses) throw CheckpointError("not today");
    size_ = std::stof(bytes);
  }

  bool refuses = false;

 private:
  float size_ = 1;
};

TEST_F(Resume, ASubclassResumesExactlyAndMayRefuse) {
  Model model = mixed_model(1);
  FP8Optimizer first(model.parameters(), mixed_config(), std::make_shared<Halving>(), model.context());
  train_until(model, first, 2);
  first.save(path_);
  train_until(model, first, 6);

  Model other = mixed_model(2);
  const auto halving = std::make_shared<Halving>();
  FP8Optimizer second(other.parameters(), mixed_config(), halving, other.context());
  const std::vector<Bytes> before = everything(other, second, {"last_grad"});
  halving->refuses = true;
  EXPECT_TRUE(throws_naming<CheckpointError>([&] { second.load(path_); }, {"not today"}));
  EXPECT_TRUE(everything(other, second, {"last_grad"}) == before);
  halving->refuses = false;
  second.load(path_);
  train_until(other, second, 6);
  EXPECT_TRUE(everything(other, second, {"last_grad"}) == everything(model, first, {"last_grad"}));
}

struct Averaging {
  static constexpr const char* name = "averaging";
  static constexpr std::array slots{Slot{"mean", SlotKind::momentum}};

  template <class Real>
  void operator()(const RuleStep<Real>& step, Real& weight, const Real& grad, Real* state) const {
    state[0] = fma(step.beta1, state[0], grad);
    weight -= step.lr * state[0];
  }
};

TEST_F(Resume, ARuleResumesExactly) {
  CPU_ONLY();
  Model model = mixed_model(1, {});
  FP8Optimizer first(model.parameters(), mixed_config(), make_rule(Averaging{}, {.lr = 0.01}));
  train_until(model, first, 2);
  first.save(path_);
  train_until(model, first, 6);
  Model other = mixed_model(2, {});
  FP8Optimizer second(FromCheckpoint{path_}, other.parameters(), mixed_config(),
                      make_rule(Averaging{}, {.lr = 0.5}));
  train_until(other, second, 6);
  EXPECT_TRUE(everything(other, second, {"mean"}) == everything(model, first, {"mean"}));
}

}  // namespace
}  // namespace fp8opt::test
