#include <gmock/gmock.h>

#include <array>
#include <limits>
#include <thread>
#include <utility>
#include <vector>

#include "fp8opt/c.h"
#include "fp8opt/fp8_optimizer.h"
#include "tests/checkpoint/scratch.h"
#include "tests/support/backend.h"

namespace fp8opt::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kSgd = R"({
  "optimizer": {"type": "SGD", "params": {"lr": 1, "momentum": 0.5}},
  "gradient_clipping": 0,
  "fp16": {"enabled": true, "initial_scale_power": 1, "hysteresis": 1},
  "fp8opt": {"groups": [{"name": "slow", "lr": 0.5}]}
})";

class CInterface : public testing::Test {
 protected:
  void SetUp() override {
    CPU_ONLY();
    ASSERT_EQ(create({.config_json = kSgd}, &optimizer), FP8OPT_OK);
  }
  void TearDown() override { fp8opt_destroy(optimizer); }

  fp8opt_status create(const fp8opt_options& options, fp8opt_optimizer** made) const {
    return fp8opt_create(&parameter, 1, &options, made);
  }

  void remake(std::vector<const char*> settings) {
    settings.push_back(nullptr);
    fp8opt_destroy(std::exchange(optimizer, nullptr));
    parameter.grad = {};
    ASSERT_EQ(create({.config_json = kSgd, .settings = settings.data()}, &optimizer), FP8OPT_OK);
  }

  static testing::AssertionResult fails(fp8opt_status status, fp8opt_status expected, const char* words) {
    if (status == expected && std::strstr(fp8opt_last_error(), words) != nullptr)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "status " << status << ": " << fp8opt_last_error();
  }

  std::int64_t shape = 2;
  std::array<float, 2> weight{10, 20};
  std::array<float, 2> grad{6, 8};  // at a scale of 2
  fp8opt_parameter parameter{"w", &shape, 1, {weight.data()}, {grad.data()}, {}, {}, "slow"};
  fp8opt_optimizer* optimizer = nullptr;
  fp8opt_report report{};
};

TEST_F(CInterface, StepsAndReports) {
  ASSERT_EQ(fp8opt_step(optimizer), FP8OPT_OK);
  EXPECT_THAT(weight, ElementsAre(8.5, 18));
  ASSERT_EQ(fp8opt_last_step(optimizer, &report), FP8OPT_OK);
  EXPECT_EQ(report.step, 1);
  EXPECT_EQ(report.grad_norm, 5);
  EXPECT_EQ(report.loss_scale, 2);
  EXPECT_EQ(report.skip_reason, FP8OPT_APPLIED);

  std::array<float, 2> values{};
  ASSERT_EQ(fp8opt_read(optimizer, "w", "m", values.data(), 2), FP8OPT_OK);
  EXPECT_THAT(values, ElementsAre(3, 4));
  ASSERT_EQ(fp8opt_read(optimizer, "w", nullptr, values.data(), 2), FP8OPT_OK);
  EXPECT_THAT(values, ElementsAre(8.5, 18));
  const char* summary = nullptr;
  ASSERT_EQ(fp8opt_summary(optimizer, &summary), FP8OPT_OK);
  EXPECT_THAT(summary, HasSubstr("sgd"));
  ASSERT_EQ(fp8opt_zero_grad(optimizer), FP8OPT_OK);
  EXPECT_THAT(grad, ElementsAre(0, 0));
}

TEST_F(CInterface, FollowsAWeightThatMoves) {
  std::array<float, 2> elsewhere{1, 2};
  parameter.weight.data = elsewhere.data();
  ASSERT_EQ(fp8opt_take_weights(optimizer, &parameter, 1), FP8OPT_OK);
  ASSERT_EQ(fp8opt_step(optimizer), FP8OPT_OK);
  EXPECT_THAT(elsewhere, ElementsAre(-0.5, 0));
  EXPECT_THAT(weight, ElementsAre(10, 20));
  elsewhere[0] = std::numeric_limits<float>::infinity();
  EXPECT_TRUE(fails(fp8opt_take_weights(optimizer, &parameter, 1), FP8OPT_ARGUMENT_ERROR, "infinity"));
}

