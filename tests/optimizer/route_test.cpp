// The fused kernels give the bits of the tile operations, so only these tests notice when they go unused.
#include <gtest/gtest.h>

#include "tensor/cpu/processor.h"
#include "tests/optimizer/planned_matrix.h"

namespace fp8opt::test {
namespace {

using detail::ArraySet;
using detail::UpdateRoute;
using detail::WeightWrite;
using enum DType;
using enum StatePrecision;

constexpr ArraySet kMasterArray = 0b001;
constexpr ArraySet kFirstSlot = 0b010;
constexpr ArraySet kMoments = 0b110;
constexpr ArraySet kWeightArray = detail::kWeightBit;

class Route : public testing::Test {
  void SetUp() override {
    CPU_ONLY();
    if (detail::Processor({}).instruction_set() == InstructionSet::portable) GTEST_SKIP() << "no vectors";
  }
};

struct MasterRoute {
  StatePrecision state;
  DType weight;
  ArraySet fused;
  ArraySet in_place;
};

constexpr MasterRoute kMasterRoutes[] = {{fp8, e4m3, kMasterArray | kWeightArray, 0},
                                         {lean, e4m3, kMasterArray | kWeightArray, 0},
                                         {compact, e4m3, kMasterArray | kWeightArray, 0},
                                         {compact, bf16, kMasterArray, 0},
                                         {minimal, e4m3, kMasterArray, 0},
                                         {fp8, bf16, kWeightArray, kMasterArray},
                                         {lean, bf16, kMasterArray, 0},
                                         {minimal, bf16, kMasterArray, 0},
                                         {fp8, e5m2, kMasterArray, 0},
                                         {fp8, f32, 0, kMasterArray},
                                         {fp8, f16, 0, kMasterArray},
                                         {lean, f16, 0, 0},
                                         {minimal, f16, 0, 0}};

TEST_F(Route, AdamWLionAndSgdAreFusedInEveryState) {
  const std::pair<OptimizerConfig, ArraySet> rules[] = {
      {{}, kMoments}, {kLion, kFirstSlot}, {kMomentumSgd, kFirstSlot}, {kPlainSgd, 0}};
  for (const auto& [optimizer, slots] : rules) {
    for (const MasterRoute& expected : kMasterRoutes) {
      const Mix mix{expected.state, expected.weight, optimizer};
      SCOPED_TRACE(mix.name());
      PlannedMatrix matrix(mix);
      const UpdateRoute route = matrix.route();
      EXPECT_TRUE(route.grad_in_place);
      EXPECT_NE(route.advance_master, nullptr);
      EXPECT_EQ(route.fused, expected.fused | slots);
      EXPECT_EQ(route.in_place, expected.in_place);
      EXPECT_EQ(matrix.step().declined_tiles, 0);
    }
  }
}

TEST_F(Route, AdamWUpdatesFp32StateWhereItIs) {
  const UpdateRoute route = PlannedMatrix({fp32, bf16}).route();
  EXPECT_NE(route.advance_master, nullptr);
  EXPECT_EQ(route.in_place, kMasterArray | kMoments);
  EXPECT_EQ(route.fused, kWeightArray);
}

TEST_F(Route, AnotherRuleHasItsStateDecodedAndStoredByTheKernels) {
  PlannedMatrix matrix({fp8, e4m3, {{}, OptimizerType::adagrad}});
  EXPECT_EQ(matrix.route().advance_master, nullptr);
  EXPECT_TRUE(matrix.route().grad_in_place);
  EXPECT_EQ(matrix.route().fused, kMasterArray | kFirstSlot | kWeightArray);
  EXPECT_EQ(matrix.step().declined_tiles, 0);
}

TEST_F(Route, FollowsTheGradientFromStepToStep) {
  for (const OptimizerConfig& optimizer : {OptimizerConfig{}, kLion}) {
    PlannedMatrix matrix({fp8, e4m3, optimizer});
    for (const DType grad : {bf16, e4m3, f32, e5m2, f16}) {
      for (const float scale_inv : {1.0F, 0.03F}) {
        matrix.set_grad(grad, gaussian(matrix.plan().owned.size(), 2), scale_inv);
        EXPECT_NE(matrix.route().advance_master, nullptr);
        EXPECT_EQ(matrix.route().grad_in_place, scale_inv == 1 || grad == e4m3 || grad == e5m2)
            << detail::name_of(grad) << " times " << scale_inv;
      }
    }
  }
}

TEST_F(Route, OnlyTheTileWithAHugeValueFallsBack) {
  PlannedMatrix matrix({fp8, e4m3});
  std::vector<float> grads = gaussian(matrix.plan().owned.size(), 2);
  grads[0] = 0x1p58F;
  matrix.set_grad(f32, grads);
  EXPECT_EQ(matrix.step().declined_tiles, 1);
}

TEST(UpdatePolicy, SaysWhoWritesEachKindOfWeight) {
  const auto write = [](StatePrecision state, DType weight, Scaling scaling) {
    return PlannedMatrix({state, weight, {}, scaling}).plan().policy.weight;
  };
  EXPECT_EQ(write(fp8, f32, Scaling::tensor_pow2), WeightWrite::as_master);
  EXPECT_EQ(write(lean, bf16, Scaling::tensor_pow2), WeightWrite::as_master);
  EXPECT_EQ(write(fp8, bf16, Scaling::tensor), WeightWrite::with_master);
  EXPECT_EQ(write(fp8, e4m3, Scaling::delayed), WeightWrite::with_master);
  EXPECT_EQ(write(fp8, e4m3, Scaling::mxfp8), WeightWrite::after_range);
  EXPECT_EQ(write(fp8, e4m3, Scaling::tensor), WeightWrite::in_recast);
  EXPECT_EQ(write(fp8, e2m1, Scaling::nvfp4_16x16), WeightWrite::in_recast);
  EXPECT_EQ(write(fp8, hif8, Scaling::tensor_pow2), WeightWrite::in_recast);
}

TEST(UpdatePolicy, OnlyAdamFeedsBackTheErrorOfAWeightThatIsItsWholeMaster) {
  EXPECT_TRUE(PlannedMatrix({minimal, bf16}).plan().policy.feeds_back_error);
  EXPECT_FALSE(PlannedMatrix({minimal, bf16, kLion}).plan().policy.feeds_back_error);
  EXPECT_FALSE(PlannedMatrix({minimal, f32}).plan().policy.feeds_back_error);
  EXPECT_FALSE(PlannedMatrix({lean, bf16}).plan().policy.feeds_back_error);
}

}  // namespace
}  // namespace fp8opt::test
