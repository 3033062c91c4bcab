#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

constexpr std::int64_t kSize = (std::int64_t{1} << 31) + 1;
// As bf16.
constexpr std::uint16_t kOne = 0x3F80;
constexpr std::uint16_t kThree = 0x4040;
constexpr std::uint16_t kFour = 0x4080;
constexpr std::uint16_t kMinus = 0x8000;

TEST(Large, AnIndexPast2To31DoesNotWrap) {
  std::vector<std::uint16_t> weight(kSize);
  std::vector<std::uint16_t> grad(kSize);
  grad.front() = kThree;
  grad.back() = kFour;

  Config config = sgd(1);
  config.state = StatePrecision::minimal;
  const Parameter parameter{"w", {kSize}, {weight.data(), DType::bf16}, {grad.data(), DType::bf16}};
  FP8Optimizer optimizer({parameter}, config);
  optimizer.step();
  EXPECT_EQ(optimizer.last_step().grad_norm, 5);
  EXPECT_EQ(weight.front(), kMinus | kThree);
  EXPECT_EQ(weight.back(), kMinus | kFour);
  EXPECT_EQ(std::ranges::count(weight, 0), kSize - 2);
}

// With betas of zero, Adam moves a weight by its gradient's sign.
TEST(Large, NorDoesItInTheCompactState) {
  // Pages of zeros that are only read take no memory.
  const std::unique_ptr<void, decltype(&std::free)> zeros(std::calloc(kSize, 2), std::free);
  auto* grad = static_cast<std::uint16_t*>(zeros.get());
  ASSERT_NE(grad, nullptr);
  grad[0] = kThree;
  grad[kSize - 1] = kMinus | kFour;
  std::vector<std::uint16_t> weight(kSize);

  const Config config{.optimizer = {{.lr = 1, .beta1 = 0, .beta2 = 0}}, .state = StatePrecision::compact};
  FP8Optimizer optimizer({{"w", {kSize}, {weight.data(), DType::bf16}, {grad, DType::bf16}}}, config);
  optimizer.step();
  EXPECT_EQ(weight.front(), kMinus | kOne);
  EXPECT_EQ(weight.back(), kOne);
  EXPECT_EQ(std::ranges::count(weight, 0), kSize - 2);
}

}  // namespace
}  // namespace fp8opt::test
