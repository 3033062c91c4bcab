// LoadOptions::grow_rows. The saved run and a new run of the larger model say what each row has to hold.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "tests/checkpoint/scratch.h"
#include "tests/runtime/resume/training.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

using Floats = std::vector<float>;

constexpr LoadOptions kGrow{.grow_rows = true};
constexpr std::int64_t kColumns = 100;
constexpr std::int64_t kOldRows = 45;
constexpr std::int64_t kNewRows = 52;
// The old end lies 20 elements into a block of 128.
constexpr std::int64_t kOldEnd = kOldRows * kColumns;
constexpr std::int64_t kNewEnd = kNewRows * kColumns;
constexpr std::int64_t kBlockBefore = kOldEnd / 128 * 128;
constexpr std::int64_t kBlockAfter = kBlockBefore + 128;

Floats part_of(const Floats& values, std::int64_t begin, std::int64_t end) {
  return {values.begin() + begin, values.begin() + end};
}

float largest_of(const Floats& values) {
  return std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); }));
}

// An embedding and an output bias.
Model vocabulary(std::int64_t rows, DType weight, std::uint64_t seed, double deviation = 0.02) {
  Model model{{"wte", gaussian(rows * kColumns, seed, deviation), weight},
              {"bias", gaussian(rows, seed + 1)}};
  model[0].parameter.shape = {rows, kColumns};
  return model;
}

class Growth : public testing::Test {
 protected:
  FP8Optimizer trained_and_saved(Model& model) const {
    FP8Optimizer optimizer = model.optimizer(config_);
    train_until(model, optimizer, 2);
    optimizer.save(path_);
    return optimizer;
  }

  FP8Optimizer grown(const Model& model, bool from_checkpoint) const {
    if (from_checkpoint) return {FromCheckpoint{path_, kGrow}, model.parameters(), config_, model.context()};
    FP8Optimizer optimizer = model.optimizer(config_);
    optimizer.load(path_, kGrow);
    return optimizer;
  }

  void check_every_array(DType weight, bool from_checkpoint) const {
    Model small = vocabulary(kOldRows, weight, 1);
    const FP8Optimizer before = trained_and_saved(small);
    Model untrained = vocabulary(kNewRows, weight, 7, 0.005);
    const FP8Optimizer fresh = untrained.optimizer(config_);
    Model large = vocabulary(kNewRows, weight, 7, 0.005);
    FP8Optimizer after = grown(large, from_checkpoint);
    EXPECT_THAT(after.last_load().grown, ElementsAre("wte", "bias"));
    EXPECT_EQ(after.counts("wte").updates, 2);

    // Smaller new values leave the shared block's scale alone.
    const Floats master = after.read_master("wte");
    EXPECT_TRUE(part_of(master, 0, kOldEnd) == before.read_master("wte"));
    EXPECT_TRUE(part_of(large[0].weight.read(), 0, kOldEnd) == small[0].weight.read());
    for (const char* slot : {"m", "v", "weight_average"})
      EXPECT_TRUE(part_of(after.read_slot("wte", slot), 0, kOldEnd) == before.read_slot("wte", slot)) << slot;

    // No storage has less than E4M3's three bits of mantissa, and its subnormals lie 2^-17 below its top.
    const Floats initial = large[0].initial.read();
    for (std::int64_t index = kOldEnd; index < kNewEnd; ++index)
      ASSERT_NEAR(master[index], initial[index], std::abs(initial[index]) / 16 + 1e-5) << index;
    if (config_.state != StatePrecision::minimal) {
      EXPECT_TRUE(part_of(master, kBlockAfter, kNewEnd) ==
                  part_of(fresh.read_master("wte"), kBlockAfter, kNewEnd));
    }
    EXPECT_TRUE(part_of(after.read_slot("wte", "weight_average"), kOldEnd, kNewEnd) ==
                part_of(master, kOldEnd, kNewEnd));
    EXPECT_THAT(part_of(after.read_slot("wte", "m"), kOldEnd, kNewEnd), Each(0));
    // A variance is never zero beside a live one.
    const Floats v = after.read_slot("wte", "v");
    EXPECT_THAT(part_of(v, kBlockAfter, kNewEnd), Each(0));
    EXPECT_LT(largest_of(part_of(v, kOldEnd, kBlockAfter)),
              1e-6 * largest_of(part_of(v, kBlockBefore, kOldEnd)));

    Floats bias = before.read_master("bias");
    std::ranges::copy(part_of(large[1].initial.read(), kOldRows, kNewRows), std::back_inserter(bias));
    EXPECT_EQ(after.read_master("bias"), bias);
  }

  Config config_{.weight_average = 0.5};
  Scratch scratch_;
  std::string path_ = scratch_ / "c";
};

