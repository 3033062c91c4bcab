// Each symptom that `doctor` knows, in a run that is made to show it.
#include "tests/tools/doctor_fixture.h"

namespace fp8opt::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// One tensor has the largest gradients, so it alone overflows whenever the scale is probed.
TEST_F(Doctor, AHealthyRunHasNoFindings) {
  for (const StatePrecision state : {StatePrecision::fp32, StatePrecision::fp8, StatePrecision::lean,
                                     StatePrecision::minimal, StatePrecision::compact}) {
    config_.state = state;
    EXPECT_THAT(findings_after(400, [](int, int tensor) { return tensor == 0 ? 0.001 : 0.01; }),
                ElementsAre());
  }
  EXPECT_THAT(findings_after(0, steady), ElementsAre());
  EXPECT_THAT(findings_after(12, steady), ElementsAre());
}

TEST_F(Doctor, FindsACollapsingScaleAndRanksItFirstAtTheFloor) {
  EXPECT_THAT(findings_after(200, [](int step, int) { return step > 100 ? INFINITY : 0.005; }),
              ElementsAre("scale_collapse", "frequent_skips"));
  EXPECT_TRUE(stopped_at_floor_);
  EXPECT_EQ(report_[0]["severity"], "critical");
  EXPECT_THAT(
      findings_after(200, [](int step, int) { return 0.005 * std::pow(1.12, std::max(step - 130, 0)); }),
      testing::IsSupersetOf({"scale_collapse", "norm_growth"}));
}

TEST_F(Doctor, FindsTheTensorBehindMostOverflows) {
  config_.loss_scale.consecutive_hysteresis = true;
  EXPECT_THAT(findings_after(
                  300, [](int step, int tensor) { return tensor == 1 && step % 15 == 0 ? INFINITY : 0.005; }),
              ElementsAre("overflow_source"));
  EXPECT_THAT(report_[0]["title"].get<std::string>(), HasSubstr("'second'"));
  EXPECT_THAT(findings_after(300, [](int step, int) { return step % 15 == 0 ? INFINITY : 0.005; }),
              ElementsAre());
}

TEST_F(Doctor, FindsAStaticScaleThatIsTooHigh) {
  config_.loss_scale = {.initial = 0x1p30};
  EXPECT_THAT(findings_after(20, steady), ElementsAre("frequent_skips"));
}

// The norm is 0.005 * sqrt(8192) = 0.45.
TEST_F(Doctor, FindsConstantClipping) {
  config_.gradient_clipping = 0.01;
  EXPECT_THAT(findings_after(200, steady), ElementsAre("constant_clipping"));
  EXPECT_THAT(report_[0]["evidence"].get<std::string>(), HasSubstr("median norm is 0.4"));
}

TEST_F(Doctor, ConstantClippingAtAUsualLimitOrBesideAFallingLossIsOnlyANotice) {
  EXPECT_THAT(findings_after(200, [](int, int) { return 0.2; }), ElementsAre());
  EXPECT_THAT(whole_report_["notices"][0].get<std::string>(), HasSubstr("the median norm is 18"));
  config_.gradient_clipping = 0.01;
  loss_ = [](int step) { return 5 - 0.01 * step; };
  EXPECT_THAT(findings_after(200, steady), ElementsAre());
}

TEST_F(Doctor, FindsAStall) {
  first_veto_ = 61;
  EXPECT_THAT(findings_after(75, steady), ElementsAre());
  EXPECT_THAT(findings_after(200, steady), ElementsAre("stalled"));
  EXPECT_EQ(report_[0]["since_step"], 61);
  EXPECT_THAT(evidence(), HasSubstr("140 of them because the loop called skip()"));
  EXPECT_EQ(whole_report_["resume_from"], path());

  first_veto_ = 1;
  EXPECT_THAT(findings_after(140, steady), ElementsAre("stalled"));
  first_veto_ = INT_MAX;
  config_.loss_scale = {};
  EXPECT_THAT(findings_after(90, [](int step, int) { return step > 50 ? 0 : 0.005; }),
              ElementsAre("stalled"));
  EXPECT_THAT(evidence(), HasSubstr("last 40 steps was zero"));
  EXPECT_THAT(findings_after(300, [](int step, int) { return step > 270 ? INFINITY : 0.005; }),
              ElementsAre("stalled"));
}

