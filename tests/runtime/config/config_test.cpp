// Config::validate, and to_json as the inverse of from_json.
#include <cmath>
#include <random>

#include "tests/runtime/config/support.h"

namespace fp8opt::test {
namespace {

using testing::HasSubstr;

// Structured bindings stop compiling when a field is added, so these comparisons cannot fall behind.
auto members(const ScheduleConfig& schedule) {
  const auto& [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v] = schedule;
  return std::tuple(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v);
}

auto members(const LossScaleConfig& scale) {
  const auto& [a, b, c, d, e, f, g, h, i] = scale;
  return std::tuple(a, b, c, d, e, f, g, h, i);
}

auto members(const Recipe& recipe) {
  const auto& [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, aa, bb, cc] =
      recipe;
  return std::tuple(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, aa, bb, cc);
}

auto members(const OptimizerConfig& o) {
  return std::tuple(o.type, o.lr, o.weight_decay, o.beta1, o.beta2, o.eps, o.bias_correction, o.momentum,
                    o.nesterov);
}

auto members(const MuonConfig& muon) {
  const auto& [a, b, c, d, e, f, g, h, i, j, k] = muon;
  return std::tuple(a, b, c, d, e, f, g, h, i, j, k);
}

auto members(const ParameterGroup& group) {
  const auto& [a, b, c, d, e, f, g, optimizer, h, i, j, muon, k] = group;
  const auto* built_in = std::get_if<OptimizerConfig>(&optimizer);
  return std::tuple(a, b, c, d, e, f, g, h, i, j, k, optimizer.index(),
                    members(built_in != nullptr ? *built_in : OptimizerConfig{}), muon.has_value(),
                    members(muon.value_or(MuonConfig{})));
}

bool same(const Config& a, const Config& b) {
  const auto plain_members = [](const Config& config) {
    const auto& [optimizer, groups, schedule, scale, clip, state, seed, history, delayed, zero, wire, recipe,
                 batch, gradients, held, tensor_clip, offload, muon, average, spike, norms, metrics] = config;
    return std::tuple(clip, state, seed, history, delayed.margin, delayed.history_length, delayed.most_recent,
                      zero, wire, batch.total, batch.micro, batch.accumulation_steps, gradients, held,
                      tensor_clip, offload, members(muon), average, spike, norms, metrics);
  };
  const auto same_group = [](const auto& x, const auto& y) { return members(x) == members(y); };
  return plain_members(a) == plain_members(b) && members(a.optimizer) == members(b.optimizer) &&
         members(a.schedule) == members(b.schedule) && members(a.loss_scale) == members(b.loss_scale) &&
         members(a.recipe) == members(b.recipe) &&
         std::equal(a.groups.begin(), a.groups.end(), b.groups.begin(), b.groups.end(), same_group);
}

class RandomConfigs {
 public:
  Config next() {
    Config config;
    if (flip()) config.set_recipe(recipe());
    if (flip()) config.optimizer = optimizer();
    if (flip()) config.muon = muon();
    if (flip()) config.groups = {{"a \"b\" \\", real()}, {"auto", {}, real()}, {"7"}, group()};
    if (flip()) config.weight_average = 0.9 * real();
    if (flip()) config.spike_threshold = 1 + real();
    if (flip()) config.tensor_norm_history = count();
    if (flip()) config.metrics_folder = "logs/run \"1\"";
    if (flip()) config.schedule = schedule();
    if (flip())
      config.loss_scale = {flip(),  1 + 1e6 * real(), real(),  1e30,  1 + real(),
                           count(), flip(),           count(), flip()};
    if (flip()) config.delayed_scaling = {pick<int>(5), count(), flip()};
    if (flip()) config.communication_dtype = flip() ? std::optional(pick<DType>(5)) : std::nullopt;
    if (flip()) config.batch.total = 60;
    if (flip()) config.batch.micro = 3;
    if (flip()) config.batch.accumulation_steps = 5;
    if (flip()) config.optimizer.lr = 0;
    config.gradient_clipping = flip() ? real() : 0;
    config.state = pick<StatePrecision>(4);
    config.seed = random_();
    config.history_length = count();
    config.zero_stage = pick<int>(3);
    config.gradients = pick<GradientMode>(3);
    config.held_dtype = pick<DType>(4);
    if (flip()) config.offload = flip() ? 1 : real();
    if (config.gradients == GradientMode::released) {
      config.gradient_clipping = 0;
      config.tensor_clipping = flip() ? 1 + real() : 0;
      config.spike_threshold = 0;
      config.batch = {};
    }
    return config;
  }

