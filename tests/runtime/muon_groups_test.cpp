// Which parameters Muon leaves to AdamW, and the groups that those get.
#include <gmock/gmock.h>

#include "tests/runtime/muon_model.h"
#include "tests/support/errors.h"

namespace fp8opt::test {
namespace {

TEST(Muon, LeavesEmbeddingsTheOutputLayerAndVectorsToAdamW) {
  const std::vector<std::pair<std::string, MuonShape>> shapes{{"transformer.wte.weight", {30, 8}},
                                                              {"model.embed_tokens.weight", {30, 8}},
                                                              {"lm_head.weight", {30, 8}},
                                                              {"h.0.bias", {8}},
                                                              {"gain", {1, 8}},
                                                              {"h.0.attention.out.weight", {8, 8}},
                                                              {"h.1.attention.out.weight", {8, 8}}};
  Model model = shaped_model(shapes);
  Model apart = shaped_model(shapes);
  Config config = muon_config();
  config.optimizer.beta1 = 0.8;
  config.muon.adamw_lr = 0.003;
  FP8Optimizer optimizer = model.optimizer(config);
  FP8Optimizer adamw = apart.optimizer({.optimizer = {{.lr = 0.003, .beta1 = 0.8}}});
  for (int step = 0; step < 2; ++step) {
    write_uneven(model, step);
    write_uneven(apart, step);
    optimizer.step();
    adamw.step();
  }
  for (std::size_t index = 0; index < shapes.size(); ++index)
    EXPECT_EQ(model[index].weight.read() == apart[index].weight.read(), index < 5) << shapes[index].first;
  EXPECT_THAT(optimizer.summary(),
              testing::HasSubstr("muon takes 2 tensors in group default: 'h.*.attention.out.weight'\n"));
  EXPECT_THAT(optimizer.summary(), testing::HasSubstr("adamw takes 5 tensors in group 'adamw': 'gain', "));

  optimizer.set_lr("", 0.04);
  EXPECT_DOUBLE_EQ(optimizer.lr("adamw"), 0.006);
  config.muon.adamw_patterns.clear();
  EXPECT_THAT(model.optimizer(config).summary(), testing::HasSubstr("muon takes 5 tensors"));
  EXPECT_EQ(model.optimizer(optimizer.config()).config().groups.size(), 1);
}

TEST(Muon, AWeightThatIsTiedToTheOutputLayerGoesToAdamW) {
  Model model = shaped_model({{"tokens", {30, 8}}});
  std::vector<Parameter> parameters(2, model[0].parameter);
  parameters[1].name = "lm_head";
  EXPECT_EQ(FP8Optimizer(parameters, muon_config(), model.context()).read_slot("tokens", "v").size(), 240);
}

TEST(Muon, AdamWsGroupsFollowTheSettingsThatTheyComeFrom) {
  const Model model = shaped_model({{"w", {8, 8}}, {"bias", {8}}});
  Config config = muon_config();
  config.muon.adamw_lr = 0.001;
  config.groups = {{.name = "no_decay", .weight_decay = 0, .max_dims = 1}, {.name = "slow", .lr = 0.5}};
  config = Config(model.optimizer(config).config());
  const auto rates = [&] {
    const FP8Optimizer optimizer = model.optimizer(config);
    return std::vector{optimizer.lr("adamw"), optimizer.lr("no_decay.adamw"), optimizer.lr("slow.adamw")};
  };
  EXPECT_THAT(rates(), testing::ElementsAre(0.001, 0.001, 0.5));
  config.muon.adamw_lr = 0.002;
  EXPECT_THAT(rates(), testing::ElementsAre(0.002, 0.002, 0.5));
  config.groups.resize(2);
  config.groups.push_back(
      {.name = "adamw", .optimizer = OptimizerConfig{{.lr = 0.003}, OptimizerType::lion}});
  EXPECT_THAT(rates(), testing::ElementsAre(0.003, 0.003, 0.5));
  EXPECT_THAT(model.optimizer(config).summary(),
              testing::HasSubstr("lion takes 1 tensor in group 'no_decay.adamw'"));
  config.groups.back().optimizer = config.optimizer;
  EXPECT_TRUE(throws_naming<ConfigError>([&] { model.optimizer(config); }, {"'adamw'", "another optimizer"}));
}

}  // namespace
}  // namespace fp8opt::test
