// The causes that `doctor` names, what it must not take for one, and where it sends a run back to.
// tests/examples/doctor_test.sh has real runs.
#include <fstream>

#include "tests/tools/doctor_fixture.h"

namespace fp8opt::test {
namespace {

class DoctorOfCauses : public Doctor {
 protected:
  using Ids = std::vector<std::string>;

  DoctorOfCauses() {
    config_ = {};
    weight_ = DType::bf16;
    loss_ = falling;
  }

  static double falling(int step) { return 2 + 4 * std::exp(-step / 15.0); }

  // From step 131 on the loss climbs, and the gradients of the second tensor with it.
  static double climb(int step) { return std::clamp(step - 130, 0, 10); }
  void diverge_until(int last) {
    loss_ = [](int step) { return falling(step) + 0.3 * climb(step); };
    train(last, [](int step, int tensor) { return 0.005 * (1 + tensor * climb(step)); });
  }

  std::string step_folder(const std::string& digits) const { return path() + "/step-00000" + digits; }
  bool advises(const std::string& text) const { return advice().find(text) != std::string::npos; }
};

TEST_F(DoctorOfCauses, TellsWhenAndWhereARunDivergedAndWhereToGoBackTo) {
  config_.tensor_norm_history = 200;
  save_every_ = 40;
  diverge_until(200);
  ASSERT_EQ(findings_at(path()), Ids{"diverged"});
  EXPECT_EQ(report_[0]["since_step"], 131);
  EXPECT_EQ(report_[0]["tensors"][0], "second");
  EXPECT_EQ(advice(), "lower optimizer.lr to 0.0003");
  EXPECT_EQ(whole_report_["resume_from"], step_folder("120"));
  EXPECT_EQ(findings_at(step_folder("120")), Ids{});
  EXPECT_EQ(findings_at(step_folder("160/")), Ids{"diverged"});
  EXPECT_EQ(whole_report_["resume_from"], step_folder("120"));
}

TEST_F(DoctorOfCauses, SeesADivergenceThatOnlyEarlierCheckpointsRemember) {
  config_.history_length = 50;
  save_every_ = 40;
  diverge_until(320);
  EXPECT_EQ(findings_at(path()), Ids{"diverged"});
  EXPECT_EQ(report_[0]["since_step"], 131);
  EXPECT_EQ(whole_report_["steps_examined"], 320);

  const Json steps = Json::parse(run_cli({"history", path(), "--last", "100", "--json"}).out)["steps"];
  ASSERT_EQ(steps.size(), 100);
  for (int index = 0; index < 100; ++index) EXPECT_EQ(steps[index]["step"], 221 + index);
  EXPECT_EQ(Json::parse(run_cli({"history", path(), "--json"}).out)["steps"].size(), 50);
}

TEST_F(DoctorOfCauses, SendsNobodyBackToADamagedCheckpoint) {
  save_every_ = 40;
  diverge_until(200);
  for (const auto& file : std::filesystem::directory_iterator(step_folder("120"))) {
    if (file.file_size() < 20000) continue;
    std::fstream data(file.path(), std::ios::in | std::ios::out | std::ios::binary);
    data.seekp(15000) << "damage";
  }
  findings_at(path());
  EXPECT_EQ(whole_report_["resume_from"], step_folder("080"));
}

TEST_F(DoctorOfCauses, KeepsTheBranchesOfARunApart) {
  config_.history_length = 50;
  save_every_ = 40;
  diverge_until(240);
  loss_ = falling;
  save_every_ = 70;
  train(300, steady, step_folder("120"));
  EXPECT_EQ(findings_at(path()), Ids{});
  EXPECT_EQ(findings_at(step_folder("240")), Ids{"diverged"});
  EXPECT_EQ(whole_report_["resume_from"], step_folder("120"));
}

TEST_F(DoctorOfCauses, ALossThatOtherDataHasRaisedIsNoDivergence) {
  loss_ = [](int step) { return falling(step) + (step > 150 ? 1.5 : 0); };
  EXPECT_EQ(findings_after(200, [](int step, int) { return step > 150 && step < 155 ? 0.02 : 0.005; }),
            Ids{});
  EXPECT_THAT(whole_report_["notices"][0].get<std::string>(), testing::HasSubstr("at step 151"));
}

TEST_F(DoctorOfCauses, AFineTuneThatJumpedAndNeverCameAllTheWayBackHasDiverged) {
  const auto size = [](int step, int) { return step == 3 ? 0.02 : 0.005; };
  const auto ending_at = [](double end) {
    return [end](int step) { return step < 3 ? 5.5 : end + 4 * std::exp((3 - step) / 10.0); };
  };
  config_.schedule = {.type = ScheduleType::warmup, .linear_warmup = true, .warmup_steps = 10};
  loss_ = ending_at(6.3);
  EXPECT_EQ(findings_after(60, size), Ids{"diverged"});
  loss_ = ending_at(5);
  EXPECT_EQ(findings_after(60, size), Ids{});
}

TEST_F(DoctorOfCauses, ALaterStageIsJudgedByItself) {
  train(100, steady);
  loss_ = [](int step) { return 9 - 0.01 * step; };
  train(200, [](int, int) { return 0.1; }, path(), {.stage = 2});
  EXPECT_EQ(findings_at(path()), Ids{});
  EXPECT_EQ(whole_report_["steps_examined"], 100);
}

TEST_F(DoctorOfCauses, ANegativeLossAndASpikeThatPassedAreHealthy) {
  loss_ = [](int step) { return falling(step) - 3 + (step >= 100 && step < 106 ? 4 : 0); };
  EXPECT_EQ(findings_after(200, [](int step, int) { return step >= 100 && step < 106 ? 0.02 : 0.005; }),
            Ids{});
}

TEST_F(DoctorOfCauses, ALossThatIsSuddenlyNotFiniteIsBlamedOnNeitherTheRateNorTheScale) {
  config_.loss_scale = {.dynamic = true, .initial = 1024};
  loss_ = [](int step) { return step > 100 ? NAN : falling(step); };
  ASSERT_EQ(findings_after(200, [](int step, int) { return step > 100 ? NAN : 0.005; }),
            Ids{"scale_collapse"});
  EXPECT_TRUE(advises("Inf or NaN in the data"));
}

// With beta2 at 0.999, a gradient of 300 times the usual one is most of v for thousands of steps.
TEST_F(DoctorOfCauses, FindsABatchThatFillsVUnlessItWasClippedOrSkipped) {
  loss_ = [](int step) { return step == 90 ? 40 : falling(step); };
  const auto size = [](int step, int) { return step == 90 ? 1.5 : 0.005; };
  ASSERT_EQ(findings_after(200, size), Ids{"bad_batch"});
  EXPECT_EQ(report_[0]["since_step"], 90);
  EXPECT_TRUE(whole_report_["resume_from"].is_null());
  config_.spike_threshold = 5;
  EXPECT_EQ(findings_after(200, size), Ids{});
  config_ = {.gradient_clipping = 1};
  EXPECT_EQ(findings_after(200, size), Ids{});
}

TEST_F(DoctorOfCauses, BlamesTheBadBatchAndNotItsLargerAftershock) {
  loss_ = [](int step) { return step == 90 ? 40 : step == 91 ? 400 : falling(step); };
  const auto size = [](int step, int) { return step == 90 ? 0.2 : step == 91 ? 5 : 0.005; };
  ASSERT_EQ(findings_after(200, size), Ids{"bad_batch"});
  EXPECT_EQ(report_[0]["since_step"], 90);
}

// As for a classifier with a batch of one: most examples are learned, and the others get rarer.
TEST_F(DoctorOfCauses, TakesHardExamplesNeitherForBadBatchesNorForAGrowingNorm) {
  const auto is_hard = [](int step) { return step < 30 || step % 23 == 0 || step > 297; };
  loss_ = [&](int step) { return is_hard(step) ? 2 : 0; };
  EXPECT_EQ(findings_after(300, [&](int step, int) { return is_hard(step) ? 0.02 : 1e-5; }), Ids{});
}

TEST_F(DoctorOfCauses, FindsARunThatBlewUpBeforeItHadLearnedAnything) {
  const auto is_wild = [](int step) { return step >= 20 && step < 24; };
  loss_ = [&](int step) { return is_wild(step) ? 8 : 1.4; };
  const auto size = [&](int step, int) { return is_wild(step) ? 0.05 : step < 20 ? 0.01 : 0.002; };
  ASSERT_EQ(findings_after(120, size), Ids{"diverged"});
  EXPECT_EQ(advice(), "lower optimizer.lr to 0.0001");
  loss_ = [&](int step) { return is_wild(step) ? 8 : step < 40 ? 1.4 : 0.5; };
  EXPECT_EQ(findings_after(120, size), Ids{});
}

TEST_F(DoctorOfCauses, TakesZeroGradientsForAStallUnlessTheLossIsZero) {
  const auto size = [](int step, int) { return step > 40 ? 0 : 0.005; };
  EXPECT_EQ(findings_after(80, size), Ids{"stalled"});
  loss_ = [](int step) { return step > 40 ? 0 : 1; };
  loss_noise_ = 0;
  EXPECT_EQ(findings_after(80, size), Ids{});
}

TEST_F(DoctorOfCauses, FindsAHighRateWithoutALossAndNamesTheKeyThatSetsIt) {
  loss_ = nullptr;
  config_.schedule = {.type = ScheduleType::warmup, .linear_warmup = true, .warmup_steps = 30, .max_lr = 0.5};
  ASSERT_EQ(findings_after(100, steady), Ids{"large_updates"});
  EXPECT_TRUE(advises("lower schedule.max_lr to 0.008"));  // 0.01 * (1.5 / 8) / sqrt(0.1 / 1.9)
}

TEST_F(DoctorOfCauses, FindsALowRateByGradientsThatGoOnAgreeing) {
  config_.optimizer.lr = 5e-6;
  config_.state = StatePrecision::fp32;
  EXPECT_EQ(findings_after(120, steady), Ids{});
  noise_shift_ = 0;
  EXPECT_EQ(findings_after(120, steady), Ids{"small_updates"});
  config_.schedule = {.type = ScheduleType::warmup, .warmup_steps = 1000};
  EXPECT_EQ(findings_after(120, steady), Ids{});
}

TEST_F(DoctorOfCauses, FindsAStumbleAtTheStartOnlyWithoutWarmup) {
  loss_ = [](int step) { return falling(step) + (step >= 2 && step <= 4 ? 8 : 0); };
  const auto size = [](int step, int) { return step >= 2 && step <= 4 ? 0.02 : 0.005; };
  EXPECT_EQ(findings_after(200, size), Ids{"missing_warmup"});
  config_.schedule = {.type = ScheduleType::warmup, .linear_warmup = true, .warmup_steps = 50};
  EXPECT_EQ(findings_after(200, size), Ids{});
}

TEST_F(DoctorOfCauses, FindsALargeEpsAndDoesNotLeaveTheRateTooHighWithoutIt) {
  config_.optimizer.eps = 1e-4;
  EXPECT_EQ(findings_after(60, steady), Ids{});
  config_.optimizer.eps = 1;
  ASSERT_EQ(findings_after(60, steady), Ids{"large_eps"});
  EXPECT_EQ(advice(), "set optimizer.eps to 1e-08");
  config_.optimizer.lr = 0.1;
  ASSERT_EQ(findings_after(60, steady), Ids{"large_eps"});
  EXPECT_TRUE(advises("and optimizer.lr to 0.0009"));  // 0.01 * 0.02 / sqrt(0.1 / 1.9)
}

TEST_F(DoctorOfCauses, FindsAStrongDecayInAGroupOrThroughV) {
  config_.groups = {{.name = "all", .weight_decay = 20, .patterns = {"*"}}};
  ASSERT_EQ(findings_after(60, steady), Ids{"strong_decay"});
  EXPECT_EQ(advice(), "set the weight_decay of group 'all' to 0.1");
  config_ = {.optimizer = {{.weight_decay = 0.1}}};
  EXPECT_EQ(findings_after(60, steady), Ids{});
  config_.optimizer.type = OptimizerType::adam;
  ASSERT_EQ(findings_after(60, steady), Ids{"strong_decay"});
  EXPECT_TRUE(advises("or use AdamW"));
}

TEST_F(DoctorOfCauses, FindsUnderflowOnlyInFp16) {
  const auto tiny = [](int, int) { return 1e-6; };
  EXPECT_EQ(findings_after(40, tiny), Ids{});
  weight_ = DType::f16;
  EXPECT_EQ(findings_after(40, tiny), Ids{"gradient_underflow"});
  config_.loss_scale.initial = 1024;
  EXPECT_EQ(findings_after(40, tiny), Ids{});
}

TEST_F(DoctorOfCauses, FindsAScheduleThatEndedLongBeforeTheRun) {
  config_.schedule = {.type = ScheduleType::warmup_cosine, .warmup_steps = 10, .total_steps = 100};
  EXPECT_EQ(findings_after(101, steady), Ids{});
  config_.schedule.type = ScheduleType::warmup_decay;
  config_.history_length = 50;
  ASSERT_EQ(findings_after(200, steady), Ids{"frozen_schedule"});
  EXPECT_TRUE(advises("schedule.total_steps to 200 or more"));

  config_ = {.optimizer = {{.lr = 0}}, .groups = {{.name = "head", .lr = 1e-3, .patterns = {"second"}}}};
  EXPECT_EQ(findings_after(60, steady), Ids{});
}

TEST_F(DoctorOfCauses, TheChartHasAxesAndMarksButNoPanelForAConstant) {
  first_veto_ = 96;
  train(100, steady);
  const std::string svg = run_cli({"history", path(), "--format", "svg"}).out;
  for (const char* text : {">loss<", ">gradient norm<", ">4<", ">50<", ">skipped: vetoed (5 of 100 steps)<",
                           ">loss scale: 1 throughout<", ">learning rate: 0.001 throughout<"})
    EXPECT_THAT(svg, testing::HasSubstr(text));
  EXPECT_THAT(svg, testing::Not(testing::HasSubstr(">loss scale<")));
}

}  // namespace
}  // namespace fp8opt::test
