// train_gpt under Muon.
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "tests/checkpoint/scratch.h"
#include "tests/examples/tiny_run.h"

namespace gpt::test {
namespace {

TEST(GptMuon, LearnsInEveryStateAndResumesExactly) {
  const fp8opt::test::Scratch scratch;
  for (const char* state : {"fp32", "fp8", "lean", "minimal", "compact"}) {
    Options options = tiny_muon_options();
    options.overrides["fp8opt.state"] = state;
    Trainer whole = make_trainer(options);
    train_to(whole, 6);
    whole.save(scratch / state);
    Trainer resumed = make_trainer(options);
    resumed.resume(scratch / state);
    const double loss = train_to(whole, 12);
    EXPECT_LT(loss, std::log(17)) << state;  // the text has 17 different bytes
    EXPECT_EQ(train_to(resumed, 12), loss) << state;
  }
}

TEST(GptMuon, LeavesTheEndsAndTheNormsToAdamW) {
  const Trainer trainer = make_trainer(tiny_muon_options());
  for (const fp8opt::Parameter& parameter : trainer.model().weights().parameters()) {
    const auto read_variance = [&] { trainer.optimizer().read_slot(parameter.name, "v", parameter.expert); };
    if (parameter.name == "embedding" || parameter.name == "lm_head" || parameter.name.ends_with("norm")) {
      EXPECT_NO_THROW(read_variance()) << parameter.name;
    } else {
      EXPECT_THROW(read_variance(), fp8opt::ArgumentError) << parameter.name;
    }
  }
}

TEST(GptMuon, TakesItsSettingsFromTheCommandLineOrADeepSpeedFile) {
  Options options = tiny_muon_options();
  options.overrides["optimizer.params.momentum"] = 0.8;
  const fp8opt::Config built_in = resolve_config(options, 1);
  EXPECT_EQ(built_in.muon.momentum, 0.8);
  EXPECT_EQ(built_in.muon.scaling, fp8opt::MuonScaling::match_adamw);

  const fp8opt::test::Scratch scratch;
  options = tiny_options("bf16_mixed");
  options.config_file = scratch / "ds_config.json";
  fp8opt::test::write_file(
      options.config_file,
      R"({"optimizer": {"type": "Muon", "params": {"muon_lr": 0.04, "adam_lr": 0.01}}})");
  Trainer trainer = make_trainer(options);
  EXPECT_EQ(trainer.optimizer().config().muon.scaling, fp8opt::MuonScaling::shape);
  EXPECT_DOUBLE_EQ(trainer.optimizer().lr("qkv"), 0.04);
  EXPECT_DOUBLE_EQ(trainer.optimizer().lr("no_decay.adamw"), 0.01);
  EXPECT_LT(train_to(trainer, 12), std::log(17));
}

// Enough steps of 1.5 x - 0.5 x^3 take every singular value to 1. So each of Q, K and V moves by an
// orthogonal matrix, of norm sqrt(width), where the three together would share that norm.
TEST(GptMuon, OrthogonalizesQueriesKeysAndValuesApart) {
  Options options = tiny_muon_options(0);
  options.overrides["train_batch_size"] = 32;
  fp8opt::Config config = resolve_config(options, 1);
  config.set_recipe({});
  config.state = fp8opt::StatePrecision::fp32;
  config.schedule = {};
  config.optimizer.weight_decay = 0;
  config.muon = {.own_coefficients = {{1.5, -0.5, 0}}, .steps = 40};
  Trainer trainer(tiny_text(), options.architecture, config, 0, {});
  const std::vector<float> before = trainer.optimizer().read_master("blocks.2.attention.qkv");
  trainer.step();
  const std::vector<float> after = trainer.optimizer().read_master("blocks.2.attention.qkv");
  std::array<double, 3> squares{};
  for (std::size_t i = 0; i < before.size(); ++i)
    squares.at(i / 32 / 32) += std::pow((after[i] - before[i]) / config.optimizer.lr, 2);
  for (const double sum : squares) EXPECT_NEAR(sum, 32, 0.1);
}

}  // namespace
}  // namespace gpt::test