TEST_F(Growth, OldRowsKeepTheirStateAndNewOnesTheirValues) {
  for (int state = 0; state <= static_cast<int>(StatePrecision::compact); ++state) {
    config_.state = static_cast<StatePrecision>(state);
    for (const DType weight : {DType::f32, DType::bf16, DType::f16, DType::e4m3}) {
      for (const bool from_checkpoint : {false, true}) {
        SCOPED_TRACE(fmt::format("state {}, {}, {}", state, detail::name_of(weight), from_checkpoint));
        check_every_array(weight, from_checkpoint);
      }
    }
  }
}

// The gradients of the old rows are the same in both models, and nothing is clipped.
TEST_F(Growth, OldRowsGoOnAsIfNothingHadGrown) {
  for (const StatePrecision state : {StatePrecision::fp32, StatePrecision::lean, StatePrecision::compact}) {
    config_.state = state;
    Model small = vocabulary(kOldRows, DType::bf16, 1);
    FP8Optimizer before = trained_and_saved(small);
    Model large = vocabulary(kNewRows, DType::bf16, 7);
    FP8Optimizer after = grown(large, false);
    const Floats start = after.read_master("wte");
    for (std::uint64_t step = 0; step < 3; ++step) {
      const Floats grad = gaussian(kNewEnd, step, 0.01);
      small[0].grad.write(part_of(grad, 0, kOldEnd));
      large[0].grad.write(grad);
      before.step();
      after.step();
    }
    const Floats master = after.read_master("wte");
    EXPECT_TRUE(part_of(master, 0, kBlockBefore) == part_of(before.read_master("wte"), 0, kBlockBefore));
    EXPECT_FALSE(part_of(master, kOldEnd, kNewEnd) == part_of(start, kOldEnd, kNewEnd));
  }
}

TEST_F(Growth, AnFp8WeightsScaleComesToCoverTheNewRows) {
  for (const auto& [state, scaling, frozen] : {std::tuple{StatePrecision::fp8, Scaling::tensor_pow2, false},
                                               {StatePrecision::fp8, Scaling::delayed, false},
                                               {StatePrecision::minimal, Scaling::tensor_pow2, false},
                                               {StatePrecision::fp8, Scaling::tensor_pow2, true},
                                               {StatePrecision::fp8, Scaling::tensor, true}}) {
    SCOPED_TRACE(fmt::format("state {}, {}, {}", static_cast<int>(state), detail::name_of(scaling), frozen));
    config_.state = state;
    Model small = vocabulary(kOldRows, DType::e4m3, 1);
    Model large = vocabulary(kNewRows, DType::e4m3, 7, 0.5);
    for (Model* model : {&small, &large}) {
      (*model)[0].parameter.weight.scaling = scaling;
      (*model)[0].parameter.frozen = frozen;
    }
    trained_and_saved(small);
    FP8Optimizer after = grown(large, true);
    const Floats old = small[0].weight.read();
    const Floats initial = large[0].initial.read();
    const Floats weight = large[0].weight.read();
    const float least_normal = large[0].weight.scale_inv() / 64;
    for (std::int64_t index = 0; index < kBlockBefore; ++index) {
      if (std::abs(old[index]) >= 2 * least_normal) {
        ASSERT_EQ(weight[index], old[index]) << index;
      }
    }
    // Half a step of E4M3, after half a step of an FP16 master.
    for (std::int64_t index = kOldEnd; index < kNewEnd; ++index) {
      const float size = std::max(std::abs(initial[index]), least_normal);
      ASSERT_NEAR(weight[index], initial[index], size * (0x1p-4 + 0x1p-11)) << index;
    }
    after.step();
    EXPECT_NEAR(largest_of(large[0].weight.read()), largest_of(weight), largest_of(weight) / 8);
  }
}

TEST_F(Growth, AConstructorReadsOnlyTheNewRowsOfTheWeight) {
  Model small = vocabulary(kOldRows, DType::bf16, 1);
  const FP8Optimizer before = trained_and_saved(small);
  Model large = vocabulary(kNewRows, DType::bf16, 7);
  large[0].parameter.initial = {};
  Floats values(kOldEnd, NAN);
  values.resize(kNewEnd, 0.25F);
  large[0].weight.write(values);
  const FP8Optimizer after = grown(large, true);
  EXPECT_TRUE(part_of(after.read_master("wte"), 0, kOldEnd) == before.read_master("wte"));
  EXPECT_THAT(part_of(after.read_master("wte"), kOldEnd, kNewEnd), Each(0.25F));

  values.back() = INFINITY;
  large[0].weight.write(values);
  const Bytes codes = large[0].weight.codes();
  EXPECT_TRUE(throws_naming([&] { grown(large, true); }, {"'wte'", "a new row holds an infinity"}));
  EXPECT_TRUE(large[0].weight.codes() == codes);
}