TEST_F(Doctor, FindsUpdatesBelowTheMastersResolutionAndItsAdviceHelps) {
  config_.optimizer.lr = 1e-7;
  EXPECT_THAT(findings_after(60, steady), ElementsAre("lost_updates"));
  EXPECT_THAT(report_[0]["try"].get<std::string>(), HasSubstr("\"fp32\""));
  config_.state = StatePrecision::fp32;
  EXPECT_THAT(findings_after(60, steady), ElementsAre());
}

// Muon moves a weight of a 64 x 64 matrix by an eighth of the rate, and FP16 has a spacing near 2^-16 there.
TEST_F(Doctor, KnowsTheSizeOfMuonsUpdates) {
  config_.optimizer = {{.lr = 1e-5}, OptimizerType::muon};
  config_.loss_scale = {};
  EXPECT_THAT(findings_after(3, steady), ElementsAre());
  config_.state = StatePrecision::fp32;
  config_.groups = {{.name = "all", .lr = 5e-7, .state = StatePrecision::fp8, .patterns = {"*"}}};
  EXPECT_THAT(findings_after(3, steady), ElementsAre("lost_updates"));
  EXPECT_THAT(report_[0]["try"].get<std::string>(), HasSubstr("the state of group 'all'"));
}

TEST_F(Doctor, FindsFrequentSpikesAndTheirTensor) {
  config_ = {.spike_threshold = 3, .tensor_norm_history = 20};
  const auto every = [](int period) {
    return [period](int step, int tensor) { return tensor == 1 && step % period == 0 ? 0.5 : 0.005; };
  };
  EXPECT_THAT(findings_after(200, every(50)), ElementsAre());
  EXPECT_THAT(findings_after(200, every(15)), ElementsAre("frequent_spikes"));
  EXPECT_THAT(report_[0]["evidence"].get<std::string>(),
              HasSubstr("step 195 the largest gradient was that of 'second'"));
}

// An update is about 0.23 of the rate. The largest weight of a block is near 0.05, so an integer master has a
// unit of 2^-19 or 2^-18. Beside bf16 the spacing is about 2^-21, beside FP16 2^-24, and in fp32 2^-29.
TEST_F(Doctor, KnowsTheResolutionOfEachCompactMaster) {
  const auto advice_at = [&](DType weight, double lr, StatePrecision state = StatePrecision::compact) {
    weight_ = weight;
    config_.state = state;
    config_.optimizer.lr = lr;
    return findings_after(60, steady).empty() ? "none" : report_[0]["try"].get<std::string>();
  };
  EXPECT_EQ(advice_at(DType::e4m3, 5e-7), "none");
  EXPECT_THAT(advice_at(DType::e4m3, 5e-7, StatePrecision::fp8), HasSubstr("\"fp32\""));
  EXPECT_THAT(advice_at(DType::e4m3, 5e-8), HasSubstr("\"fp32\""));
  EXPECT_EQ(advice_at(DType::bf16, 1e-7), "none");
  EXPECT_EQ(advice_at(DType::f16, 1.2e-8), "none");
  EXPECT_THAT(advice_at(DType::bf16, 1.2e-8), HasSubstr("\"lean\""));
  EXPECT_EQ(advice_at(DType::bf16, 1.2e-8, StatePrecision::lean), "none");
  EXPECT_EQ(advice_at(DType::bf16, 1e-9, StatePrecision::lean), "raise optimizer.lr");
  EXPECT_EQ(advice_at(DType::bf16, 1e-9), "raise optimizer.lr");
}

