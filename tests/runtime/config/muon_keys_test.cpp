// DeepSpeed's "Muon" section, whose expected values are those of its engine.py and original_muon.py, and the
// keys for groups and for a long run.
#include "tests/runtime/config/support.h"

namespace fp8opt::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

std::string muon_file(const std::string& params, const std::string& rest = "") {
  return "gradient_clipping: 0, optimizer: {type: 'Muon', params: {" + params + "}}, " + rest;
}

std::vector<std::string> muon_notices(const std::string& params, const std::string& rest = "") {
  return ResolvedConfig::from_json(muon_file(params, rest)).notices;
}

TEST(DeepSpeedMuon, HasDeepSpeedsDefaults) {
  const Config config = resolve(muon_file(""));
  EXPECT_EQ(config.optimizer.type, OptimizerType::muon);
  EXPECT_EQ(config.optimizer.weight_decay, 0);
  EXPECT_EQ(config.optimizer.beta1, 0.9);
  EXPECT_EQ(config.optimizer.beta2, 0.95);
  EXPECT_EQ(config.optimizer.eps, 1e-10);
  EXPECT_EQ(config.muon.momentum, 0.95);
  EXPECT_TRUE(config.muon.nesterov);
  EXPECT_EQ(config.muon.scaling, MuonScaling::shape);
  EXPECT_EQ(config.muon.coefficients, MuonCoefficients::simple);
}

TEST(DeepSpeedMuon, EachPartTakesItsOwnRateBeforeTheSharedOne) {
  const auto rates = [](const char* params) {
    const Config config = resolve(muon_file(params));
    return std::pair(config.optimizer.lr, config.muon.adamw_lr.value_or(config.optimizer.lr));
  };
  EXPECT_EQ(rates(""), std::pair(0.02, 3e-4));
  EXPECT_EQ(rates("lr: 0.5"), std::pair(0.5, 0.5));
  EXPECT_EQ(rates("muon_lr: 0.1"), std::pair(0.1, 3e-4));
  EXPECT_EQ(rates("adam_lr: 0.2"), std::pair(0.02, 0.2));
  EXPECT_EQ(rates("lr: 0.5, muon_lr: 0.1"), std::pair(0.1, 0.5));
  EXPECT_EQ(rates("lr: 0.5, adam_lr: 0.2"), std::pair(0.5, 0.2));
  EXPECT_EQ(rates("lr: 0.5, muon_lr: 0.1, adam_lr: 0.2"), std::pair(0.1, 0.2));
}

TEST(DeepSpeedMuon, ItsKeysAreReadAndWritten) {
  const Config config = resolve(
      muon_file("lr: 0.5, adam_lr: 0.25, momentum: 0.8, weight_decay: 0.1, betas: [0.7, 0.6], eps: 1"));
  EXPECT_EQ(config.muon.momentum, 0.8);
  EXPECT_EQ(config.optimizer.momentum, 0);
  EXPECT_THAT(config.to_json(), HasSubstr(R"("optimizer": {
    "type": "Muon",
    "params": {
      "lr": 0.5,
      "weight_decay": 0.1,
      "betas": [0.7, 0.6],
      "eps": 1,
      "momentum": 0.8,
      "adam_lr": 0.25
    }
  })"));
  EXPECT_THAT(config.to_json(), Not(HasSubstr("\"muon\"")));
}

TEST(DeepSpeedMuon, EachDifferenceGetsANotice) {
  EXPECT_THAT(muon_notices(""), ElementsAre(HasSubstr("GPT-2's wte")));
  const std::string patterns = "fp8opt: {muon: {adamw_patterns: ['*embed*', '*lm_head*']}}, ";
  EXPECT_THAT(muon_notices("per_head_muon: false, adam_w_mode: true", patterns), IsEmpty());
  EXPECT_THAT(muon_notices("ns_method: 'gram'", patterns), ElementsAre(HasSubstr("ns_method has no effect")));

  const std::string peak = patterns + "scheduler: {type: 'WarmupLR', params: {warmup_max_lr: 0.02}}";
  EXPECT_THAT(muon_notices("", peak), ElementsAre(HasSubstr("AdamW keeps the ratio of 0.0003 to 0.02")));
  EXPECT_THAT(muon_notices("lr: 0.02", peak), IsEmpty());
  EXPECT_THAT(muon_notices("", patterns + "scheduler: {type: 'WarmupLR'}"), IsEmpty());
}

