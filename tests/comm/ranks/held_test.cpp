// Held and released gradients on many ranks, against the reduction of borrowed ones.
#include <gmock/gmock.h>

#include <cmath>

#include "tests/comm/support/rank_model.h"
#include "tests/comm/support/ranks.h"
#include "tests/comm/support/spy.h"
#include "tests/runtime/taken_gradients.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

Context reducing(std::int64_t bucket_bytes = 6000) {
  Context context = world_context();
  context.data_parallel = context.world;
  context.reduce_gradients = true;
  context.bucket_bytes = bucket_bytes;
  return context;
}

// With an expert on every rank, one on every second, and one on each alone.
std::vector<Spec> layers_and_experts(DType grad) {
  std::vector<Spec> specs{
      {.name = "embedding", .shape = {70, 101}, .weight = DType::bf16},
      {.name = "norm", .shape = {33}},
      {.name = "everywhere", .shape = {700}, .expert = 0},
      {.name = "up", .shape = {48, 128}, .weight = DType::e4m3},
      {.name = "half", .shape = {40, 128}, .expert = this_rank() % 2, .weight = DType::bf16},
      {.name = "bias", .shape = {300}},
      {.name = "own", .shape = {36, 128}, .expert = this_rank(), .weight = DType::bf16},
      {.name = "head", .shape = {200}}};
  for (Spec& spec : specs) spec.grad = grad;
  return specs;
}

// The same gradients go to an optimizer that borrows them and to one that takes them.
class HeldBesideBorrowed {
 public:
  HeldBesideBorrowed(std::vector<Spec> specs, const Config& config, const Context& context)
      : specs_(std::move(specs)), lender_(context), giver_(context) {
    for (const Spec& spec : specs_) {
      const std::vector<float> initial = gaussian(spec.size(), spec.size(), 0.02);
      lender_.add(spec, initial);
      giver_.add(spec, initial);
    }
    Config plain = config;
    plain.gradients = GradientMode::borrowed;
    borrowed_.emplace(lender_.optimizer(plain));
    taker_.emplace(giver_.optimizer(config));
  }

  // gradient(parameter, micro-batch) is empty for an idle expert. Each rank has an order of its own.
  void step(int micro_batches, const std::function<std::vector<float>(int, int)>& gradient) {
    std::vector<std::vector<float>> sums(specs_.size());
    for (int micro_batch = 0; micro_batch < micro_batches; ++micro_batch) {
      for (const std::size_t index : shuffled(specs_.size(), 100 * this_rank() + ++passes_)) {
        const std::vector<float> values = gradient(static_cast<int>(index), micro_batch);
        if (values.empty()) continue;
        giver_.write_gradient(static_cast<int>(index), values);
        taker_->take_grad(specs_[index].name, giver_.parameters[index].grad, specs_[index].expert);
        sums[index].resize(values.size());
        std::ranges::transform(sums[index], values, sums[index].begin(), std::plus());
      }
    }
    taker_->step();
    for (int index = 0; index < std::ssize(specs_); ++index) {
      if (!sums[index].empty()) lender_.write_gradient(index, sums[index]);
      borrowed_->set_grad(specs_[index].name,
                          sums[index].empty() ? TensorView() : lender_.parameters[index].grad,
                          specs_[index].expert);
    }
    borrowed_->step();
    EXPECT_EQ(taker_->last_step().grad_norm, borrowed_->last_step().grad_norm);
    EXPECT_EQ(taker_->last_step().overflow_parameter, borrowed_->last_step().overflow_parameter);
    EXPECT_EQ(taker_->last_step().overflow_rank, borrowed_->last_step().overflow_rank);
  }

  void expect_same_bits() const {
    for (int index = 0; index < std::ssize(specs_); ++index) {
      const Spec& spec = specs_[index];
      SCOPED_TRACE(spec.name);
      EXPECT_TRUE(giver_.weight(index) == lender_.weight(index));
      EXPECT_TRUE(taker_->read_master(spec.name, spec.expert) ==
                  borrowed_->read_master(spec.name, spec.expert));
      EXPECT_EQ(taker_->counts(spec.name, spec.expert).updates,
                borrowed_->counts(spec.name, spec.expert).updates);
    }
  }

  const Spec& spec(int index) const { return specs_[index]; }

