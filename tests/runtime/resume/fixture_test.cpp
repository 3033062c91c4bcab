// Every format version that was ever released has to go on loading.
#include <gmock/gmock.h>

#include <array>
#include <cmath>

#include "optimizer/state_layout.h"
#include "tests/support/data.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

using testing::ElementsAre;

constexpr int kSize = 4096;

// With these settings and gradients of 2 or -2, one step gives m = 1 or -1 and v = 1, and moves a weight by
// 1/8. Every format holds those values exactly.
Config fixture_config() {
  return {.optimizer = {{.lr = 0.125, .beta1 = 0.5, .beta2 = 0.75, .eps = 0x1p-60}},
          .loss_scale = {.dynamic = true, .initial = 8, .hysteresis = 1}};
}

float sign_at(int index) { return index % 3 == 0 ? -1 : 1; }
float start_at(int index) { return static_cast<float>(index % 13) / 8; }

template <class Value>
std::vector<float> table_of(const Value& value) {
  std::vector<float> values(kSize);
  for (int index = 0; index < kSize; ++index) values[index] = value(index);
  return values;
}

Model fixture_model(float factor) {
  Model model{{"matrix", table_of([&](int index) { return factor * start_at(index); }), DType::e4m3},
              {"expert", {factor, factor}, DType::bf16},
              {"frozen", {3 * factor}, DType::e5m2}};
  model[0].parameter.shape = {64, 64};
  model[1].parameter.expert = 3;
  model[1].parameter.place = {.whole_shape = {4}, .offsets = {2}};
  model[2].parameter.frozen = true;
  return model;
}

// The masters have bits that their weights lack.
float fine_start_at(int index, float unit) { return start_at(index) + static_cast<float>(index % 5) * unit; }

// With an eps of 2 the root's offset is 1, and a step moves a weight by g / (|g| + 2) / 8.
float gradient_at(int index) { return sign_at(index) * (index % 7 == 0 ? 6.0F : 2.0F); }

constexpr std::array kNarrowStates{StatePrecision::lean, StatePrecision::compact};
constexpr std::array<float, 3> kFineUnits{0x1p-12F, 0x1p-14F, 0x1p-9F};

Model narrow_model(float factor) {
  const auto starts = [&](float unit) {
    return table_of([&](int index) { return factor * fine_start_at(index, unit); });
  };
  return {{"bf16", starts(kFineUnits[0]), DType::bf16},
          {"f16", starts(kFineUnits[1]), DType::f16},
          {"e4m3", starts(kFineUnits[2]), DType::e4m3}};
}

std::string narrow_path(StatePrecision state) {
  return data_path("checkpoint-v2-" + std::string(detail::name_of(state)));
}

// Run it by name, into a new folder, when the format gets a new version.
TEST(Fixture, DISABLED_Write) {
  Model model = fixture_model(1);
  FP8Optimizer optimizer = model.optimizer(fixture_config());
  model[0].grad.write(table_of([](int index) { return 16 * sign_at(index); }));
  model[1].grad.write({16, -16});
  optimizer.step();
  model[1].grad.write({INFINITY, 0});
  optimizer.step();
  optimizer.save(data_path("checkpoint-v2"), {.user_data = "batch 2", .rank_data = "shard 0"});

  for (const StatePrecision state : kNarrowStates) {
    Model narrow = narrow_model(1);
    FP8Optimizer trained = narrow.optimizer(
        {.optimizer = {{.lr = 0.125, .beta1 = 0.5, .beta2 = 0.75, .eps = 2}}, .state = state});
    for (std::size_t index = 0; index < narrow.size(); ++index)
      narrow[index].grad.write(table_of(gradient_at));
    trained.step();
    trained.save(narrow_path(state));
  }
}

TEST(Fixture, RemaindersAndPackedMomentsLoad) {
  for (const StatePrecision saved : kNarrowStates) {
    for (const StatePrecision state : {saved, StatePrecision::fp32}) {
      Model model = narrow_model(0);
      FP8Optimizer optimizer = model.optimizer({.state = state});
      optimizer.load(narrow_path(saved));
      for (std::size_t tensor = 0; tensor < model.size(); ++tensor) {
        const std::string& name = model[tensor].parameter.name;
        EXPECT_EQ(optimizer.read_master(name), table_of([&](int index) {
                    const float grad = gradient_at(index);
                    return fine_start_at(index, kFineUnits[tensor]) - grad / (std::abs(grad) + 2) / 8;
                  }));
        EXPECT_EQ(optimizer.read_slot(name, "m"), table_of([](int index) { return gradient_at(index) / 2; }));
        EXPECT_EQ(optimizer.read_slot(name, "v"),
                  table_of([](int index) { return gradient_at(index) * gradient_at(index) / 4; }));
      }
    }
  }
}

