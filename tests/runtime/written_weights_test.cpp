#include <gmock/gmock.h>

#include <cmath>

#include "base/text.h"
#include "fp8opt/detail/tensor/format.h"
#include "tests/support/errors.h"
#include "tests/support/model.h"
#include "tests/support/reference_codec.h"

namespace fp8opt::test {
namespace {

using Floats = std::vector<float>;
using testing::Each;

// More than one task of the CPU, and no whole number of blocks.
constexpr std::int64_t kWeightCount = 33'001;

void for_each_format(const std::function<void(StatePrecision, DType)>& body) {
  for (const StatePrecision state : {StatePrecision::fp32, StatePrecision::fp8, StatePrecision::lean,
                                     StatePrecision::minimal, StatePrecision::compact}) {
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
      SCOPED_TRACE(fmt::format("state {}, {}", static_cast<int>(state), detail::name_of(dtype)));
      body(state, dtype);
    }
  }
}

Config in_state(Config config, StatePrecision state) {
  config.state = state;
  return config;
}

// As pruning does. Half of the old remainders are negative.
TEST(WrittenWeights, ZerosBesideRemaindersHoldWithoutBeingAnnounced) {
  for (const StatePrecision state : {StatePrecision::lean, StatePrecision::compact}) {
    for (const OptimizerType type : {OptimizerType::adamw, OptimizerType::lion, OptimizerType::adagrad}) {
      Model model{{.initial = gaussian(kWeightCount, 1), .weight = DType::bf16}};
      FP8Optimizer optimizer = model.optimizer({.optimizer = {{.lr = 0}, type}, .state = state});
      Floats weight = model[0].weight.read();
      for (std::int64_t i = 0; i < kWeightCount; i += 3) weight[i] *= 0;
      model[0].weight.write(weight);
      model[0].grad.write(gaussian(kWeightCount, 2));
      optimizer.step();
      EXPECT_EQ(model[0].weight.read(), weight);
    }
  }
}

TEST(WrittenWeights, ReplaceOnlyTheMastersOfChangedElements) {
  for_each_format([](StatePrecision state, DType dtype) {
    Model model{{.initial = gaussian(kWeightCount, 1), .weight = dtype, .offset = 1}};
    model.make_slices_of_matrices();
    FP8Optimizer optimizer = model.optimizer(in_state(sgd(0), state));
    const Floats before = optimizer.read_master("w");
    const Floats old_weight = model[0].weight.read();

    // Zeros and powers of two are where an old remainder may not fit.
    const Floats values{0.0F, -0.0F, 1, -4, 5.03125F, 0x1p-24F, 1024};
    Floats weight = old_weight;
    for (std::int64_t i = 2000; i < kWeightCount; i += 10) weight[i] = values[i % values.size()];
    model[0].weight.write(weight);
    optimizer.take_weights(model.parameters());

    const Floats master = optimizer.read_master("w");
    const bool has_remainder =
        (state == StatePrecision::lean || state == StatePrecision::compact) && dtype != DType::f32;
    for (std::int64_t i = 0; i < kWeightCount; ++i) {
      if (weight[i] == old_weight[i]) {
        ASSERT_EQ(master[i], before[i]) << i;
      } else if (has_remainder) {
        ASSERT_NEAR(master[i], weight[i], step_at(dtype, std::abs(weight[i])) / 2) << i;
      } else {
        ASSERT_EQ(master[i], weight[i]) << i;
      }
    }
    if (state == StatePrecision::minimal) return;  // its steps round stochastically
    optimizer.step();
    EXPECT_EQ(model[0].weight.read(), weight);
  });
}

TEST(WrittenWeights, ThatOnlyMoveLeaveEveryBitOfTheRun) {
  for_each_format([](StatePrecision state, DType dtype) {
    const std::vector<TensorSpec> specs{{"a", gaussian(4200, 1, 1e-3), dtype},
                                        {"b", gaussian(4200, 2, 1e-6), dtype}};
    Model still(specs);
    Model moving(specs);
    FP8Optimizer unmoved = still.optimizer(in_state({}, state));
    FP8Optimizer optimizer = moving.optimizer(in_state({}, state));
    TestArray spare(test_context(), dtype, 4200, 3);
    for (int step = 0; step < 3; ++step) {
      // Each takes the memory that the one before it has just left.
      for (std::size_t index = 0; index < specs.size(); ++index) {
        spare.copy_from(moving[index].weight);
        std::swap(spare, moving[index].weight);
        moving[index].parameter.weight = moving[index].weight.view();
        for (Model* model : {&still, &moving}) (*model)[index].grad.write(gaussian(4200, step + 10));
      }
      spare.write(Floats(4200, 7));
      optimizer.take_weights(moving.parameters());
      optimizer.step();
      unmoved.step();
      EXPECT_THAT(spare.read(), Each(7));
      EXPECT_TRUE(moving.snapshot(optimizer, {"m", "v"}) == still.snapshot(unmoved, {"m", "v"}));
    }
  });
}

TEST(WrittenWeights, ReachATransposedCopyAndGoByEitherName) {
  Model model{{"w", {1, 2, 3, 4}, DType::bf16}};
  const TestArray transposed(test_context(), DType::bf16, 4, 0);
  std::vector<Parameter> tied(2, model[0].parameter);
  tied[0].shape = {2, 2};
  tied[0].transposed = transposed.view();
  tied[1].name = "head";
  FP8Optimizer optimizer(tied, {}, model.context());
  model[0].weight.write({5, 6, 7, 8});
  optimizer.take_weights({tied[1]});
  EXPECT_EQ(optimizer.read_master("w"), (Floats{5, 6, 7, 8}));
  EXPECT_EQ(transposed.read(), (Floats{5, 7, 6, 8}));

  tied[1].weight = transposed.view();
  EXPECT_TRUE(throws_naming([&] { optimizer.take_weights(tied); }, {"'w'", "different memory"}));
}

TEST(WrittenWeights, ThatAreRefusedChangeNoMaster) {
  Model model{{"a", {1.001F}, DType::bf16}, {"b", {2}, DType::bf16}, {"narrow", {3}, DType::e4m3}};
  FP8Optimizer optimizer = model.optimizer(sgd(1));
  model[0].weight.write({5});
  const auto refuses = [&](const Parameter& second, std::initializer_list<std::string_view> words) {
    return throws_naming([&] { optimizer.take_weights({model[0].parameter, second}); }, words);
  };
  const Parameter& b = model[1].parameter;
  EXPECT_TRUE(refuses({"c", {1}, b.weight}, {"no parameter 'c'"}));
  EXPECT_TRUE(refuses({"b", {1, 1}, b.weight}, {"'b'", "[1, 1]", "[1]"}));
  EXPECT_TRUE(refuses({"b", {1}, {b.weight.data, DType::f16}}, {"'b'", "is f16", "was bf16"}));
  EXPECT_TRUE(refuses({"b", {1}, {}}, {"'b'", "null"}));
  EXPECT_TRUE(refuses({"b", {1}, model[0].parameter.weight}, {"'a'", "'b'", "overlaps"}));
  EXPECT_TRUE(refuses(model[2].parameter, {"'narrow'", "refresh_masters"}));
  model[1].weight.write({NAN});
  EXPECT_TRUE(refuses(b, {"'b'", "a NaN"}));
  model[1].weight.write({-INFINITY});
  EXPECT_TRUE(refuses(b, {"'b'", "an infinity"}));

  model[1].grad.write({1});
  optimizer.step();
  EXPECT_EQ(optimizer.read_master("a"), Floats{1.001F});
  EXPECT_EQ(model[1].weight.read(), Floats{1});
}

}  // namespace
}  // namespace fp8opt::test