 private:
  std::vector<Spec> specs_;
  RankModel lender_;
  RankModel giver_;
  std::optional<FP8Optimizer> borrowed_;
  std::optional<FP8Optimizer> taker_;
  int passes_ = 0;
};

Config in_stage(int stage, std::optional<std::int64_t> micro_batches = {}) {
  return holding(DType::f32, {.gradient_clipping = 1,
                              .state = StatePrecision::compact,
                              .zero_stage = stage,
                              .batch = {.accumulation_steps = micro_batches}});
}

RANK_TEST(HeldRanks, InFp32TheyGiveTheBitsOfTheReductionWhateverTheOrderAndWhoeverIsIdle) {
  for (const auto& [stage, grad] :
       {std::pair{0, DType::bf16}, {0, DType::f16}, {1, DType::f32}, {2, DType::bf16}}) {
    HeldBesideBorrowed twins(layers_and_experts(grad), in_stage(stage), reducing());
    for (int step = 0; step < 4; ++step) {
      twins.step(1, [&](int index, int /*micro_batch*/) {
        const Spec& spec = twins.spec(index);
        if (spec.expert >= 0 && (step == 2 || (step + this_rank()) % 3 == 0)) return std::vector<float>();
        std::vector<float> values = gaussian(spec.size(), 1000 * step + 10 * this_rank() + index);
        if (step == 1 && spec.name == "up" && this_rank() == rank_count() - 1) values[7] = NAN;
        return values;
      });
    }
    twins.expect_same_bits();
  }
}

// Whole multiples of the number of ranks, so that sums and means are exact in any order.
std::vector<float> exact_gradient(std::int64_t size, int seed) {
  std::vector<float> values = gaussian(size, seed, 8);
  for (float& value : values) value = std::round(value) * static_cast<float>(rank_count());
  return values;
}

RANK_TEST(HeldRanks, MicroBatchesAddUpInEveryStage) {
  using Count = std::optional<std::int64_t>;
  for (const auto& [stage, stated] : {std::pair{0, Count()}, {0, 3}, {1, 3}, {2, Count()}, {2, 3}}) {
    HeldBesideBorrowed twins(layers_and_experts(DType::f32), in_stage(stage, stated), reducing());
    for (int step = 0; step < 2; ++step) {
      // Where their number is stated, a rank may run out of data.
      twins.step(stated && step == 1 && this_rank() == 0 ? 2 : 3, [&](int index, int micro_batch) {
        const Spec& spec = twins.spec(index);
        if (spec.expert >= 0 && (micro_batch + this_rank()) % 2 == 0) return std::vector<float>();
        return exact_gradient(spec.size(), 1000 * step + 100 * micro_batch + 10 * this_rank() + index);
      });
    }
    twins.expect_same_bits();
  }
}

RANK_TEST(HeldRanks, GradientsThatTheLoopHasAveragedAreHeldOrReleased) {
  Context context = reducing();
  context.reduce_gradients = false;
  for (const Config& config : {in_stage(0), in_stage(2), releasing({.state = StatePrecision::compact})}) {
    HeldBesideBorrowed twins(layers_and_experts(DType::bf16), config, context);
    for (int step = 0; step < 2; ++step) {
      twins.step(1, [&](int index, int /*micro_batch*/) {
        return gaussian(twins.spec(index).size(), 10 * step + index);
      });
    }
    twins.expect_same_bits();
  }
}

// Vectors of zeros under SGD at a rate of 1, with gradients of ones.
struct HeldVectors : RankTest {
  static constexpr int kFewestRanks = 2;
  static constexpr int kCount = 16;

  FP8Optimizer make(int stage, std::optional<std::int64_t> micro_batches = {}, std::int64_t size = 1024) {
    for (int index = static_cast<int>(model.parameters.size()); index < kCount; ++index) {
      model.add({.name = std::to_string(index)}, {}, std::vector<float>(size, 1));
    }
    Config config = holding(DType::e4m3, sgd(1));
    config.zero_stage = stage;
    config.batch.accumulation_steps = micro_batches;
    return model.optimizer(config);
  }

  void spy_on_the_transport() {
    spy = std::make_shared<Spy>(model.context.world);
    model.context.world = model.context.data_parallel = spy;
  }

  void take_range(FP8Optimizer& optimizer, int first, int last) const {
    for (int index = first;; index += first < last ? 1 : -1) {
      optimizer.take_grad(std::to_string(index), model.parameters[index].grad);
      if (index == last) return;
    }
  }

