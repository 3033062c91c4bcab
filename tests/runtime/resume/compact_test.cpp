// What is particular to checkpoints of the compact state: packed moments, and masters of three bytes.
#include <gmock/gmock.h>

#include <array>

#include "fp8opt/rule.h"
#include "runtime/convert/convert.h"
#include "tests/checkpoint/sample.h"
#include "tests/checkpoint/scratch.h"
#include "tests/runtime/resume/training.h"
#include "tests/support/errors.h"
#include "tests/support/warnings.h"

namespace fp8opt::test {
namespace {

class CompactCheckpoint : public testing::Test {
 protected:
  // More than one chunk, and no whole number of blocks.
  static constexpr std::int64_t kLength = detail::kChunkElements + 4097;
  static constexpr std::int64_t kBlocks = kLength / 128 + 1;

  static Model model_of(DType weight, std::uint64_t seed) {
    return {{"w", gaussian(kLength, seed, 0.02), weight}};
  }

  // Gradients near eps make the root's offset matter.
  static void train(Model& model, FP8Optimizer& optimizer, int steps) {
    for (int step = 0; step < steps; ++step) {
      for (std::size_t index = 0; index < model.size(); ++index)
        model[index].grad.write(gaussian(kLength, 10 + optimizer.counts().applied, 1e-8));
      optimizer.step();
    }
  }