TEST_F(CInterface, MeasuresAndThenSkipsOrApplies) {
  ASSERT_EQ(fp8opt_set_loss_scale(optimizer, 4), FP8OPT_OK);
  ASSERT_EQ(fp8opt_measure(optimizer, &report), FP8OPT_OK);
  EXPECT_EQ(report.grad_norm, 2.5);
  ASSERT_EQ(fp8opt_skip(optimizer), FP8OPT_OK);
  ASSERT_EQ(fp8opt_last_step(optimizer, &report), FP8OPT_OK);
  EXPECT_EQ(report.skip_reason, FP8OPT_SKIPPED_VETOED);

  double lr = 0;
  ASSERT_EQ(fp8opt_set_lr(optimizer, nullptr, 4), FP8OPT_OK);
  ASSERT_EQ(fp8opt_lr(optimizer, "slow", &lr), FP8OPT_OK);
  EXPECT_EQ(lr, 2);
  ASSERT_EQ(fp8opt_measure(optimizer, nullptr), FP8OPT_OK);
  ASSERT_EQ(fp8opt_apply(optimizer), FP8OPT_OK);
  EXPECT_THAT(weight, ElementsAre(7, 16));

  ASSERT_EQ(fp8opt_set_grad(optimizer, "w", nullptr), FP8OPT_OK);
  ASSERT_EQ(fp8opt_step(optimizer), FP8OPT_OK);
  EXPECT_THAT(weight, ElementsAre(7, 16));
}

TEST_F(CInterface, HoldsGradientsWhoseMemoryIsReused) {
  const fp8opt_view view{grad.data()};
  EXPECT_TRUE(fails(fp8opt_take_grad(optimizer, "w", &view), FP8OPT_ARGUMENT_ERROR, "held or released"));
  remake({"fp8opt.gradients=held", "fp8opt.held_dtype=e4m3"});
  EXPECT_TRUE(fails(fp8opt_step(optimizer), FP8OPT_ARGUMENT_ERROR, "'w' has no gradient"));
  EXPECT_TRUE(fails(fp8opt_take_grad(optimizer, nullptr, &view), FP8OPT_ARGUMENT_ERROR, "name"));
  EXPECT_TRUE(fails(fp8opt_take_grad(optimizer, "z", &view), FP8OPT_ARGUMENT_ERROR, "'z'"));

  ASSERT_EQ(fp8opt_take_grad(optimizer, "w", &view), FP8OPT_OK);
  grad = {2, 8};
  ASSERT_EQ(fp8opt_take_grad(optimizer, "w", &view), FP8OPT_OK);
  grad = {99, 99};
  EXPECT_THAT(weight, ElementsAre(10, 20));
  ASSERT_EQ(fp8opt_step(optimizer), FP8OPT_OK);
  EXPECT_THAT(weight, ElementsAre(8, 16));

  ASSERT_EQ(fp8opt_take_grad(optimizer, "w", nullptr), FP8OPT_OK);
  ASSERT_EQ(fp8opt_step(optimizer), FP8OPT_OK);
  EXPECT_THAT(weight, ElementsAre(8, 16));
  std::int64_t bytes = 0;
  ASSERT_EQ(fp8opt_gradient_bytes(optimizer, &bytes), FP8OPT_OK);
  EXPECT_EQ(bytes, 128 + 1);
}

TEST_F(CInterface, AppliesAReleasedGradientAtOnce) {
  remake({"fp8opt.gradients=released"});
  const fp8opt_view view{grad.data()};
  ASSERT_EQ(fp8opt_take_grad(optimizer, "w", &view), FP8OPT_OK);
  EXPECT_THAT(weight, ElementsAre(8.5, 18));
  EXPECT_TRUE(fails(fp8opt_take_grad(optimizer, "w", &view), FP8OPT_ARGUMENT_ERROR, "has had its gradient"));
  ASSERT_EQ(fp8opt_step(optimizer), FP8OPT_OK);
  ASSERT_EQ(fp8opt_last_step(optimizer, &report), FP8OPT_OK);
  EXPECT_EQ(report.grad_norm, 5);
  EXPECT_THAT(weight, ElementsAre(8.5, 18));
}

