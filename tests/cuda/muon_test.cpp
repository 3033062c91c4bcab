// Muon on CUDA beside Muon on the CPU, with the same products.
#include <gtest/gtest.h>

#include "optimizer/cuda/cuda_matrix_passes.h"
#include "tests/runtime/taken_gradients.h"
#include "tests/support/products.h"

namespace fp8opt::test {
namespace {

// The second of these is at an address that no vector load takes.
Model matrices_on(const Context& context) {
  Model model({{"odd.0", gaussian(4097, 1, 0.02), DType::e4m3, DType::bf16},
               {"odd.1", gaussian(4097, 2, 0.02), DType::bf16, DType::e5m2},
               {"stack", gaussian(3 * 16 * 384, 3, 0.02), DType::f16, DType::f16},
               {"qkv", gaussian(48 * 100, 4, 0.02)}},
              context);
  model[0].parameter.shape = model[1].parameter.shape = {17, 241};
  model[2].parameter.shape = {3, 384, 16};
  model[3].parameter.shape = {48, 100};
  return model;
}

TEST(CudaMuon, HasTheBitsOfTheCpuInEveryState) {
  for (const StatePrecision state : kAllStates) {
    const bool bf16 = state == StatePrecision::compact || state == StatePrecision::lean;
    Config config{.optimizer = {{.lr = 0.05, .weight_decay = 0.1}, OptimizerType::muon},
                  .gradient_clipping = 1,
                  .state = state,
                  .weight_average = 0.9};
    config.groups = {{.name = "qkv", .patterns = {"qkv"}, .split = {16, 4, 4}}};
    std::vector<std::vector<Bytes>> results;
    for (const Context& context : {Context{}, test_context()}) {
      Model model = matrices_on(with_products(context, bf16));
      FP8Optimizer optimizer = model.optimizer(config);
      for (int step = 0; step < 2; ++step) {
        for (std::size_t i = 0; i < model.size(); ++i)
          model[i].grad.write(gaussian(detail::element_count(model[i].parameter.shape, "it"), 10 * step + i),
                              0.03F);
        optimizer.step();
      }
      results.push_back(model.snapshot(optimizer, {"m", "weight_average"}));
    }
    EXPECT_TRUE(results[0] == results[1]) << static_cast<int>(state);
  }
}

// A step takes strips only of matrices that are too large for a test's products.
TEST(CudaMuon, MirrorsStrips) {
  constexpr std::int64_t kSide = 150;
  const std::vector<float> values = gaussian(2 * kSide * kSide, 1);
  const auto passes = detail::make_cuda_matrix_passes(detail::CudaStream(test_context()),
                                                      detail::make_device(test_context()));
  for (const DType dtype : {DType::f32, DType::bf16}) {
    TestArray matrices(test_context(), dtype, std::ssize(values), 0);
    matrices.write(values);
    std::vector<float> expected = matrices.read();
    for (std::int64_t i = 0; i < std::ssize(expected); ++i) {
      const std::int64_t row = i / kSide % kSide;
      const std::int64_t col = i % kSide;
      if (col / 64 > row / 64) expected[i] = expected[i + (col - row) * (kSide - 1)];
      if (row == col) expected[i] += 3.4445F;
    }
    TestArray rounded(test_context(), dtype, std::ssize(values), 0);
    rounded.write(expected);
    passes->mirror({matrices.view().data, dtype, 2, kSide, 64, 3.4445F});
    EXPECT_TRUE(matrices.codes() == rounded.codes());
    EXPECT_TRUE(matrices.guards_intact());
  }
}

}  // namespace
}  // namespace fp8opt::test
