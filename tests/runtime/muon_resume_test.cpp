// Saving and loading under Muon.
#include <gmock/gmock.h>

#include "tests/checkpoint/scratch.h"
#include "tests/runtime/muon_model.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

TEST(Muon, ResumesBitForBitAndRefusesAnotherUpdate) {
  const Scratch scratch;
  Model model = shaped_model({{"w", {64, 80}}, {"bias", {5000}}}, DType::e4m3);
  Model resumed = shaped_model({{"w", {64, 80}}, {"bias", {5000}}}, DType::e4m3);
  Config config = muon_config(StatePrecision::compact);
  FP8Optimizer optimizer = model.optimizer(config);
  write_uneven(model, 0);
  optimizer.step();
  optimizer.save(scratch / "run");

  config.muon.momentum = 0.5;  // the saved one wins
  config.muon.adamw_lr = 1;
  FP8Optimizer again({scratch / "run"}, resumed.parameters(), config, resumed.context());
  write_uneven(model, 1);
  write_uneven(resumed, 1);
  optimizer.step();
  again.step();
  EXPECT_TRUE(resumed.snapshot(again, {"m"}) == model.snapshot(optimizer, {"m"}));

  config.muon.scaling = MuonScaling::spectral;
  FP8Optimizer other = resumed.optimizer(config);
  EXPECT_TRUE(throws_naming<CheckpointError>([&] { other.load(scratch / "run"); },
                                             {"muon.scaling \"shape\"", "\"spectral\"", "keep_settings"}));
  EXPECT_EQ(other.load(scratch / "run", {.keep_settings = true}).step, 1);
  EXPECT_TRUE(throws_naming<CheckpointError>([&] { resumed.optimizer({}).load(scratch / "run"); },
                                             {"'muon'", "'adamw'"}));
}

TEST(Muon, ALoadGoesByEachParametersOptimizerWhateverItsGroup) {
  const Scratch scratch;
  const Model model = shaped_model({{"w", {48, 8}}, {"bias", {8}}});
  Config config = muon_config();
  config.muon.adamw_lr = 3e-4;
  model.optimizer(config).save(scratch / "run");

  Config turned{.optimizer = {{.lr = 3e-4}}, .muon = {.steps = 5}};
  turned.groups = {{.name = "matrices", .optimizer = config.optimizer, .min_dims = 2}};
  const FP8Optimizer resumed({scratch / "run"}, model.parameters(), turned, model.context());
  EXPECT_EQ(resumed.lr(), 3e-4);
  EXPECT_EQ(resumed.lr("matrices"), 0.02);
  EXPECT_TRUE(throws_naming<CheckpointError>(
      [&] {
        model.optimizer(splitting({16, 16, 16})).load(scratch / "run");
      },
      {"split []", "split [16, 16, 16]"}));
}

TEST(Muon, AfterProductsHaveFailedNothingIsSaved) {
  struct Failing final : MatrixProducts {
    void multiply(const Product& /*product*/, void* /*stream*/) override { throw DeviceError("no kernel"); }
  };
  const Scratch scratch;
  Context context = test_context();
  context.products = std::make_shared<Failing>();
  Model model = shaped_model({{"w", {8, 8}}}, DType::f32, context);
  FP8Optimizer optimizer = model.optimizer(muon_config());
  EXPECT_TRUE(throws_naming<DeviceError>([&] { optimizer.step(); }, {"no kernel"}));
  EXPECT_TRUE(
      throws_naming<CheckpointError>([&] { optimizer.save(scratch / "run"); }, {"Muon", "incomplete"}));
}

}  // namespace
}  // namespace fp8opt::test