TEST(DeepSpeedMuon, OneCycleLeavesItsBetasAlone) {
  const Config config =
      resolve(muon_file("", "scheduler: {type: 'OneCycle', params: {cycle_min_lr: 0, cycle_max_lr: 1}}"));
  EXPECT_FALSE(config.schedule.cycle_momentum);
  EXPECT_EQ(config.optimizer.beta2, 0.95);
}

TEST(DeepSpeedMuon, HeadsNeedTheirSize) {
  EXPECT_THAT(refusal(muon_file("per_head_muon: true")), HasSubstr("the size of a head is not known"));
  EXPECT_THAT(muon_notices("per_head_muon: true", "fp8opt: {groups: [{name: 'qkv', split: [64]}]}"),
              Contains(HasSubstr("per_head_muon acts only through")));
}

TEST(DeepSpeedMuon, BadValuesNameKeyAndLine) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"\nmomentum: 1", "(from optimizer.params.momentum, line 2)"},
      {"adam_lr: -1", "(from optimizer.params.adam_lr, line 1)"},
      {"muon_lr: -1", "(from optimizer.params.muon_lr, line 1)"},
      {"lr: -1, muon_lr: 1", "(from optimizer.params.lr, line 1)"},
      {"adam_lr: null", "adam_lr is null (line 1)"},
      {"muon_lr: 'auto', adam_lr: 'auto'", "a value for optimizer.params.muon_lr, optimizer.params.adam_lr;"},
      {"ns_method: 'svd'", "must be one of gram"},
      {"per_head_muon: 8", "must be true or false"},
      {"adam_w_mode: false", "the group 'adamw'"},
      {"nesterov: false", "unknown key optimizer.params.nesterov"},
  };
  for (const auto& [params, message] : cases) EXPECT_THAT(refusal(muon_file(params)), HasSubstr(message));
}

TEST(GroupKeys, AreTheFieldsOfAGroup) {
  const Config config = resolve(R"(fp8opt: {groups: [
      {name: "a", patterns: ["*.bias"], min_dims: 1, max_dims: 2, betas: [0.5, 0.75], eps: 1, state: "lean"}
      {name: "b", beta2: 0.25, optimizer: {type: "muon", lr: 2}, split: [4, 2, 2]}]})");
  const ParameterGroup& a = config.groups.at(0);
  EXPECT_THAT(a.patterns, ElementsAre("*.bias"));
  EXPECT_EQ(std::tuple(a.min_dims, a.max_dims, a.beta1, a.beta2, a.eps), std::tuple(1, 2, 0.5, 0.75, 1.0));
  EXPECT_EQ(a.state, StatePrecision::lean);
  const ParameterGroup& b = config.groups.at(1);
  EXPECT_EQ(b.beta1, std::nullopt);
  EXPECT_EQ(b.beta2, 0.25);
  EXPECT_EQ(std::get<OptimizerConfig>(b.optimizer).type, OptimizerType::muon);
  EXPECT_EQ(std::get<OptimizerConfig>(b.optimizer).lr, 2);
  EXPECT_THAT(b.split, ElementsAre(4, 2, 2));
}

TEST(GroupKeys, AnOptimizerWithParamsIsDeepSpeeds) {
  const ResolvedConfig resolved = ResolvedConfig::from_json(R"(fp8opt: {groups: [
      {name: "a", optimizer: {type: "Adam", params: {betas: [0.5, 0.75], fused: true}}}
      {name: "b", optimizer: {type: "Muon", params: {momentum: 0.5}}, muon: {steps: 3}}]})");
  const std::vector<ParameterGroup>& groups = resolved.config.groups;
  EXPECT_EQ(std::get<OptimizerConfig>(groups.at(0).optimizer).type, OptimizerType::adamw);
  EXPECT_EQ(std::get<OptimizerConfig>(groups.at(0).optimizer).beta2, 0.75);
  EXPECT_EQ(std::get<OptimizerConfig>(groups.at(1).optimizer).lr, 0.02);
  const MuonConfig muon = groups.at(1).muon.value_or(MuonConfig{});
  EXPECT_EQ(std::tuple(muon.momentum, muon.adamw_lr, muon.steps), std::tuple(0.5, 3e-4, 3));
  EXPECT_THAT(resolved.notices, Contains(HasSubstr("fp8opt.groups[0].optimizer.params.fused")));
}

TEST(GroupKeys, MuonStartsFromTheFilesOwnSettings) {
  const Config config = resolve(muon_file("momentum: 0.5", R"(fp8opt: {
      groups: [{name: "a", muon: {steps: 3, adamw_lr: null}}], muon: {scaling: "spectral"}})"));
  const MuonConfig muon = config.groups.at(0).muon.value_or(MuonConfig{});
  EXPECT_EQ(std::tuple(muon.momentum, muon.scaling, muon.steps), std::tuple(0.5, MuonScaling::spectral, 3));
  EXPECT_EQ(muon.adamw_lr, std::nullopt);
  EXPECT_EQ(config.muon.steps, 0);
}

