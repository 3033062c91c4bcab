// The descriptors for cuBLASLt, against its manual.
#include <gmock/gmock.h>

#include <set>

#include "fp8opt/error.h"
#include "layers/cuda/matmul_plan.h"
#include "tests/support/backend.h"

namespace fp8opt::detail {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

alignas(256) std::byte memory[512];
float tensor_scale = 1;

TensorRef matrix(std::int64_t rows, std::int64_t cols, DType dtype, Scaling scaling = Scaling::tensor) {
  TensorRef tensor{.data = memory, .rows = rows, .cols = cols, .dtype = dtype, .scaling = scaling};
  if (has_blocks(scaling)) tensor.block_scales = memory;
  if (is_narrow(dtype) && (!has_blocks(scaling) || dtype == DType::e2m1)) tensor.scale_inv = &tensor_scale;
  return tensor;
}

// Y[48, 384] = X[48, 640] * W[384, 640]^T
Product forward(DType dtype, Scaling input, Scaling weight, DType result = DType::bf16) {
  return {{matrix(48, 640, dtype, input)}, {matrix(384, 640, dtype, weight)}, matrix(48, 384, result)};
}

TEST(MatmulPlan, ForwardIsTnWithTheWeightAsA) {
  CPU_ONLY();
  const MatmulPlan plan = plan_matmul(forward(DType::e4m3, Scaling::tensor, Scaling::tensor));
  EXPECT_EQ(std::tuple(plan.a.rows, plan.a.cols, plan.a.transpose), std::tuple(640, 384, true));
  EXPECT_EQ(std::tuple(plan.b.rows, plan.b.cols, plan.b.transpose), std::tuple(640, 48, false));
  EXPECT_EQ(std::tuple(plan.d.rows, plan.d.cols), std::tuple(384, 48));
  EXPECT_EQ(plan.a.scales.mode, ScaleMode::scalar);
  EXPECT_FALSE(plan.scales_in_alpha);
  EXPECT_EQ(plan.beta, 0);
}

TEST(MatmulPlan, SixteenBitWeightGradientIsNtWithoutCopies) {
  CPU_ONLY();
  const Operand dy{matrix(48, 384, DType::bf16), true};
  const Operand x{matrix(48, 640, DType::bf16), true};
  const MatmulPlan plan = plan_matmul({dy, x, matrix(384, 640, DType::f32), {}, true});
  EXPECT_EQ(std::tuple(plan.a.rows, plan.a.cols, plan.a.transpose), std::tuple(640, 48, false));
  EXPECT_EQ(std::tuple(plan.b.rows, plan.b.cols, plan.b.transpose), std::tuple(384, 48, true));
  EXPECT_EQ(plan.beta, 1);
}

TEST(MatmulPlan, BlockwiseScalesAreOuterMajorAndPaddedToFour) {
  CPU_ONLY();
  const MatmulPlan plan = plan_matmul(forward(DType::e4m3, Scaling::block_1x128, Scaling::block_128x128));
  EXPECT_EQ(static_cast<int>(plan.a.scales.mode), 5);
  EXPECT_EQ(plan.a.scales.bytes(), 3 * 8 * 4);
  EXPECT_EQ(plan.a.scales.index(2, 4), 2 * 8 + 4);
  EXPECT_EQ(static_cast<int>(plan.b.scales.mode), 4);
  EXPECT_EQ(plan.b.scales.bytes(), 5 * 48 * 4);
  EXPECT_EQ(plan.b.scales.index(7, 3), 3 * 48 + 7);
}

TEST(MatmulPlan, MxScalesFillTilesOf128By4) {
  CPU_ONLY();
  const MatmulPlan plan = plan_matmul(forward(DType::e4m3, Scaling::mxfp8, Scaling::mxfp8));
  const ScaleLayout& scales = plan.a.scales;
  EXPECT_EQ(static_cast<int>(scales.mode), 2);
  EXPECT_EQ(plan.b.scales.bytes(), 128 * 20);
  EXPECT_EQ(scales.index(0, 3), 3);
  EXPECT_EQ(scales.index(32, 0), 4);
  EXPECT_EQ(scales.index(1, 0), 16);
  EXPECT_EQ(scales.index(0, 4), 512);
  EXPECT_EQ(scales.index(128, 0), 5 * 512);

  std::set<std::int64_t> places;
  for (int i = 0; i < 384 * 20; ++i) places.insert(scales.index(i / 20, i % 20));
  EXPECT_EQ(std::ssize(places), scales.bytes());
  EXPECT_EQ(*places.rbegin(), scales.bytes() - 1);
}

TEST(MatmulPlan, Fp4TensorScalesGoIntoAlpha) {
  CPU_ONLY();
  const MatmulPlan plan = plan_matmul(forward(DType::e2m1, Scaling::nvfp4_1x16, Scaling::nvfp4_16x16));
  EXPECT_TRUE(plan.scales_in_alpha);
  EXPECT_EQ(static_cast<int>(plan.a.scales.mode), 1);
  EXPECT_EQ(std::tuple(plan.a.scales.rows, plan.a.scales.cols, plan.a.scales.repeat),
            std::tuple(384, 40, 16));
  EXPECT_EQ(plan.a.alignment, 64);  // columns of 320 bytes
}

TEST(MatmulPlan, TakesOnlyTheDocumentedResultAndBiasTypes) {
  CPU_ONLY();
  const auto takes = [](DType operands, DType result, std::optional<DType> bias = {}) {
    Product product = forward(operands, Scaling::tensor, Scaling::tensor, result);
    if (bias) product.bias = matrix(1, 384, *bias);
    return cublaslt_takes_result(product);
  };
  EXPECT_TRUE(takes(DType::e4m3, DType::f16, DType::f16));
  EXPECT_TRUE(takes(DType::e4m3, DType::f32, DType::bf16));
  EXPECT_FALSE(takes(DType::e4m3, DType::f32, DType::f32));
  EXPECT_TRUE(takes(DType::bf16, DType::f32, DType::f32));
  EXPECT_TRUE(takes(DType::e2m1, DType::bf16));
  EXPECT_FALSE(takes(DType::e2m1, DType::f16));
  EXPECT_FALSE(takes(DType::bf16, DType::f16));
  EXPECT_FALSE(takes(DType::f32, DType::bf16));

  Product misaligned = forward(DType::e4m3, Scaling::tensor, Scaling::tensor);
  misaligned.result.data = memory + 2;
  EXPECT_FALSE(cublaslt_takes_result(misaligned));
}

TEST(MatmulPlan, EachFormatRunsOnItsOwnGenerations) {
  CPU_ONLY();
  const auto generations = [](TensorFormat format) {
    std::vector<int> found;
    for (const int capability : {75, 80, 89, 90, 100, 120}) {
      try {
        cublaslt_rules(format, capability, "");
        found.push_back(capability);
      } catch (const DeviceError&) {
        continue;
      }
    }
    return found;
  };
  using testing::ElementsAre;
  EXPECT_THAT(generations({DType::f16}), ElementsAre(75, 80, 89, 90, 100, 120));
  EXPECT_THAT(generations({DType::bf16}), ElementsAre(80, 89, 90, 100, 120));
  EXPECT_THAT(generations({DType::e5m2, Scaling::delayed}), ElementsAre(89, 90, 100, 120));
  EXPECT_THAT(generations({DType::e4m3, Scaling::block_128x128}), ElementsAre(90));
  EXPECT_THAT(generations({DType::e4m3, Scaling::mxfp8}), ElementsAre(100, 120));
  EXPECT_THAT(generations({DType::e2m1, Scaling::nvfp4_1x16}), ElementsAre(100, 120));
  EXPECT_THAT(generations({DType::hif8, Scaling::tensor}), ElementsAre());

  EXPECT_THAT(
      ([] {
        cublaslt_rules({DType::e4m3, Scaling::mxfp8}, 90, "layer 'up'");
      }),
      ThrowsMessage<DeviceError>(HasSubstr("layer 'up': e4m3 products with mxfp8 scaling need compute "
                                           "capability 10.0 or later, but this GPU has 9.0")));
}

}  // namespace
}  // namespace fp8opt::detail