class EveryVersion : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Fixture, EveryVersion, testing::Values("checkpoint-v1", "checkpoint-v2"));

TEST_P(EveryVersion, Loads) {
  Model model = fixture_model(0);
  FP8Optimizer optimizer = model.optimizer({});
  const LoadReport report = optimizer.load(data_path(GetParam()));
  EXPECT_EQ(report.user_data, "batch 2");
  EXPECT_THAT(report.rank_data, ElementsAre("shard 0"));
  EXPECT_EQ(model[0].weight.read(), table_of([](int index) { return start_at(index) - sign_at(index) / 8; }));
  EXPECT_EQ(optimizer.read_slot("matrix", "m"), table_of(sign_at));
  EXPECT_EQ(optimizer.read_slot("matrix", "v"), std::vector(kSize, 1.0F));
  EXPECT_THAT(optimizer.read_master("expert", 3), ElementsAre(0.875, 1.125));
  EXPECT_THAT(model[2].weight.read(), ElementsAre(3));
  EXPECT_EQ(optimizer.lr(), 0.125);
  EXPECT_EQ(optimizer.config().optimizer.beta2, 0.75);
  EXPECT_EQ(optimizer.loss_scale(), 4);
  EXPECT_EQ(optimizer.counts("expert", 3).overflows, 1);
  ASSERT_EQ(optimizer.history().size(), 2U);
  EXPECT_EQ(optimizer.history()[0].grad_norm, 2 * std::sqrt(kSize + 2.0));
  EXPECT_EQ(optimizer.history()[1].skip_reason, SkipReason::overflow);
}

TEST_P(EveryVersion, LoadsIntoTheCompactState) {
  Model model = fixture_model(0);
  FP8Optimizer optimizer = model.optimizer({.state = StatePrecision::compact});
  optimizer.load(data_path(GetParam()));
  EXPECT_EQ(optimizer.read_master("matrix"),
            table_of([](int index) { return start_at(index) - sign_at(index) / 8; }));
  EXPECT_EQ(optimizer.read_slot("matrix", "m"), table_of(sign_at));
  EXPECT_EQ(optimizer.read_slot("matrix", "v"), std::vector(kSize, 1.0F));
}

// Two ranks saved this one after the same step, with `lean` state in shards. The matrix had delayed scaling,
// a group and a second name, and the table was frozen in MXFP8.
TEST(Fixture, Version1FromTwoRanksLoads) {
  Model model{{"tied", std::vector(kSize, 0.0F), DType::e4m3, DType::f32, "fast"},
              {"table", std::vector(64, 0.0F)}};
  model[0].parameter.shape = {64, 64};
  model[0].parameter.weight.scaling = Scaling::delayed;
  model[1].parameter.shape = {2, 32};
  model[1].parameter.frozen = true;
  FP8Optimizer optimizer = model.optimizer({.groups = {{"fast"}}});
  EXPECT_THAT(optimizer.load(data_path("checkpoint-v1-ranks")).rank_data, ElementsAre("shard 0", "shard 1"));
  EXPECT_EQ(optimizer.read_master("tied"),
            table_of([](int index) { return start_at(index) - sign_at(index) / 8; }));
  EXPECT_EQ(optimizer.read_slot("tied", "m"), table_of(sign_at));
  EXPECT_EQ(optimizer.read_slot("tied", "v"), std::vector(kSize, 1.0F));
  const std::vector<float> starts = table_of(start_at);
  EXPECT_EQ(model[1].weight.read(), std::vector(starts.begin(), starts.begin() + 64));
  EXPECT_EQ(optimizer.lr("fast"), 0.125);
  EXPECT_EQ(optimizer.lr(), 0.0625);
}

}  // namespace
}  // namespace fp8opt::test