  RankModel model{reducing(4096)};
  std::shared_ptr<Spy> spy;
};

RANK_TEST_F(HeldVectors, InStageTwoARankKeepsItsShareOfTheSums) {
  constexpr std::int64_t kSize = 128 * 48;  // whose blocks divide by the numbers of ranks that are tested
  const std::int64_t whole = kCount * (kSize + kSize / 128);
  const std::int64_t bytes = make(2, 4, kSize).gradient_bytes();
  EXPECT_GE(bytes, whole / rank_count());
  EXPECT_LE(bytes, whole / rank_count() + 2 * 4096);  // with the room for an arriving bucket and its mean
  EXPECT_GE(make(1, 4, kSize).gradient_bytes(), whole);
}

RANK_TEST_F(HeldVectors, BucketsLeaveAsTheyFillAndLearnTheOrder) {
  spy_on_the_transport();
  FP8Optimizer optimizer = make(2);
  const auto exchanges_before_the_last = [&](int first, int last) {
    spy->take_counts();
    take_range(optimizer, first, last + (first < last ? -1 : 1));
    const int exchanges = spy->take_counts().exchanges;
    take_range(optimizer, last, last);
    optimizer.step();
    return exchanges;
  };
  take_range(optimizer, 0, kCount - 1);
  optimizer.zero_grad();  // which teaches nothing
  EXPECT_EQ(exchanges_before_the_last(0, kCount - 1), 0);
  EXPECT_GE(exchanges_before_the_last(0, kCount - 1), kCount - 1);
  EXPECT_THAT(model.weight(3), testing::Each(-2));
}

RANK_TEST_F(HeldVectors, BelowStageTwoOnlyTheLastMicroBatchTravels) {
  spy_on_the_transport();
  FP8Optimizer optimizer = make(1, 2);
  spy->take_counts();
  take_range(optimizer, kCount - 1, 0);
  EXPECT_EQ(spy->take_counts().exchanges, 0);
  take_range(optimizer, kCount - 1, 0);
  EXPECT_GE(spy->take_counts().exchanges, kCount);
  optimizer.step();
  EXPECT_THAT(model.weight(3), testing::Each(-2));
}

RANK_TEST_F(HeldVectors, TheBucketsStopGrowing) {
  FP8Optimizer optimizer = make(2);
  const std::int64_t before = optimizer.gradient_bytes();
  for (int pass = 0; pass < 6; ++pass) {
    take_range(optimizer, kCount - 1, 0);
    if (pass % 3 == 2) optimizer.step();
  }
  EXPECT_THAT(model.weight(3), testing::Each(-6));
  // A rank that waits in vain for a second takes another, so this allows for a few.
  EXPECT_LE(optimizer.gradient_bytes() - before, 8 * 4096);
}

RANK_TEST_F(HeldVectors, WhatEveryRankForgetsIsNamedOnAllAndCanStillCome) {
  for (const int stage : {1, 2}) {
    FP8Optimizer optimizer = make(stage, 2);
    for (int micro_batch = 0; micro_batch < 2; ++micro_batch) take_range(optimizer, kCount - 1, 1);
    EXPECT_TRUE(throws_naming([&] { optimizer.step(); }, {"'0'", "no gradient"}));
    EXPECT_TRUE(throws_naming([&] { optimizer.save("/nowhere"); }, {"middle of a step"}));
    for (int micro_batch = 0; micro_batch < 2; ++micro_batch) take_range(optimizer, 0, 0);
    optimizer.step();
    for (const int index : {0, 5}) EXPECT_THAT(model.weight(index), testing::Each(-2));
  }
}

RANK_TEST_F(HeldVectors, AMicroBatchMayReachFewParametersOnOneRank) {
  FP8Optimizer optimizer = make(2, 2);
  take_range(optimizer, kCount - 1, 0);
  take_range(optimizer, kCount - 1, this_rank() == 0 ? kCount - 1 : 0);
  optimizer.step();
  EXPECT_THAT(model.weight(kCount - 1), testing::Each(-2));
}

