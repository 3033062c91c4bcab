#include "fp8opt/detail/optimizer/schedule.h"

#include <cmath>
#include <numbers>

#include "base/encoding.h"
#include "runtime/config/document/entry.h"
#include "runtime/config/document/hjson.h"
#include "tests/runtime/config/support.h"
#include "tests/support/data.h"

namespace fp8opt::test {
namespace {

using detail::ConfigEntry;
using detail::scheduled;

// tools/dev/record_deepspeed_schedules.py makes the file.
TEST(Schedule, FollowsDeepSpeedStepForStep) {
  const detail::Value recorded =
      detail::parse_document(detail::read_document_bytes(data_path("config/deepspeed_schedules.json")));
  const std::vector<detail::Value>& cases = recorded.find("cases")->items;
  ASSERT_EQ(cases.size(), 19);
  for (const detail::Value& example : cases) {
    const std::string text = detail::json_text(*example.find("config"));
    const Config config = resolve(text);
    for (const ConfigEntry& row : ConfigEntry(example.find("applied_lr_beta1_beta2"), "").list()) {
      const std::vector<ConfigEntry> expected = row.list();
      SCOPED_TRACE(text + " after " + expected[0].value().text);
      const Hyperparameters actual =
          scheduled(config.schedule, config.optimizer.lr, config.optimizer, expected[0].integer());
      EXPECT_NEAR(actual.lr, expected[1].number(), 1e-12 * expected[1].number());
      EXPECT_NEAR(actual.beta1, expected[2].number(), 1e-15);
      EXPECT_EQ(actual.beta2, expected[3].number());
    }
  }
}

// tools/dev/record_wsd_schedules.py makes the file.
TEST(Schedule, WarmupStableDecayFollowsTransformers) {
  const detail::Value recorded =
      detail::parse_document(detail::read_document_bytes(data_path("config/wsd_schedules.json")));
  const std::vector<detail::Value>& cases = recorded.find("cases")->items;
  ASSERT_EQ(cases.size(), 9);
  for (const detail::Value& example : cases) {
    const std::string text = detail::json_text(*example.find("config"));
    const Config config = resolve(text);
    std::int64_t applied = 0;
    for (const ConfigEntry& rate : ConfigEntry(example.find("rates"), "").list()) {
      EXPECT_NEAR(scheduled(config.schedule, config.optimizer.lr, config.optimizer, applied).lr,
                  rate.number(), 1e-12 * rate.number())
          << text << " after " << applied;
      ++applied;
    }
    EXPECT_GT(applied, config.schedule.total_steps);
  }
}

TEST(Schedule, WarmupStableDecayWithoutAnEndStaysAtItsPeak) {
  const Config config = resolve("fp8opt: {schedule: {type: 'warmup_stable_decay', warmup_steps: 4}}");
  EXPECT_EQ(scheduled(config.schedule, 0.5, {.lr = 0.5}, 1).lr, 0.125);
  EXPECT_EQ(scheduled(config.schedule, 0.5, {.lr = 0.5}, 1'000'000'000).lr, 0.5);
}

TEST(Schedule, OwnLogAndCosineAreAccurate) {
  EXPECT_EQ(detail::natural_log(1), 0);
  for (std::int64_t n = 2; n < std::int64_t{1} << 53; n += 1 + n / 50) {
    const double expected = std::log(static_cast<double>(n));
    ASSERT_NEAR(detail::natural_log(n), expected, 5e-16 * expected) << n;
  }
  for (int i = 0; i <= 1000; ++i) {
    ASSERT_NEAR(detail::half_cosine(i / 1000.0), (1 + std::cos(std::numbers::pi * i / 1000)) / 2, 1e-15) << i;
  }
  EXPECT_EQ(detail::half_cosine(1), 0);
}

TEST(Schedule, GroupsKeepTheirRatioUnderEveryType) {
  ScheduleConfig schedule{
      .warmup_steps = 4, .total_steps = 9, .min_lr = 0.01, .max_lr = 0.3, .step_size = 2, .step_rate = 1};
  schedule.decay_steps = 3;
  for (int type = 0; type <= static_cast<int>(ScheduleType::warmup_stable_decay); ++type) {
    schedule.type = static_cast<ScheduleType>(type);
    for (int applied = 0; applied < 12; ++applied) {
      const Hyperparameters group = scheduled(schedule, 0.1, {.lr = 0.025, .weight_decay = 0.5}, applied);
      EXPECT_EQ(group.lr, scheduled(schedule, 0.1, {.lr = 0.1}, applied).lr / 4);
      EXPECT_EQ(group.weight_decay, 0.5);
    }
  }
}

TEST(Schedule, AReferenceRateOfZeroDividesNothing) {
  ScheduleConfig schedule{.type = ScheduleType::warmup, .warmup_steps = 2};
  EXPECT_EQ(scheduled(schedule, 0, {.lr = 0}, 5).lr, 0);
  EXPECT_EQ(scheduled(schedule, 0, {.lr = 0.2}, 5).lr, 0.2);
  schedule.max_lr = 0.5;
  EXPECT_EQ(scheduled(schedule, 0, {.lr = 0}, 5).lr, 0.5);
}

TEST(Schedule, GrowingMomentumStaysBelowOne) {
  const ScheduleConfig schedule{.type = ScheduleType::one_cycle,
                                .cycle_momentum = true,
                                .total_steps = 2000,
                                .step_size = 1,
                                .momentum_step_rate = 1};
  EXPECT_EQ(scheduled(schedule, 1, {}, 1'000'000).beta1, 0.999);
}

TEST(Schedule, OneCycleLeavesSgdsMomentumAlone) {
  const Config config = resolve(R"(optimizer: {type: "SGD", params: {momentum: 0.5}}
      scheduler: {type: "OneCycle", params: {cycle_min_lr: [0.1, 0.1], cycle_max_lr: 1}})");
  EXPECT_EQ(scheduled(config.schedule, 1, {.lr = 1, .beta1 = 0.5}, 7).beta1, 0.5);
  EXPECT_EQ(config.schedule.min_lr, 0.1);
}

}  // namespace
}  // namespace fp8opt::test
