// The fused kernels against the tile operations, which are all that the portable instruction set has.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "fp8opt/detail/tensor/scales.h"
#include "tensor/cpu/processor.h"
#include "tests/optimizer/planned_matrix.h"

namespace fp8opt::test {
namespace {

// Whole tiles, some whole blocks, and a part of one.
constexpr std::int64_t kFusedSize = 3 * detail::kFusedTile + 3 * detail::kStateBlock + 37;

constexpr std::array kGradTypes{DType::bf16, DType::f32, DType::f16, DType::e4m3, DType::e5m2};

struct FusedTrial {
  std::vector<float> masters = gaussian(kFusedSize, 1, 0.02);
  std::vector<float> grads = gaussian(kFusedSize, 2, 3);
  float grad_scale_inv = 0.03F;  // of FP8
  float scale = 0x1p11F;         // of an FP8 weight, before the steps
  float next_scale = 0x1p12F;
  std::function<void(PlannedMatrix&)> prepare = [](PlannedMatrix& /*matrix*/) {};
};

// What two steps leave. The gradient moves between them, so that no value meets only its own state.
std::vector<Bytes> outcome_of(const FusedTrial& trial, const Mix& mix, DType grad,
                              InstructionSet instruction_set) {
  PlannedMatrix matrix(mix, trial.masters, trial.scale, instruction_set);
  if (matrix.plan().weight.scale_inv != nullptr) matrix.scalars.weight_scale = trial.next_scale;
  trial.prepare(matrix);
  std::vector<float> grads = trial.grads;
  if (grad == DType::e4m3) {
    // The step is skipped for a NaN, which is all that E4M3 has for what is not finite.
    std::ranges::replace_if(grads, std::not_fn(detail::is_finite), 448.0F);
  }
  std::vector<Bytes> outcome;
  for (int step = 0; step < 2; ++step) {
    matrix.set_grad(grad, grads, detail::format_of(grad).bits == 8 ? trial.grad_scale_inv : 1);
    std::rotate(grads.begin(), grads.begin() + 3, grads.end());
    const std::uint32_t amax = matrix.step().amax_bits;
    for (Bytes& bytes : matrix.stored()) outcome.push_back(std::move(bytes));
    if (matrix.plan().weight.scale_inv == nullptr) continue;
    const auto bytes = std::bit_cast<std::array<std::uint8_t, 4>>(std::min(amax, 0x7F800001U));  // any NaN
    outcome.emplace_back(bytes.begin(), bytes.end());
  }
  return outcome;
}

testing::AssertionResult same_outcome(const std::vector<Bytes>& actual, const std::vector<Bytes>& expected) {
  for (std::size_t array = 0; array < expected.size(); ++array) {
    const auto [found, wanted] = std::ranges::mismatch(actual.at(array), expected[array]);
    if (wanted == expected[array].end()) continue;
    return testing::AssertionFailure() << "byte " << wanted - expected[array].begin() << " of array " << array
                                       << " is " << int{*found} << ", not " << int{*wanted};
  }
  return testing::AssertionSuccess();
}

// Each value has a magnitude of its own, down to `binades` below the largest, and some are zeros of either
// sign.
std::vector<float> spread_values(std::uint64_t seed, int largest_exponent, float binades) {
  std::vector<float> values = gaussian(kFusedSize, seed);
  const std::vector<float> shrink = uniform(kFusedSize, seed + 100);
  for (std::int64_t i = 0; i < kFusedSize; ++i) {
    const bool is_small = i % (i < kFusedSize / 2 ? 3 : 97) == 0;  // so that some runs have none
    values[i] =
        std::ldexp(values[i], largest_exponent - (is_small ? static_cast<int>(binades * shrink[i]) : 0));
    if (i % 211 == 210 || i / detail::kStateBlock == 5) values[i] *= 0;
  }
  return values;
}

class FusedKernels : public testing::TestWithParam<OptimizerConfig> {
 protected:
  void SetUp() override { CPU_ONLY(); }

  // The stage that reads the gradient depends on the moments' storages, but not on the master's.
  static void compare(const FusedTrial& trial) {
    using enum StatePrecision;
    std::size_t turn = 0;
    for (const StatePrecision state : {fp32, fp8, lean, minimal, compact}) {
      for (const DType weight : {DType::e4m3, DType::bf16, DType::f32, DType::f16, DType::e5m2}) {
        compare(trial, {state, weight, GetParam()}, kGradTypes[turn++ % kGradTypes.size()]);
      }
      for (const DType weight : {DType::e4m3, DType::bf16}) {
        compare(trial, {state, weight, GetParam()}, weight == DType::e4m3 ? DType::e4m3 : DType::bf16);
      }
    }
  }