TEST(GroupKeys, BadValuesNameKeyAndLine) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"lr: -1",
       "lr of group 'a' is -1, but must be finite and not negative (from fp8opt.groups[0].lr, line 2)"},
      {"betas: [0.5, 1]", "(from fp8opt.groups[0].betas[1], line 2)"},
      {"betas: [0.5]", "(line 2), but must be a list of two numbers"},
      {"betas: [0.5, 0.5], beta1: 0.5", "(line 2), but beta1 or beta2 is given too"},
      {"eps: 0", "(from fp8opt.groups[0].eps, line 2)"},
      {"state: 'fp16'", "fp8opt.groups[0].state is 'fp16' (line 2)"},
      {"patterns: '*.bias'", "(line 2), but must be a list"},
      {"patterns: ['']", "(from fp8opt.groups[0].patterns, line 2)"},
      {"pattern: ['*']", "did you mean 'patterns'?"},
      {"min_dims: 2, max_dims: 1", "(from fp8opt.groups[0].max_dims, line 2)"},
      {"split: [4]", "only Muon splits matrices (from fp8opt.groups[0].split, line 2)"},
      {"split: [0], optimizer: {type: 'muon'}", "(from fp8opt.groups[0].split, line 2)"},
      {"optimizer: 'muon'", "(line 2), but must be an object"},
      {"optimizer: {type: 'lamb'}", "fp8opt.groups[0].optimizer.type is 'lamb' (line 2)"},
      {"optimizer: {lr: -1}", "(from fp8opt.groups[0].optimizer.lr, line 2)"},
      {"optimizer: {type: 'sgd', nesterov: true}", "with nesterov (from fp8opt.groups[0].optimizer, line 2)"},
      {"optimizer: {type: 'SGD', params: {lr: -1}}", "(from fp8opt.groups[0].optimizer.params.lr, line 2)"},
      {"optimizer: {type: 'Muon', params: {per_head_muon: true}}", "the size of a head is not known"},
      {"muon: {steps: 100}", "(from fp8opt.groups[0].muon.steps, line 2)"},
      {"muon: {momentum: null}", "fp8opt.groups[0].muon.momentum is null (line 2)"},
      {"}, {name: 'a'", "unique (from fp8opt.groups[1].name, line 2)"},
  };
  for (const auto& [keys, message] : cases)
    EXPECT_THAT(refusal("fp8opt: {groups: [{name: 'a'\n" + keys + "}]}"), HasSubstr(message));
}

TEST(RunKeys, BadValuesNameKeyAndLine) {
  std::string too_many;
  for (int count = 0; count < 100; ++count) too_many += "[1, 2, 3], ";
  const std::vector<std::pair<std::string, std::string>> cases{
      {"muon: {scaling: 'spectrl'}", "did you mean 'spectral'?"},
      {"muon: {extra_scale: 0}", "(from fp8opt.muon.extra_scale, line 2)"},
      {"muon: {own_coefficients: [1, 2, 3]}", "own_coefficients[0] is 1 (line 2), but must be a list"},
      {"muon: {own_coefficients: [[1, 2]]}", "(line 2), but must be a list of three numbers"},
      {"muon: {own_coefficients: [" + too_many + "]}", "(from fp8opt.muon.own_coefficients, line 2)"},
      {"optimizer: {type: 'muon', momentum: 0.9}", "muon.momentum (from fp8opt.optimizer.momentum, line 2)"},
      {"weight_average: 1", "(from fp8opt.weight_average, line 2)"},
      {"spike_threshold: 0.5", "above 1 (from fp8opt.spike_threshold, line 2)"},
      {"tensor_norm_history: -1", "(from fp8opt.tensor_norm_history, line 2)"},
      {"schedule: {decay_shape: 'sqrt'}", "(line 2), but must be one of linear, cosine"},
      {"schedule: {type: 'warmup_stable_decay', warmup_steps: 5, decay_steps: 6, total_steps: 10}",
       "at least 11 (from fp8opt.schedule.total_steps, line 2)"},
      {"schedule: {type: 'warmup_stable_decay', total_steps: 5000}", "schedule.decay_steps is 0"},
  };
  for (const auto& [keys, message] : cases)
    EXPECT_THAT(refusal("fp8opt: {\n" + keys + "}"), HasSubstr(message));
}

}  // namespace
}  // namespace fp8opt::test