TEST_F(CInterface, SavesAndLoadsWithOwnBytes) {
  const Scratch scratch;
  const std::string path = scratch / "run";
  const std::string own("a\0b", 3);
  const fp8opt_save_options options{.user_data = own.data(), .user_bytes = own.size(), .background = 1};
  ASSERT_EQ(fp8opt_step(optimizer), FP8OPT_OK);
  ASSERT_EQ(fp8opt_save(optimizer, path.c_str(), &options), FP8OPT_OK);
  ASSERT_EQ(fp8opt_wait_for_save(optimizer), FP8OPT_OK);
  ASSERT_EQ(fp8opt_step(optimizer), FP8OPT_OK);

  fp8opt_load_report loaded{};
  const fp8opt_load_options weights_only{.weights_only = 1};
  ASSERT_EQ(fp8opt_load(optimizer, path.c_str(), &weights_only, &loaded), FP8OPT_OK);
  EXPECT_EQ(loaded.weights_only, 1);
  ASSERT_EQ(fp8opt_load(optimizer, path.c_str(), nullptr, &loaded), FP8OPT_OK);
  EXPECT_EQ(loaded.weights_only, 0);
  EXPECT_EQ(loaded.step, 1);
  EXPECT_EQ(std::string(static_cast<const char*>(loaded.user_data), loaded.user_bytes), own);
  EXPECT_THAT(weight, ElementsAre(8.5, 18));

  corrupt_data(path);
  EXPECT_TRUE(
      fails(fp8opt_load(optimizer, path.c_str(), nullptr, nullptr), FP8OPT_CHECKPOINT_ERROR, "checksum"));
}

TEST_F(CInterface, AReportedLossReachesTheCheckpoint) {
  const Scratch scratch;
  ASSERT_EQ(fp8opt_report_loss(optimizer, 2.5F), FP8OPT_OK);
  ASSERT_EQ(fp8opt_step(optimizer), FP8OPT_OK);
  ASSERT_EQ(fp8opt_save(optimizer, (scratch / "run").c_str(), nullptr), FP8OPT_OK);

  const Parameter same{.name = "w", .shape = {2}, .weight = {weight.data(), DType::f32}, .group = "slow"};
  const FP8Optimizer resumed(FromCheckpoint{scratch / "run"}, {same}, Config::from_json(kSgd));
  EXPECT_EQ(resumed.last_step().loss, 2.5);
}

// One step with a gradient of 2 gives m = 1 and v = 1, and moves the master by the rate.
TEST_F(CInterface, TrainsSavesAndReadsTheCompactState) {
  constexpr const char* kCompact = R"({
    "optimizer": {"type": "AdamW",
                  "params": {"lr": 0.000244140625, "betas": [0.5, 0.75], "eps": 1e-20, "weight_decay": 0}},
    "gradient_clipping": 0,
    "fp8opt": {"state": "compact"}
  })";
  constexpr std::uint16_t kOne = 0x3F80;  // as bf16
  shape = 4096;
  std::vector<std::uint16_t> weights(shape, kOne);
  std::vector<float> values(shape, 2);
  parameter = {"w", &shape, 1, {weights.data(), FP8OPT_BF16}, {values.data()}};
  const Scratch scratch;
  fp8opt_destroy(std::exchange(optimizer, nullptr));
  ASSERT_EQ(create({.config_json = kCompact}, &optimizer), FP8OPT_OK) << fp8opt_last_error();
  ASSERT_EQ(fp8opt_step(optimizer), FP8OPT_OK);
  ASSERT_EQ(fp8opt_save(optimizer, (scratch / "c").c_str(), nullptr), FP8OPT_OK);
  ASSERT_EQ(fp8opt_step(optimizer), FP8OPT_OK);
  ASSERT_EQ(fp8opt_load(optimizer, (scratch / "c").c_str(), nullptr, nullptr), FP8OPT_OK);

  std::int64_t bytes = 0;
  ASSERT_EQ(fp8opt_state_bytes(optimizer, &bytes), FP8OPT_OK);
  EXPECT_EQ(bytes, 3 * 4096 + 2 * 32);
  EXPECT_THAT(weights, testing::Each(kOne));
  for (const auto& [slot, expected] :
       {std::pair<const char*, float>{nullptr, 1 - 0x1p-12F}, {"m", 1}, {"v", 1}}) {
    ASSERT_EQ(fp8opt_read(optimizer, "w", slot, values.data(), shape), FP8OPT_OK);
    EXPECT_THAT(values, testing::Each(expected));
  }
}

