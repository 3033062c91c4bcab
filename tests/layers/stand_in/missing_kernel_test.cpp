// What the layers do where cuBLASLt has no kernel.
#include <gmock/gmock.h>

#include <memory>

#include "base/log.h"
#include "tests/emulation/emulation.h"
#include "tests/layers/stand_in/kernel_gaps.h"
#include "tests/layers/support/integers.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

using emulation::Kernel;
using emulation::kernel_gap;
using Report = emulation::KernelGap::Report;
using testing::Contains;
using testing::HasSubstr;

class MissingKernel : public testing::Test {
 protected:
  void SetUp() override {
    detail::redirect_log([warnings = warnings_](bool is_warning, const std::string& line) {
      if (is_warning) warnings->push_back(line);
    });
  }
  void TearDown() override { kernel_gap = {}; }

  // Whatever the path, each result is the exact one rounded once. The gradients add to old ones.
  static void check(const LayerWorkspace& workspace, Recipe recipe, DType dtype, std::int64_t tokens = 32) {
    if (recipe.fp4) recipe.fp8_wgrad = false;
    Linear layer(workspace, {"up", 160, 32, recipe});
    const Inputs in = integer_inputs(recipe, tokens, 160, 32);
    const DeviceMatrix x(in.x, dtype), weight(in.weight), bias(in.bias, dtype), dy(in.dy, dtype);
    const DeviceMatrix y(in.dy, dtype), dx(in.x, dtype), dweight(in.weight, dtype), dbias(in.bias, dtype);
    layer.forward(tokens, x.view(), {weight.view(), {}, bias.view()}, y.view());
    layer.backward(tokens, x.view(), {weight.view()}, dy.view(), dx.view(), {dweight.view(), dbias.view()});

    const Outputs exact = exact_outputs(in);
    expect_near(
        {y.read(), dx.read(), dweight.read(), dbias.read()},
        {rounded(exact.y, {dtype}), rounded(exact.dx, {dtype}),
         rounded(plus(exact.dweight, in.weight), {dtype}), rounded(plus(exact.dbias, in.bias), {dtype})},
        0);
  }

  static void check(const char* recipe, DType dtype) {
    check(LayerWorkspace(test_context()), recipe_case(recipe), dtype);
  }

  emulation::MachineGuard machine_guard_;
  std::shared_ptr<std::vector<std::string>> warnings_ = std::make_shared<std::vector<std::string>>();
};

TEST_F(MissingKernel, ABiasIsAddedAfterwardsWithOneWarning) {
  for (const Report report : {Report::by_heuristic, Report::by_empty_list, Report::by_matmul}) {
    kernel_gap = {[](const Kernel& kernel) { return kernel.adds_bias; }, report};
    warnings_->clear();
    const LayerWorkspace workspace(test_context());
    for (const std::int64_t tokens : {32, 48}) check(workspace, recipe_case("current"), DType::bf16, tokens);
    EXPECT_THAT(*warnings_,
                testing::ElementsAre(testing::AllOf(HasSubstr("32 x 160 e4m3"), HasSubstr("bf16 with a bias"),
                                                    HasSubstr("slower"))));
  }
}

TEST_F(MissingKernel, ASixteenBitResultIsRoundedFromFp32) {
  kernel_gap.contains = [](const Kernel& kernel) { return kernel.result != CUDA_R_32F; };
  check("blockwise", DType::f16);
  EXPECT_THAT(*warnings_, Contains(HasSubstr("giving f16")));
}

TEST_F(MissingKernel, OperandsAreDecodedToFp32) {
  kernel_gap.contains = [](const Kernel& kernel) { return kernel.operands != CUDA_R_32F; };
  for (const char* recipe : {"bf16", "current", "blockwise"}) {
    for (const DType dtype : {DType::f32, DType::bf16}) check(recipe, dtype);
  }
  emulation::machine().compute_capability = 100;
  for (const char* recipe : {"mxfp8", "nvfp4"}) check(recipe, DType::bf16);
  EXPECT_THAT(*warnings_, Contains(HasSubstr("e2m1")));
}

TEST_F(MissingKernel, Fp4IsNotAskedForFp16) {
  emulation::machine().compute_capability = 100;
  check("nvfp4", DType::f16);
  EXPECT_THAT(*warnings_, testing::IsEmpty());
}

TEST_F(MissingKernel, WithNoneForFp32ItIsAnError) {
  kernel_gap.contains = [](const Kernel&) { return true; };
  EXPECT_TRUE(throws_naming<DeviceError>([] { check("current", DType::f32); }, {"no kernel", "32 x 160"}));
}

}  // namespace
}  // namespace fp8opt::test