// The square of such a gradient underflows.
TEST_F(Doctor, FindsAVarianceOfZeroBesideALiveMomentum) {
  config_.optimizer.eps = 1e-30;
  for (const StatePrecision state : {StatePrecision::fp8, StatePrecision::compact}) {
    config_.state = state;
    EXPECT_THAT(findings_after(5, [](int, int) { return 1e-25; }), ElementsAre("dead_variance"));
  }
}

TEST_F(Doctor, FindsStateThatIsNotFinite) {
  config_ = sgd(3e38);
  EXPECT_THAT(findings_after(2, [](int, int) { return 100; }), ElementsAre("nonfinite_state"));
}

// A step in which one tensor overflows is applied to the other, and its norm is infinite.
class DoctorOfReleased : public Doctor {
 protected:
  DoctorOfReleased() {
    config_.gradients = GradientMode::released;
    config_.gradient_clipping = 0;
  }
};

TEST_F(DoctorOfReleased, AHealthyRunHasNoFindings) {
  config_.tensor_clipping = 2;
  const auto uneven = [](int, int tensor) { return tensor == 0 ? 1e-6 : 0.01; };
  for (const int steps : {20, 40, 400}) EXPECT_THAT(findings_after(steps, uneven), ElementsAre()) << steps;
}

TEST_F(DoctorOfReleased, OverflowsAtTheEndAreNoRunawayNorm) {
  EXPECT_THAT(
      findings_after(100, [](int step, int tensor) { return tensor == 1 && step > 96 ? INFINITY : 0.005; }),
      ElementsAre());
}

TEST_F(DoctorOfReleased, FindsATensorThatIsNeverUpdated) {
  config_.loss_scale = {};
  EXPECT_THAT(findings_after(40, [](int, int tensor) { return tensor == 1 ? INFINITY : 0.005; }),
              ElementsAre("overflow_source", "frequent_skips"));
  EXPECT_THAT(evidence(), HasSubstr("on 40 steps; the next tensor, 'first', on 0"));
}

TEST_F(DoctorOfReleased, FindsAScaleThatOneTensorDroveToItsFloor) {
  EXPECT_THAT(
      findings_after(200, [](int step, int tensor) { return tensor == 1 && step > 100 ? INFINITY : 0.005; }),
      testing::IsSupersetOf({"scale_collapse", "overflow_source"}));
  EXPECT_TRUE(stopped_at_floor_);
  EXPECT_EQ(report_[0]["severity"], "critical");
}

// The mean of the clipped norms grows by a tenth of a percent on most of these steps.
TEST_F(DoctorOfReleased, FindsConstantClippingAndNamesItsOwnSetting) {
  config_.loss_scale = {};
  config_.tensor_clipping = 1.1;
  EXPECT_THAT(findings_after(250, [](int step, int) { return step > 40 ? 0.02 : 0.005; }),
              ElementsAre("constant_clipping"));
  EXPECT_THAT(evidence(), HasSubstr("against a limit of 1.1"));
  EXPECT_THAT(report_[0]["try"].get<std::string>(), HasSubstr("raise tensor_clipping"));
}

TEST_F(DoctorOfReleased, HistoryTellsPartialStepsFromSkippedOnes) {
  config_.loss_scale = {};
  findings_after(
      4, [](int step, int tensor) { return step == 2 || (step == 4 && tensor == 1) ? INFINITY : 0.005; });
  const auto history = [&](const char* format) {
    return run_cli({"history", scratch_ / "c", "--format", format}).out;
  };
  EXPECT_THAT(history("chart"), HasSubstr("   skipped | x\n   partial |   x\n"));
  EXPECT_THAT(history("svg"), HasSubstr("step 2: overflow first<"));
  EXPECT_THAT(history("svg"), HasSubstr("step 4: applied, but for an overflow in second<"));
  EXPECT_THAT(history("csv"), testing::EndsWith(",none,\"second\",0\n"));
}

}  // namespace
}  // namespace fp8opt::test
