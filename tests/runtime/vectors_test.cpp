// The minimal state gives vectors a master, and nothing else.
#include <gtest/gtest.h>

#include <cmath>

#include "tests/support/data.h"
#include "tests/support/model.h"

namespace fp8opt::test {
namespace {

using Floats = std::vector<float>;
using Shape = std::vector<std::int64_t>;

constexpr std::int64_t kWidth = 4096;
constexpr Hyperparameters kFineTuning{.lr = 1e-5};

Model gains() { return {{.initial = Floats(kWidth, 1), .weight = DType::bf16}}; }

TEST(Vectors, NormGainsKeepTheirFidelityAtALowRate) {
  const Floats drift = gaussian(kWidth, 1, 0.2);
  const auto trained = [&](StatePrecision state) {
    Model model = gains();
    FP8Optimizer optimizer = model.optimizer({.optimizer = {kFineTuning}, .state = state});
    for (int step = 0; step < 200; ++step) {
      Floats gradient = gaussian(kWidth, 2 + step);
      for (std::int64_t i = 0; i < kWidth; ++i) gradient[i] = 1e-3F * (gradient[i] + drift[i]);
      model[0].grad.write(gradient);
      optimizer.step();
    }
    return optimizer.read_master("w");
  };
  EXPECT_LT(
      displacement_error(Floats(kWidth, 1), trained(StatePrecision::minimal), trained(StatePrecision::fp32)),
      0.10);
}

// Beside two bytes of moments and their scales.
double master_bytes(const Shape& shape, const Place& place = {}, DType weight = DType::bf16) {
  const std::int64_t size = detail::element_count(shape, "the shape");
  Model model{{.initial = Floats(size), .weight = weight}};
  model[0].parameter.shape = shape;
  model[0].parameter.place = place;
  const std::int64_t bytes = model.optimizer({.state = StatePrecision::minimal}).state_bytes();
  return static_cast<double>(bytes) / static_cast<double>(size) - (2 + 2 / 128.0);
}

TEST(Vectors, HaveAMasterInAnyShapeAndInEveryPiece) {
  for (const Shape& shape : {Shape{kWidth}, {1, kWidth}, {1, 1, kWidth}, {kWidth, 1, 1}, {262144}})
    EXPECT_EQ(master_bytes(shape), 2) << testing::PrintToString(shape);
  EXPECT_EQ(master_bytes({kWidth}, {}, DType::f16), 2);
  EXPECT_EQ(master_bytes({kWidth}, {}, DType::e4m3), 2 + 1 / 128.0);
  EXPECT_EQ(master_bytes({1024}, {.whole_shape = {kWidth}, .offsets = {2048}}), 2);
  EXPECT_EQ(master_bytes({1024}, {.whole_shape = {1, kWidth}, .flat_offset = 1024}), 2);
}

TEST(Vectors, AreNotSlicesOfAMatrixNorArenas) {
  EXPECT_EQ(master_bytes({2, kWidth}), 0);
  EXPECT_EQ(master_bytes({kWidth}, {.whole_shape = {128, 128}, .flat_offset = kWidth}), 0);
  EXPECT_EQ(master_bytes({1, kWidth}, {.whole_shape = {4, kWidth}, .offsets = {3, 0}}), 0);
  EXPECT_EQ(master_bytes({1 << 20}), 0);
  EXPECT_EQ(master_bytes({kWidth}, {.whole_shape = {1 << 20}, .flat_offset = kWidth}), 0);
}

// Release 1.0 wrote it after 200 steps of AdamW on gains(), with gradients of 1, at the rate of kFineTuning.
// The vector was its own master then, so its m also holds rounding errors.
class VectorWithFeedback : public testing::Test {
 protected:
  VectorWithFeedback() {
    optimizer_.load(data_path("checkpoint-v1-minimal"));
    model_[0].grad.write(Floats(kWidth, 1));
  }

  // Under a constant gradient, each step of Adam moves a weight by the rate.
  void train(int steps, double lr) {
    optimizer_.set_lr(lr);
    for (int step = 0; step < steps; ++step) optimizer_.step();
    ideal_ -= steps * lr;
  }

  double error() const {
    double squares = 0;
    for (const float master : optimizer_.read_master("w")) squares += std::pow(master - ideal_, 2);
    return std::sqrt(squares / kWidth);
  }

  Model model_ = gains();
  FP8Optimizer optimizer_ = model_.optimizer({.state = StatePrecision::minimal});
  double ideal_ = 1 - 200 * kFineTuning.lr;
};

TEST_F(VectorWithFeedback, PaysItsErrorsIntoTheNewMaster) {
  const double loaded_error = error();
  train(100, kFineTuning.lr);
  EXPECT_LT(error(), loaded_error);
  EXPECT_NEAR(mean(optimizer_.read_master("w")), ideal_, 10 * kFineTuning.lr);
}

TEST_F(VectorWithFeedback, IsNotFlungAwayWhenTheRateJumpsLater) {
  constexpr double kRate = 1e-3;
  train(2, kFineTuning.lr);
  train(50, kRate);
  // The momentum starts anew, which costs nine steps, and bf16's step there is 2^-8.
  EXPECT_LT(error(), 9 * kRate + 0x1p-8);
}

}  // namespace
}  // namespace fp8opt::test
