// Every format version that was ever released has to go on loading.
#include <gmock/gmock.h>

#include <cmath>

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