  Scratch scratch_;
  std::string path_ = scratch_ / "c";
  Config config_{.state = StatePrecision::compact};
};

TEST_F(CompactCheckpoint, HoldsEachByteOnceAndResumesExactly) {
  for (const auto& [weight, bytes] : {std::pair{DType::bf16, 5 * kLength + 2 * kBlocks},
                                      {DType::f16, 5 * kLength + 2 * kBlocks},
                                      {DType::e4m3, 4 * kLength + 3 * kBlocks},
                                      {DType::f32, 6 * kLength + 2 * kBlocks}}) {
    SCOPED_TRACE(detail::name_of(weight));
    Model model = model_of(weight, 1);
    FP8Optimizer first = model.optimizer(config_);
    train(model, first, 2);
    first.save(path_, {.background = true});
    train(model, first, 2);
    first.wait_for_save();
    EXPECT_EQ(read_manifest(path_).tensors[0].bytes(), bytes);

    Model other = model_of(weight, 2);
    FP8Optimizer second(FromCheckpoint{path_}, other.parameters(), config_, other.context());
    train(other, second, 2);
    EXPECT_TRUE(everything(other, second) == everything(model, first));
  }
}

TEST_F(CompactCheckpoint, WarnsOnceOfBetasThatDoNotSuit) {
  const auto warnings = collect_warnings();
  const auto count = [&] {
    return std::ranges::count_if(
        *warnings, [](const std::string& line) { return line.find("root of beta2") != std::string::npos; });
  };
  Model model = model_of(DType::bf16, 1);
  config_.optimizer.beta2 = 0.82;
  FP8Optimizer usual = model.optimizer(config_);
  model.optimizer({.optimizer = {{.beta2 = 0.8}}});
  EXPECT_EQ(count(), 0);

  Config unusual = config_;
  unusual.optimizer.beta2 = 0.8;
  FP8Optimizer warned = model.optimizer(unusual);
  warned.save(path_);
  warned.load(path_);
  EXPECT_EQ(count(), 1);
  usual.load(path_);
  EXPECT_EQ(count(), 2);

  config_.schedule = {.type = ScheduleType::one_cycle, .cycle_momentum = true, .max_momentum = 0.95};
  config_.schedule.total_steps = 2 * config_.schedule.warmup_steps;
  model.optimizer(config_);
  EXPECT_EQ(count(), 3);

  config_.optimizer.beta2 = 0.999;
  model.optimizer(config_);
  EXPECT_EQ(count(), 3);
  config_.schedule.momentum_step_rate = 0.01;
  config_.schedule.step_size = 10;
  model.optimizer(config_);
  model.optimizer({.optimizer = {{.beta1 = 0.99}}, .state = StatePrecision::compact});
  EXPECT_EQ(count(), 5);
}

// With no gradient, a step multiplies m by the new beta1. Rounding is without bias, so the sums show that.
TEST_F(CompactCheckpoint, MomentsKeepTheirValuesUnderOtherBetasAndEps) {
  Model model = model_of(DType::bf16, 1);
  FP8Optimizer first = model.optimizer(config_);
  model[0].grad.write(std::vector(kLength, 1e-8F));
  first.step();
  first.save(path_);

  config_.optimizer.beta1 = 0.5;
  config_.optimizer.beta2 = 0.9;
  config_.optimizer.eps = 1e-6;
  FP8Optimizer second(FromCheckpoint{path_, {.keep_settings = true}}, model.parameters(), config_,
                      model.context());
  EXPECT_EQ(second.read_slot("w", "m"), first.read_slot("w", "m"));
  EXPECT_EQ(second.read_slot("w", "v"), first.read_slot("w", "v"));
  second.zero_grad();
  second.step();
  EXPECT_NEAR(mean(second.read_slot("w", "m")), 0.5 * 0.1 * 1e-8, 5e-12);
}

TEST_F(CompactCheckpoint, ComesBackFromFp32StateWithTheSameValues) {
  for (const DType weight : {DType::bf16, DType::f16, DType::e4m3}) {
    Model model = model_of(weight, 1);
    FP8Optimizer first = model.optimizer(config_);
    train(model, first, 3);
    first.save(path_);
    Model wide = model_of(weight, 2);
    FP8Optimizer(FromCheckpoint{path_}, wide.parameters(), {.state = StatePrecision::fp32}, wide.context())
        .save(scratch_ / "wide");
    Model other = model_of(weight, 3);
    const FP8Optimizer back(FromCheckpoint{scratch_ / "wide"}, other.parameters(), config_, other.context());
    EXPECT_EQ(back.read_master("w"), first.read_master("w"));
    EXPECT_EQ(back.read_slot("w", "m"), first.read_slot("w", "m"));
    EXPECT_EQ(back.read_slot("w", "v"), first.read_slot("w", "v"));
    EXPECT_EQ(other[0].weight.read(), model[0].weight.read());
  }
}

TEST_F(CompactCheckpoint, WeightsAloneLeaveTheMomentsAsTheyWere) {
  Model model = model_of(DType::bf16, 1);
  FP8Optimizer optimizer = model.optimizer(config_);
  train(model, optimizer, 1);
  const std::vector<Bytes> weights = model.snapshot(optimizer);
  optimizer.save(path_);
  optimizer.save(scratch_ / "weights", {.optimizer_state = false});
  EXPECT_EQ(read_manifest(scratch_ / "weights").tensors[0].bytes(), 3 * kLength);
  convert_checkpoint(*detail::open_checkpoint(scratch_ / "weights"), scratch_ / "converted",
                     {.state = StatePrecision::compact});
  for (const std::string& path : {path_, scratch_ / "weights", scratch_ / "converted"}) {
    train(model, optimizer, 2);
    const std::vector<float> m = optimizer.read_slot("w", "m");
    optimizer.load(path, {.optimizer_state = false});
    EXPECT_TRUE(model.snapshot(optimizer) == weights);
    EXPECT_EQ(optimizer.read_slot("w", "m"), m);
  }
}

TEST_F(CompactCheckpoint, APartialLoadLeavesTheOtherTensorsMoments) {
  Model saved = model_of(DType::bf16, 1);
  FP8Optimizer first = saved.optimizer(config_);
  train(saved, first, 1);
  first.save(path_);
  Model model{{"new", gaussian(kLength, 2), DType::bf16}, {"w", gaussian(kLength, 3), DType::bf16}};
  FP8Optimizer second = model.optimizer(config_);
  train(model, second, 3);
  const std::vector<float> m = second.read_slot("new", "m");
  second.load(path_, {.partial = true});
  EXPECT_EQ(second.read_slot("new", "m"), m);
  EXPECT_EQ(second.read_slot("w", "m"), first.read_slot("w", "m"));
}

// One master in 256 lies midway between two weights.
TEST_F(CompactCheckpoint, AWeightKeepsItsBitsWhenFrozenAndHasNoMomentsWhenThawed) {
  for (const DType weight : {DType::bf16, DType::f16}) {
    Model model = model_of(weight, 1);
    FP8Optimizer optimizer = model.optimizer(config_);
    train(model, optimizer, 1);
    optimizer.save(path_);
    Model frozen = model_of(weight, 2);
    frozen[0].parameter.frozen = true;
    FP8Optimizer(FromCheckpoint{path_}, frozen.parameters(), config_, frozen.context()).save(path_);
    EXPECT_EQ(frozen[0].weight.read(), model[0].weight.read());

    optimizer.load(path_);
    EXPECT_EQ(optimizer.read_master("w"), frozen[0].weight.read());
    EXPECT_THAT(optimizer.read_slot("w", "m"), testing::Each(0));
    EXPECT_THAT(optimizer.read_slot("w", "v"), testing::Each(0));
  }
}

// With a beta2 of 3/4 and gradients of 2, no root has to be rounded, nor any direction once eps is
// negligible.
TEST_F(CompactCheckpoint, CopiesOfATiedWeightHaveToAgreeInTheirMoments) {
  config_.optimizer = {{.lr = 0, .beta1 = 0.5, .beta2 = 0.75, .eps = 0x1p-60}};
  const std::vector start(kLength, 1.0F);
  Model tied{{"embedding", start, DType::bf16}};
  std::vector<Parameter> names(2, tied[0].parameter);
  names[1].name = "head";
  FP8Optimizer optimizer(names, config_, tied.context());
  for (const float last : {2.0F, -2.0F}) {
    Model apart{{"embedding", start, DType::bf16}, {"head", start, DType::bf16}};
    FP8Optimizer saved = apart.optimizer(config_);
    std::vector grad(kLength, 2.0F);
    apart[0].grad.write(grad);
    grad.back() = last;
    apart[1].grad.write(grad);
    saved.step();
    saved.save(path_);
    if (last > 0) {
      optimizer.load(path_);
    } else {
      EXPECT_TRUE(throws_naming<CheckpointError>([&] { optimizer.load(path_); }, {"'head'", "moments"}));
    }
    EXPECT_THAT(optimizer.read_slot("head", "m"), testing::Each(1));
  }
}

// Adam's decay joins the gradient, whose square then overflows. At a rate of 0 the master stays finite.
TEST_F(CompactCheckpoint, SaysWhenAMomentIsNotFinite) {
  std::vector start(kLength, 1.0F);
  start.back() = 1e30F;
  Model model{{"w", start}};
  Config config{.optimizer = {{.lr = 0, .weight_decay = 1}, OptimizerType::adam},
                .state = StatePrecision::fp32};
  FP8Optimizer wide = model.optimizer(config);
  wide.step();
  wide.save(path_);

  config.state = StatePrecision::compact;
  FP8Optimizer optimizer = model.optimizer(config);
  optimizer.save(scratch_ / "fresh");
  EXPECT_TRUE(read_manifest(scratch_ / "fresh").finite);
  optimizer.load(path_);
  optimizer.save(path_);
  EXPECT_EQ(optimizer.read_master("w"), start);
  EXPECT_FALSE(read_manifest(path_).finite);
}

struct NamedLikeAdamW {
  static constexpr const char* name = "adamw";
  static constexpr std::array slots{Slot{"m", SlotKind::momentum}, Slot{"v", SlotKind::variance}};

  template <class Real>
  void operator()(const RuleStep<Real>& /*step*/, Real& /*weight*/, const Real& grad, Real* state) const {
    state[0] = grad;
    state[1] = grad * grad;
  }
};

TEST_F(CompactCheckpoint, ConvertingDoesNotPackTheSlotsOfAUsersRule) {
  CPU_ONLY();
  const Model model = model_of(DType::bf16, 1);
  FP8Optimizer(model.parameters(), {}, make_rule(NamedLikeAdamW{}, {})).save(path_);
  const detail::Manifest converted = convert_checkpoint(
      *detail::open_checkpoint(path_), scratch_ / "converted", {.state = StatePrecision::compact});
  EXPECT_EQ(converted.tensors[0].bytes(), (3 + 1 + 2) * kLength + 2 * kBlocks);
}

}  // namespace
}  // namespace fp8opt::test