 private:
  bool flip() { return random_() % 2 == 0; }
  int count() { return 1 + pick<int>(1000); }
  double real() { return std::uniform_real_distribution<double>(1e-9, 1)(random_); }
  template <class T>
  T pick(int choices) {
    return static_cast<T>(random_() % choices);
  }

  OptimizerConfig optimizer() {
    const auto type = pick<OptimizerType>(6);
    const bool is_muon = type == OptimizerType::muon;
    return {{real(), real(), real(), real(), real()}, type, flip(), is_muon ? 0 : real(), !is_muon && flip()};
  }

  MuonConfig muon() {
    MuonConfig result;
    if (flip()) result = {real(), flip(), pick<MuonScaling>(4), real(), pick<MuonCoefficients>(4)};
    if (flip()) result.own_coefficients = {{real(), -real(), real()}, {2, -1.5, 0.5}};
    if (flip()) result.steps = pick<int>(100);
    if (flip()) result.eps = real();
    result.fp32_products = flip();
    if (flip()) result.adamw_patterns.assign(pick<int>(3), "auto");
    if (flip()) result.adamw_lr = real();
    return result;
  }

  ParameterGroup group() {
    ParameterGroup result{"any"};
    if (flip()) result = {"any", real(), real(), real(), real(), real(), pick<StatePrecision>(5)};
    if (flip()) result.optimizer = flip() ? optimizer() : OptimizerConfig{.type = pick<OptimizerType>(6)};
    if (flip()) result.patterns = {"*.bias", "\\[\"]*"};
    if (flip()) result.min_dims = pick<int>(3);
    if (flip()) result.max_dims = 2 + pick<int>(3);
    if (flip()) result.muon = flip() ? muon() : MuonConfig{};
    const auto* own = std::get_if<OptimizerConfig>(&result.optimizer);
    if (own != nullptr && own->type == OptimizerType::muon) result.split = {count(), count()};
    return result;
  }

  ScheduleConfig schedule() {
    return {pick<ScheduleType>(7),
            flip(),
            flip(),
            flip(),
            count(),
            count(),
            2000 + count(),
            real(),
            flip() ? real() : 0,
            real(),
            real(),
            count(),
            real(),
            count(),
            count(),
            real(),
            real(),
            real(),
            count(),
            count(),
            count(),
            pick<DecayShape>(3)};
  }

  Recipe recipe() {
    Recipe result = flip() ? Recipe::built_in()[pick<int>(13)] : Recipe{.fp16 = flip()};
    if (flip()) return result;
    result.name = flip() ? "mine" : "";
    result.fp32 = !result.fp16 && !result.bf16 && flip();
    result.fp4_recipe = flip() ? Scaling::nvfp4_1x16 : Scaling::nvfp4_16x16;
    result.fp8_margin = pick<int>(3);
    result.fp8_wgrad = flip();
    if (flip()) result.loss_scale = real();
    result.initial_loss_scale = 1 + real();
    result.min_loss_scale = real();
    result.loss_scale_window = count();
    result.hysteresis = count();
    result.autocast_enabled = flip();
    result.autocast_dtype = pick<DType>(3);
    result.fp8_dot_product_attention = flip();
    result.fp8_multi_head_attention = flip();
    return result;
  }