  static void compare(const FusedTrial& trial, const Mix& mix, DType grad) {
    const std::vector<Bytes> expected = outcome_of(trial, mix, grad, InstructionSet::portable);
    for (const InstructionSet set : {InstructionSet::avx2, InstructionSet::avx512, InstructionSet::neon}) {
      if (!detail::is_available(set)) continue;
      EXPECT_TRUE(same_outcome(outcome_of(trial, mix, grad, set), expected))
          << mix.name() << ", " << detail::name_of(grad) << " gradients, " << detail::name_of(set);
    }
  }
};

TEST_P(FusedKernels, MatchOnOrdinaryValues) { compare({}); }

TEST_P(FusedKernels, MatchOnSubnormalCodesAndZeros) {
  compare({.masters = spread_values(1, -6, 36), .grads = spread_values(2, 6, 36)});
}

TEST_P(FusedKernels, MatchWhereWeightsSaturate) {
  FusedTrial trial{.next_scale = 0x1p13F};
  compare(trial);
  for (std::int64_t i = 0; i < kFusedSize; i += 301) {
    trial.masters[i] = std::copysign(i % 2 == 0 ? 0x1.fep127F : 0x1.ffp127F, trial.masters[i]);
  }
  trial.prepare = [](PlannedMatrix& matrix) { matrix.scalars.step.weight_decay = -0.05F; };
  compare(trial);
}

TEST_P(FusedKernels, MatchOnInfinityAndNan) {
  const float unusual[] = {INFINITY, -INFINITY, NAN, std::bit_cast<float>(0xFFFFFFFFU)};
  FusedTrial trial;
  for (std::int64_t i = 0; i < 8; ++i) trial.masters[263 * i] = unusual[i % 4];
  compare(trial);
  trial = {};
  for (std::int64_t i = 0; i < 8; ++i) trial.grads[263 * i + 3] = unusual[i % 4];
  compare(trial);
}

TEST_P(FusedKernels, MatchAtExtremeScales) {
  for (const int exponent : {-135, -107, -88, 92, 118}) {
    SCOPED_TRACE(exponent);
    const float scale = std::ldexp(1.0F, std::min(6 - exponent, 127));
    compare({.masters = spread_values(1, exponent, 20),
             .grads = spread_values(2, exponent < 0 ? exponent / 2 : 50, 70),
             .grad_scale_inv = std::ldexp(1.1F, exponent + 3),
             .scale = scale / 2,
             .next_scale = scale,
             .prepare = [](PlannedMatrix& matrix) { matrix.scalars.step.lr = 0x1p-130F; }});
  }
}

TEST_P(FusedKernels, MatchWithTinyBetasAndNoFeedback) {
  for (const float beta : {0.0F, 0x1p-20F, 0x1p-40F}) {
    compare({.grads = spread_values(2, -45, 20), .prepare = [&](PlannedMatrix& matrix) {
               matrix.scalars.step.beta1 = matrix.scalars.step.beta2 = beta;
               matrix.scalars.feedback_gain = 0;
             }});
  }
}

TEST_P(FusedKernels, MatchOnAPieceOfAWiderTensor) {
  compare({.masters = spread_values(1, -6, 12), .prepare = [](PlannedMatrix& matrix) {
             matrix.plan().placement = {
                 .base = 0xFFFFF000, .width = 384, .row_stride = 1024, .rows_per_plane = 99};
           }});
}

constexpr const char* kFusedRuleNames[] = {"adamw", "sgd", "momentum", "nesterov", "lion", "adam"};

INSTANTIATE_TEST_SUITE_P(, FusedKernels,
                         testing::Values(OptimizerConfig{}, kPlainSgd, kMomentumSgd,
                                         OptimizerConfig{{}, OptimizerType::sgd, true, 0.9, true}, kLion,
                                         OptimizerConfig{{}, OptimizerType::adam}),
                         [](const auto& test) { return std::string(kFusedRuleNames[test.index]); });

}  // namespace
}  // namespace fp8opt::test
