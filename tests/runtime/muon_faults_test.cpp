// Faults that DeepSpeed's Muon has had, and that this one must not have.
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "tests/runtime/muon_model.h"
#include "tests/runtime/taken_gradients.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

// DeepSpeed clipped after orthogonalizing, when clipping no longer keeps a spike out of the momentum.
TEST(MuonFaults, ClippingComesBeforeTheMomentum) {
  Model model = shaped_model({{"w", {24, 40}}});
  Config config = muon_config();
  config.gradient_clipping = 1;
  config.loss_scale.initial = 64;
  FP8Optimizer optimizer = model.optimizer(config);
  Followed matrix(model, 24, 40);
  for (int step = 0; step < 3; ++step) {
    write_uneven(model, step, step == 1 ? 1e5F : 1);
    optimizer.step();
    const MuonFloats gradient = model[0].grad.read();
    const double norm =
        std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0)) / 64;
    EXPECT_EQ(norm > 1, step == 1);
    matrix.reference.step(gradient, std::min(1.0, 1 / norm) / 64);
  }
  EXPECT_LT(matrix.error(optimizer), kExactMuonError);
}

// It let an overflow into the momentum, from where it never left.
TEST(MuonFaults, AnOverflowOrAVetoChangesNothing) {
  Model model = shaped_model({{"w", {64, 64}}, {"bias", {8}}}, DType::e4m3);
  Model clean = shaped_model({{"w", {64, 64}}, {"bias", {8}}}, DType::e4m3);
  FP8Optimizer optimizer = model.optimizer(muon_config(StatePrecision::compact));
  FP8Optimizer expected = clean.optimizer(muon_config(StatePrecision::compact));
  for (std::size_t step = 0; step < 2; ++step) {
    write_uneven(model, 7);
    optimizer.measure();
    optimizer.skip();
    model[step].grad.write_code(3, 0x7F800000);
    optimizer.step();
    EXPECT_EQ(optimizer.last_step().skip_reason, SkipReason::overflow);
    write_uneven(model, static_cast<int>(step));
    write_uneven(clean, static_cast<int>(step));
    optimizer.step();
    expected.step();
  }
  EXPECT_TRUE(model.snapshot(optimizer, {"m"}) == clean.snapshot(expected, {"m"}));
}

// It advanced the momentum and iterated on each micro-batch.
TEST(MuonFaults, MicroBatchesAreSummedFirst) {
  Model model = shaped_model({{"w", {24, 40}}});
  Config config = muon_config();
  config.gradients = GradientMode::held;
  config.held_dtype = DType::f32;
  FP8Optimizer optimizer = model.optimizer(config);
  Followed matrix(model, 24, 40);
  for (int step = 0; step < 2; ++step) {
    MuonFloats sum(matrix.size);
    for (int micro = 0; micro < 3; ++micro) {
      write_uneven(model, 3 * step + micro);
      std::ranges::transform(sum, model[0].grad.read(), sum.begin(), std::plus());
      take(optimizer, model[0]);
    }
    optimizer.step();
    matrix.reference.step(sum);
  }
  EXPECT_LT(matrix.error(optimizer), kExactMuonError);
}

// In some configurations it took plain momentum steps, and said nothing.
TEST(MuonFaults, ItIteratesInEveryStateAndModeOrSaysWhyNot) {
  for (const StatePrecision state : kAllStates) {
    for (const GradientMode mode : {GradientMode::borrowed, GradientMode::held, GradientMode::released}) {
      Model model = shaped_model({{"w", {32, 128}}}, DType::f16);
      Config config = muon_config(state);
      config.gradients = mode;
      config.offload = mode == GradientMode::held ? 1 : 0;
      config.zero_stage = 2;
      FP8Optimizer optimizer = model.optimizer(config);
      Followed matrix(model, 32, 128);
      write_uneven(model, 0);
      if (mode != GradientMode::borrowed) take(optimizer, model[0]);
      optimizer.step();
      matrix.reference.step(model[0].grad.read());
      EXPECT_LT(matrix.error(optimizer), 0.01);
    }
  }
  Model model = shaped_model({{"w", {8, 8}}}, DType::f32, test_context());
  EXPECT_TRUE(throws_naming([&] { model.optimizer(muon_config()); }, {"Muon", "Context::products"}));
  Model half = shaped_model({{"w", {8, 8}}});
  half[0].parameter.place = {{16, 8}, {0, 0}};
  EXPECT_TRUE(throws_naming([&] { half.optimizer(muon_config()); }, {"whole matrices", "'w'"}));
}

}  // namespace
}  // namespace fp8opt::test