TEST_F(Growth, ASmallTensorMayGrowIntoCompressedState) {
  config_.state = StatePrecision::lean;
  Model small = vocabulary(3, DType::bf16, 1);
  const FP8Optimizer before = trained_and_saved(small);
  const Model large = vocabulary(kNewRows, DType::bf16, 7);
  const FP8Optimizer after = grown(large, false);
  EXPECT_EQ(part_of(after.read_master("wte"), 0, 300), before.read_master("wte"));
  const Floats exact = before.read_slot("wte", "m");
  const Floats m = after.read_slot("wte", "m");
  for (int index = 0; index < 300; ++index)
    ASSERT_NEAR(m[index], exact[index], std::abs(exact[index]) / 16 + largest_of(exact) * 0x1p-17);
  EXPECT_THAT(part_of(m, 300, kNewEnd), Each(0));
}

TEST_F(Growth, ATiedWeightGrowsFromCopiesThatAreEqual) {
  const auto save_apart = [&](float head) {
    const Model apart{{"embedding", {1, 2}}, {"head", {1, head}}};
    apart.optimizer(config_).save(path_);
  };
  Model model{{"embedding", {7, 8, 9}}};
  Parameter head = model[0].parameter;
  head.name = "head";
  FP8Optimizer tied({model[0].parameter, head}, config_, model.context());
  save_apart(3);
  EXPECT_TRUE(throws_naming<CheckpointError>([&] { tied.load(path_, kGrow); }, {"'head'", "other values"}));
  save_apart(2);
  EXPECT_THAT(tied.load(path_, kGrow).grown, ElementsAre("embedding"));
  EXPECT_THAT(model[0].weight.read(), ElementsAre(1, 2, 9));
}

TEST_F(Growth, WeightsAloneLeaveTheMomentsAndTheLogTells) {
  Model small = vocabulary(kOldRows, DType::f32, 1);
  const FP8Optimizer before = trained_and_saved(small);
  Model large = vocabulary(kNewRows, DType::f32, 7);
  FP8Optimizer after = large.optimizer(config_);
  train_until(large, after, 1);
  const Floats m = after.read_slot("wte", "m");
  Floats expected = after.read_master("wte");
  std::ranges::copy(before.read_master("wte"), expected.begin());

  const auto lines = std::make_shared<std::vector<std::string>>();
  detail::redirect_log([kept = std::weak_ptr(lines)](bool /*is_warning*/, const std::string& line) {
    if (const auto alive = kept.lock()) alive->push_back(line);
  });
  after.load(path_, {.optimizer_state = false, .grow_rows = true});
  EXPECT_TRUE(after.read_master("wte") == expected);
  EXPECT_TRUE(after.read_slot("wte", "weight_average") == expected);
  EXPECT_TRUE(after.read_slot("wte", "m") == m);
  EXPECT_THAT(*lines, Contains(HasSubstr("'wte' has grown from 45 rows")));
}

TEST_F(Growth, AnyOtherShapeIsRefusedAndChangesNothing) {
  Model small = vocabulary(kOldRows, DType::e4m3, 1);
  FP8Optimizer before = trained_and_saved(small);
  EXPECT_THAT(before.load(path_, kGrow).grown, IsEmpty());

  const auto refuses = [&](const std::vector<std::int64_t>& shape, bool grow_rows, const char* ending) {
    Model model = vocabulary(kNewRows, DType::e4m3, 7);
    model[0].parameter.shape = shape;
    FP8Optimizer optimizer = model.optimizer(config_);
    const std::vector<Bytes> untouched = everything(model, optimizer);
    EXPECT_TRUE(throws_naming<CheckpointError>([&] { optimizer.load(path_, {.grow_rows = grow_rows}); },
                                               {"wte is [45, 100] there", ending}));
    EXPECT_TRUE(everything(model, optimizer) == untouched);
    EXPECT_THAT(optimizer.load(path_, {.partial = true, .grow_rows = grow_rows}).reshaped, Contains("wte"));
  };
  refuses({kNewRows, kColumns}, false, "LoadOptions::grow_rows would");
  refuses({kOldRows - 1, kColumns}, true, "here'. LoadOptions::partial");
  refuses({kOldRows, kColumns + 1}, true, "here'. LoadOptions::partial");
  refuses({kNewRows, kColumns - 1}, true, "here'. LoadOptions::partial");
  refuses({kNewRows, kColumns, 1}, true, "here'. LoadOptions::partial");
}

}  // namespace
}  // namespace fp8opt::test