// 1.05 lies between E4M3's 1 and 1.125, so the mean of 1024 roundings has a deviation of 0.002.
RANK_TEST_F(HeldVectors, TheWireAddsNoBiasToNarrowSums) {
  model.add({.name = "w"}, {}, std::vector<float>(1024, 1.05F));
  const TensorView gradient = std::exchange(model.parameters[0].grad, {});
  FP8Optimizer optimizer = model.optimizer(holding(DType::e4m3, sgd(1)));
  optimizer.take_grad("w", gradient);
  optimizer.step();
  EXPECT_NEAR(mean(model.weight(0)), -1.05, 0.01);
}

RANK_TEST_F(HeldVectors, WhatSomeRanksLackCountsAsZeros) {
  FP8Optimizer optimizer = make(2);
  for (int index = 0; index < kCount; ++index) {
    model.write_gradient(index, std::vector<float>(1024, static_cast<float>(rank_count())));
    if (index % rank_count() == this_rank()) take_range(optimizer, index, index);
  }
  optimizer.step();
  for (int index = 0; index < kCount; ++index) EXPECT_THAT(model.weight(index), testing::Each(-1));
}

RANK_TEST_F(HeldVectors, ZeroGradDropsWhatIsUnderWay) {
  FP8Optimizer optimizer = make(2);
  take_range(optimizer, kCount - 1, this_rank());
  optimizer.zero_grad();
  take_range(optimizer, kCount - 1, 0);
  optimizer.step();
  for (const int index : {0, kCount - 1}) EXPECT_THAT(model.weight(index), testing::Each(-1));
}

RANK_TEST_F(HeldVectors, AnOptimizerMayEndInTheMiddleOfAStep) {
  {
    FP8Optimizer abandoned = make(2);
    take_range(abandoned, kCount - 1, kCount - 1);
  }
  FP8Optimizer optimizer = make(2);
  take_range(optimizer, kCount - 1, 0);
  optimizer.step();
  EXPECT_THAT(model.weight(kCount - 1), testing::Each(-1));
}

RANK_TEST_F(HeldVectors, ATiedWeightTravelsAsTheSumOfItsNames) {
  make(0);
  model.parameters.push_back(model.parameters[0]);
  model.parameters.back().name = std::to_string(kCount);
  for (const int stage : {1, 2}) {
    FP8Optimizer optimizer = make(stage, 2);
    for (int micro_batch = 0; micro_batch < 2; ++micro_batch) take_range(optimizer, kCount, 0);
    optimizer.step();
    for (int micro_batch = 0; micro_batch < 2; ++micro_batch) take_range(optimizer, kCount - 1, 0);
    optimizer.step();
    EXPECT_THAT(model.weight(0), testing::Each(-6));
  }
}

RANK_TEST_F(HeldVectors, ReleasingRefusesWhatNeedsOtherRanks) {
  model.add({.name = "w"}, {}, {1, 2});
  EXPECT_TRUE(throws_naming<ConfigError>([&] { model.optimizer(releasing()); }, {"reduce_gradients"}));
  model.context.reduce_gradients = false;
  EXPECT_TRUE(
      throws_naming<ConfigError>([&] { model.optimizer(releasing({.zero_stage = 1})); }, {"zero_stage"}));
  model.parameters[0].place = {.whole_shape = {2 * rank_count()}, .flat_offset = 2 * this_rank()};
  EXPECT_TRUE(throws_naming<ConfigError>([&] { model.optimizer(releasing()); }, {"'w'", "split"}));
}

// Each rank has a layer of its own, as in a pipeline.
RANK_TEST_F(HeldVectors, AReleasedStepHasOneReportOnAllRanks) {
  RankModel stage(world_context());
  const std::string name = "layer" + std::to_string(this_rank());
  stage.add({.name = name}, {}, {1});
  Config config = releasing(sgd(1));
  config.tensor_clipping = 2;
  FP8Optimizer optimizer = stage.optimizer(config);
  for (const float gradient : {1.0F, this_rank() == 0 ? NAN : 8.0F}) {
    stage.write_gradient(0, {gradient});
    optimizer.take_grad(name, stage.parameters[0].grad);
    optimizer.step();
  }
  EXPECT_FALSE(optimizer.last_step().skipped);
  EXPECT_EQ(optimizer.last_step().overflow_parameter, "layer0");
  EXPECT_EQ(optimizer.last_step().clip_factor, 0.25);
  EXPECT_EQ(stage.weight(0)[0], this_rank() == 0 ? -1 : -3);
}

}  // namespace
}  // namespace fp8opt::test
