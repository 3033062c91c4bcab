// The fused kernels give the bits of the tile operations, so only these tests notice when they go unused.
#include <gtest/gtest.h>

#include "optimizer/algorithm.h"
#include "optimizer/cpu/update.h"
#include "optimizer/state_arena.h"
#include "tensor/cpu/processor.h"
#include "tests/support/model.h"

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

// One matrix on the CPU, planned as an optimizer plans it.
class PlannedMatrix {
 public:
  static constexpr std::int64_t kSide = 128;
  static constexpr std::int64_t kSize = kSide * kSide;

  PlannedMatrix(StatePrecision state, DType weight, OptimizerType type = OptimizerType::adamw,
                Scaling scaling = Scaling::tensor_pow2)
      : rule_(detail::Algorithm(OptimizerConfig{{}, type}).rule()), update_(Cpu().instruction_set(), rule_) {
    const bool has_scale = detail::takes_tensor_scale(weight, scaling) && weight != f16;
    plan().weight = {weights_.data(),
                     has_scale ? &scale_inv_ : nullptr,
                     block_scales_.data(),
                     nullptr,
                     0,
                     kSide,
                     kSide,
                     weight,
                     scaling};
    plan().owned = plan().weight.all();
    set_grad(bf16);
    arena_ = {device_,
              plans_,
              {detail::state_layout(state, weight, {kSide, kSide}, rule_.slots, false)},
              type == OptimizerType::adamw};
    const std::vector<float> masters = gaussian(kSize, 1, 0.02);
    device_->cast(detail::float_ref(masters.data(), plan().weight, plan().owned), plan().master, plan().owned,
                  {});
  }

  struct Cpu : detail::Processor {
    Cpu() : Processor({.threads = 1}) {}
  };

  detail::ParameterPlan& plan() { return plans_[0]; }
  UpdateRoute route() { return update_.route(plan(), scalars_); }
  int declined_tiles() { return update_.run(plan(), scalars_, plan().owned).declined_tiles; }

  void set_grad(DType dtype, float first_value = 1) {
    std::vector<float> values = gaussian(kSize, 2, 1);
    values[0] = first_value;
    plan().grad = {.data = grads_.data(), .rows = kSide, .cols = kSide, .dtype = dtype};
    device_->cast(detail::float_ref(values.data(), plan().grad, plan().owned), plan().grad, plan().owned, {});
  }

 private:
  std::shared_ptr<detail::Device> device_ = detail::make_cpu_device({.threads = 1});
  Rule rule_;
  detail::RangeUpdate update_;
  detail::UpdateScalars scalars_{detail::rule_step({.lr = 1e-3}, 1, true), 1, 1, {}, 0};
  std::vector<float> weights_ = std::vector<float>(kSize);
  std::vector<float> grads_ = std::vector<float>(kSize);
  std::vector<float> block_scales_ = std::vector<float>(kSize);
  float scale_inv_ = 1;
  std::vector<detail::ParameterPlan> plans_{1};
  detail::StateArena arena_;
};

class Route : public testing::Test {
  void SetUp() override {
    CPU_ONLY();
    if (PlannedMatrix::Cpu().instruction_set() == InstructionSet::portable) GTEST_SKIP() << "no vectors";
  }
};

TEST_F(Route, AdamWIsFusedInEveryState) {
  struct Mix {
    StatePrecision state;
    DType weight;
    ArraySet fused;
    ArraySet in_place;
  };
  for (const Mix& mix : {Mix{fp8, e4m3, kMasterArray | kMoments | kWeightArray, 0},
                         {lean, e4m3, kMasterArray | kMoments | kWeightArray, 0},
                         {fp8, e5m2, kMasterArray | kMoments, 0},
                         {fp8, bf16, kMoments, kMasterArray},
                         {fp8, f32, kMoments, kMasterArray},
                         {lean, bf16, kMoments, 0},
                         {minimal, bf16, kMoments, 0},
                         {minimal, e4m3, kMoments, 0},
                         {fp32, bf16, 0, kMasterArray | kMoments}}) {
    SCOPED_TRACE(testing::Message() << detail::name_of(mix.state) << ", " << detail::name_of(mix.weight));
    PlannedMatrix matrix(mix.state, mix.weight);
    const UpdateRoute route = matrix.route();
    EXPECT_NE(route.kernels.advance, nullptr);
    EXPECT_EQ(route.fused, mix.fused);
    EXPECT_EQ(route.in_place, mix.in_place);
    EXPECT_EQ(matrix.declined_tiles(), 0);
  }
}

TEST_F(Route, AnotherRuleHasItsStateDecodedAndStoredByTheKernels) {
  PlannedMatrix matrix(fp8, e4m3, OptimizerType::lion);
  EXPECT_EQ(matrix.route().kernels.advance, nullptr);
  EXPECT_EQ(matrix.route().fused, kMasterArray | kFirstSlot | kWeightArray);
  EXPECT_EQ(matrix.declined_tiles(), 0);
}

TEST_F(Route, FollowsTheGradientFromStepToStep) {
  PlannedMatrix matrix(fp8, e4m3);
  for (const DType grad : {bf16, e4m3, f32, e5m2, f16}) {
    matrix.set_grad(grad);
    EXPECT_NE(matrix.route().kernels.advance, nullptr);
    EXPECT_EQ(matrix.route().grad_in_place, grad != e4m3 && grad != e5m2) << detail::name_of(grad);
  }
}

TEST_F(Route, OnlyTheTileWithAHugeValueFallsBack) {
  PlannedMatrix matrix(fp8, e4m3);
  matrix.set_grad(f32, 0x1p58F);
  EXPECT_EQ(matrix.declined_tiles(), 1);
}

TEST(UpdatePolicy, SaysWhoWritesEachKindOfWeight) {
  const auto write = [](StatePrecision state, DType weight, Scaling scaling) {
    return PlannedMatrix(state, weight, OptimizerType::adamw, scaling).plan().policy.weight;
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
  EXPECT_TRUE(PlannedMatrix(minimal, bf16).plan().policy.feeds_back_error);
  EXPECT_FALSE(PlannedMatrix(minimal, bf16, OptimizerType::lion).plan().policy.feeds_back_error);
  EXPECT_FALSE(PlannedMatrix(minimal, f32).plan().policy.feeds_back_error);
  EXPECT_FALSE(PlannedMatrix(lean, bf16).plan().policy.feeds_back_error);
}

}  // namespace
}  // namespace fp8opt::test