TEST_F(CInterface, TakesSettingsAndRedirectsItsLog) {
  std::string log;
  const auto append = [](std::int32_t is_warning, const char* line, void* to) {
    *static_cast<std::string*>(to) += std::to_string(is_warning) + line;
  };
  ASSERT_EQ(fp8opt_log_to(append, &log), FP8OPT_OK);
  const char* const settings[] = {"optimizer.params.lr=0.125", nullptr};
  fp8opt_destroy(std::exchange(optimizer, nullptr));
  const fp8opt_status status = create({.config_json = kSgd, .settings = settings}, &optimizer);
  ASSERT_EQ(fp8opt_log_to(nullptr, nullptr), FP8OPT_OK);
  ASSERT_EQ(status, FP8OPT_OK);
  EXPECT_THAT(log, HasSubstr("0sgd with fp8 state"));
  double lr = 0;
  ASSERT_EQ(fp8opt_lr(optimizer, nullptr, &lr), FP8OPT_OK);
  EXPECT_EQ(lr, 0.125);
}

TEST_F(CInterface, ErrorsBecomeStatusesWithTheirText) {
  fp8opt_optimizer* other = nullptr;
  EXPECT_TRUE(fails(create({.config_json = "{\"fp16\": ["}, &other), FP8OPT_CONFIG_ERROR, "line 1"));
  EXPECT_TRUE(fails(create({.config_path = "/absent/ds.json"}, &other), FP8OPT_IO_ERROR, "/absent/ds.json"));
  EXPECT_TRUE(fails(create({kSgd, "ds.json"}, &other), FP8OPT_ARGUMENT_ERROR, "both"));
  EXPECT_TRUE(fails(create({.reserved = {0, 1}}, &other), FP8OPT_ARGUMENT_ERROR, "reserved"));
  parameter.grad.dtype = 256;
  EXPECT_TRUE(fails(create({kSgd}, &other), FP8OPT_ARGUMENT_ERROR, "'w': grad.dtype is 256"));
  parameter.name = nullptr;
  EXPECT_TRUE(fails(create({kSgd}, &other), FP8OPT_ARGUMENT_ERROR, "name"));
  EXPECT_EQ(other, nullptr);

  float value = 0;
  const char* text = nullptr;
  EXPECT_TRUE(fails(fp8opt_summary(nullptr, &text), FP8OPT_ARGUMENT_ERROR, "optimizer is null"));
  EXPECT_TRUE(fails(fp8opt_read(optimizer, "w", nullptr, &value, 1), FP8OPT_ARGUMENT_ERROR, "2 elements"));

  grad[1] = std::numeric_limits<float>::infinity();
  ASSERT_EQ(fp8opt_step(optimizer), FP8OPT_OK);
  ASSERT_EQ(fp8opt_last_step(optimizer, &report), FP8OPT_OK);
  EXPECT_STREQ(report.overflow_parameter, "w");
  EXPECT_TRUE(fails(fp8opt_step(optimizer), FP8OPT_LOSS_SCALE_ERROR, "floor"));

  std::thread([] { EXPECT_STREQ(fp8opt_last_error(), ""); }).join();
}

}  // namespace
}  // namespace fp8opt::test