  std::mt19937_64 random_{7};
};

TEST(ConfigJson, EveryFieldSurvivesExactly) {
  EXPECT_TRUE(same(resolve(Config{}.to_json()), Config{}));
  RandomConfigs configs;
  for (int trial = 0; trial < 500; ++trial) {
    const Config config = configs.next();
    const std::string text = config.to_json();
    ASSERT_EQ(refusal(text), "accepted") << text;
    ASSERT_TRUE(same(resolve(text), config)) << text;
  }
}

TEST(ConfigJson, TheLargestConfigReadsBack) {
  Config config;
  for (int i = 0; i < 4096; ++i)
    config.groups.push_back({std::string(250, '"') + std::to_string(i), 1. / 3, 1. / 7});
  EXPECT_TRUE(same(resolve(config.to_json()), config));
}

// Beside the largest settings of Muon, as many groups as are allowed still read back.
TEST(ConfigJson, GroupsEndWhereTheTextWouldNotReadBack) {
  const auto fill = [](const std::string& pattern, const char* limit) {
    Config config;
    config.muon.adamw_patterns.assign(256, std::string(256, '"'));
    config.muon.own_coefficients.assign(99, {1. / 3, 1. / 7, 1. / 9});
    std::string error = "accepted";
    while (error == "accepted") {
      config.groups.push_back({.name = std::to_string(config.groups.size())});
      config.groups.back().patterns.assign(256, pattern);
      error = error_of([&] { config.validate(); });
    }
    EXPECT_THAT(error, HasSubstr(limit));
    config.groups.pop_back();
    EXPECT_TRUE(same(resolve(config.to_json()), config));
  };
  fill("*", "the number of values in all groups is ");
  fill(std::string(256, '"'), "the text of all groups is ");
}

TEST(ConfigJson, DeepSpeedsKeysSayWhatTheyCan) {
  const std::string text = resolve("fp16: {enabled: true, loss_scale_window: 7}").to_json();
  EXPECT_THAT(text, HasSubstr(R"("loss_scale_window": 7)"));
  EXPECT_THAT(text, testing::EndsWith("\"fp8opt\": {\n    \"state\": \"fp8\",\n    \"seed\": 0\n  }\n}"));
}

TEST(ConfigValidate, NamesTheSettingAndItsValue) {
  const std::vector<std::pair<void (*)(Config&), std::string>> cases{
      {[](Config&) {}, "accepted"},
      {[](Config& c) { c.optimizer.lr = NAN; }, "optimizer.lr is nan"},
      {[](Config& c) { c.optimizer.lr = -1; }, "optimizer.lr is -1"},
      {[](Config& c) { c.optimizer.lr = 1e39; }, "optimizer.lr is 1e+39"},
      {[](Config& c) { c.optimizer.weight_decay = INFINITY; }, "optimizer.weight_decay is inf"},
      {[](Config& c) { c.optimizer.beta1 = 1; }, "optimizer.beta1 is 1, but must be in [0, 1)"},
      {[](Config& c) { c.optimizer.beta2 = -0.1; }, "optimizer.beta2 is -0.1"},
      {[](Config& c) { c.optimizer.eps = 1e-60; }, "optimizer.eps is 1e-60"},
      {[](Config& c) {
         c.optimizer = {{}, OptimizerType::sgd, true, 0, true};
       },
       "positive with nesterov"},
      {[](Config& c) {
         c.groups = {{"a"}, {"a"}};
       },
       "groups[1].name is 'a', but must be unique"},
      {[](Config& c) { c.groups = {{""}}; }, "groups[0].name is ''"},
      {[](Config& c) { c.groups = {{"\xFF"}}; }, "groups[0].name is '\\xff'"},
      {[](Config& c) {
         c.groups = {{"a", NAN}};
       },
       "lr of group 'a' is nan"},
      {[](Config& c) { c.groups.resize(4097); }, "the number of groups is 4097"},
      {[](Config& c) { c.loss_scale.initial = 0; }, "loss_scale.initial is 0"},
      {[](Config& c) { c.loss_scale.max = 1e39; }, "loss_scale.max is 1e+39"},
      {[](Config& c) { c.loss_scale = {.dynamic = true, .initial = 2, .min = 4}; },
       "from loss_scale.min (4)"},
      {[](Config& c) { c.loss_scale = {.initial = 0.5}; }, "accepted"},
      {[](Config& c) { c.loss_scale.factor = 1; }, "loss_scale.factor is 1"},
      {[](Config& c) { c.loss_scale.window = 0; }, "loss_scale.window is 0"},
      {[](Config& c) { c.loss_scale.hysteresis = 0; }, "loss_scale.hysteresis is 0"},
      {[](Config& c) { c.schedule.type = ScheduleType::warmup_cosine; }, "schedule.total_steps is 0"},
      {[](Config& c) { c.schedule.type = ScheduleType::range_test; }, "schedule.step_size is 0"},
      {[](Config& c) { c.schedule = {.type = ScheduleType::one_cycle, .total_steps = 9}; }, "at least 1000"},
      {[](Config& c) { c.gradient_clipping = NAN; }, "gradient_clipping is nan"},
      {[](Config& c) { c.history_length = 0; }, "history_length is 0"},
      {[](Config& c) { c.history_length = 1'000'001; }, "history_length is 1000001"},
      {[](Config& c) { c.delayed_scaling.history_length = 0; }, "delayed_scaling.history_length is 0"},
      {[](Config& c) { c.zero_stage = 3; }, "zero_stage is 3"},
      {[](Config& c) { c.communication_dtype = DType::e2m1; }, "communication_dtype is e2m1"},
      {[](Config& c) {
         c.batch = {10, 4};
       },
       "batch.total is 10"},
      {[](Config& c) { c.recipe = {.fp16 = true, .bf16 = true}; }, "recipe.fp16 is true"},
  };
  for (const auto& [change, message] : cases) {
    Config config;
    change(config);
    EXPECT_THAT(error_of([&] { config.validate(); }), HasSubstr(message));
  }
}

}  // namespace
}  // namespace fp8opt::test
