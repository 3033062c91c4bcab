#include "base/text.h"
#include "fp8opt/detail/tensor/format.h"
#include "tests/runtime/config/support.h"

namespace fp8opt::test {
namespace {

using detail::name_of;
using testing::Contains;
using testing::HasSubstr;

std::string text_of(const TensorFormat& format) {
  if (detail::format_of(format.dtype).bits >= 16) return std::string(name_of(format.dtype));
  return fmt::format("{}/{}", name_of(format.dtype), name_of(format.scaling));
}

// Weights, activations, gradients, kept layers and gather.
std::string summary_of(const Recipe& recipe) {
  return fmt::format("{} {} {} {}+{} {}", text_of(recipe.weight_format()),
                     text_of(recipe.activation_format()), text_of(recipe.gradient_format()),
                     recipe.num_layers_at_start_in_bf16, recipe.num_layers_at_end_in_bf16,
                     recipe.fp8_param_gather);
}

Config with_recipe(const std::string& name, const std::string& text = "{}") {
  return resolve(text, {.overrides = {{"fp8opt.recipe", name}}});
}

TEST(Recipes, AllThirteenAreMegatronBridges) {
  const std::string delayed = "e4m3/delayed e4m3/delayed e5m2/delayed 0+0 true";
  const std::string current = "e4m3/tensor e4m3/tensor e5m2/tensor ";
  const std::string blocks = "e4m3/block_128x128 e4m3/block_1x128 e5m2/block_1x128 ";
  const std::string mxfp8 = "e4m3/mxfp8 e4m3/mxfp8 e4m3/mxfp8 0+0 true";
  const std::vector<std::pair<std::string, std::string>> table{
      {"bf16_mixed", "bf16 bf16 bf16 0+0 false"},
      {"fp16_mixed", "f16 f16 f16 0+0 false"},
      {"bf16_with_fp8_delayed_scaling_mixed", delayed},
      {"fp16_with_fp8_delayed_scaling_mixed", delayed},
      {"bf16_with_fp8_current_scaling_mixed", current + "1+1 true"},
      {"fp16_with_fp8_current_scaling_mixed", current + "1+1 true"},
      {"nemotron_h_bf16_with_fp8_current_scaling_mixed", current + "2+2 true"},
      {"nanov2_bf16_with_fp8_current_scaling_mixed", blocks + "2+2 true"},
      {"bf16_with_fp8_subchannel_scaling_mixed", blocks + "0+0 false"},
      {"fp16_with_fp8_subchannel_scaling_mixed", blocks + "0+0 false"},
      {"bf16_with_mxfp8_mixed", mxfp8},
      {"fp16_with_mxfp8_mixed", mxfp8},
      {"bf16_with_nvfp4_mixed", "e2m1/nvfp4_16x16 e2m1/nvfp4_1x16 e2m1/nvfp4_1x16 0+0 false"},
  };
  EXPECT_EQ(Recipe::built_in().size(), table.size());
  for (const auto& [name, summary] : table) {
    SCOPED_TRACE(name);
    const Config config = with_recipe(name);
    const bool fp16 = name.starts_with("fp16");
    EXPECT_EQ(summary_of(config.recipe), summary);
    EXPECT_EQ(config.recipe.dtype(), fp16 ? DType::f16 : DType::bf16);
    EXPECT_EQ(config.recipe.pipeline_dtype, config.recipe.dtype());
    EXPECT_EQ(config.communication_dtype, fp16 ? DType::f16 : DType::f32);
    EXPECT_EQ(config.loss_scale.dynamic, fp16);
    EXPECT_EQ(config.loss_scale.initial, fp16 ? 0x1p32 : 1);
    EXPECT_TRUE(config.loss_scale.grow_after_window);
  }
}

TEST(Recipes, DelayedScalingReachesTheConfig) {
  const DelayedScaling delayed = with_recipe("bf16-with-fp8-delayed-scaling-mixed").delayed_scaling;
  EXPECT_EQ(delayed.margin, 0);
  EXPECT_EQ(delayed.history_length, 1024);
  EXPECT_FALSE(delayed.most_recent);
}

TEST(Recipes, ExplicitValuesWin) {
  const Config config = with_recipe("fp16_with_fp8_delayed_scaling_mixed", R"(
      fp16: {enabled: "auto", initial_scale_power: 10}, communication_data_type: "fp32"
      fp8opt: {recipe: {base: "bf16_mixed", fp8_margin: 2, fp8_param: false, loss_scale_window: 50,
                        fp8_amax_compute_algo: "most_recent", autocast_dtype: "torch.bfloat16"}})");
  EXPECT_EQ(config.recipe.fp8_recipe, Fp8Scaling::delayed);
  EXPECT_EQ(config.loss_scale.initial, 1024);
  EXPECT_EQ(config.loss_scale.window, 50);
  EXPECT_EQ(config.communication_dtype, DType::f32);
  EXPECT_EQ(config.delayed_scaling.margin, 2);
  EXPECT_TRUE(config.delayed_scaling.most_recent);
  EXPECT_FALSE(config.recipe.fp8_param_gather);
  EXPECT_EQ(config.recipe.autocast_dtype, DType::bf16);

  const Config fixed = with_recipe("fp16_mixed", "fp8opt: {recipe: {loss_scale: 64}}");
  EXPECT_FALSE(fixed.loss_scale.dynamic);
  EXPECT_EQ(fixed.loss_scale.initial, 64);
  const Config hif8 = resolve("fp8opt: {recipe: 'bf16_with_fp8_current_scaling_mixed'}",
                              {.overrides = {{"fp8opt.recipe.fp8", "hif8"}}});
  EXPECT_EQ(text_of(hif8.recipe.gradient_format()), "hif8/tensor");
}

TEST(Recipes, TheFilesTrainingTypeWinsWithANotice) {
  const auto resolved =
      ResolvedConfig::from_json("fp16: {enabled: true}, fp8opt: {recipe: 'bf16_with_mxfp8_mixed'}");
  EXPECT_EQ(resolved.config.recipe.dtype(), DType::f16);
  EXPECT_EQ(resolved.config.recipe.fp8_recipe, Fp8Scaling::mxfp8);
  EXPECT_TRUE(resolved.config.loss_scale.dynamic);
  EXPECT_THAT(resolved.notices, Contains(HasSubstr("fp16.enabled wins over the recipe")));
  EXPECT_EQ(with_recipe("fp16_mixed", "fp16: {enabled: false}").recipe.dtype(), DType::f32);
  EXPECT_EQ(with_recipe("bf16_mixed", "fp16: {enabled: false}").recipe.dtype(), DType::bf16);
}

TEST(Recipes, OnesOwnIsFoundByNameAndSavedInFull) {
  Recipe own = Recipe::named("bf16_with_mxfp8_mixed");
  own.name = "house_style";
  own.fp8_wgrad = false;
  const std::string text = "fp8opt: {recipe: 'house-style'}";
  const Config config = resolve(text, {.recipes = {own}});
  EXPECT_FALSE(config.recipe.fp8_wgrad);
  EXPECT_EQ(resolve(config.to_json()).recipe.name, "house_style");
  EXPECT_THAT(refusal(text), HasSubstr("unknown recipe 'house-style' (known: bf16_mixed, fp16_mixed, "));
}

TEST(Recipes, AreValidatedAsAWhole) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"base: 'bf16_mixed', fp16: true", "recipe.fp16 is true, but must be false when bf16 is true"},
      {"base: 'bf16_mixed', params_dtype: 'fp16'", "recipe.params_dtype is f16"},
      {"base: 'bf16_with_nvfp4_mixed', fp8: 'hybrid'", "unset when fp8 is set"},
      {"base: 'bf16_with_mxfp8_mixed', reuse_grad_buf_for_mxfp8_param_ag: false", "true for mxfp8"},
      {"base: 'bf16_with_mxfp8_mixed', fp8: 'hif8'", "tensorwise for hif8"},
      {"base: 'bf16_with_mxfp_mixed'", "did you mean 'bf16_with_mxfp8_mixed'?"},
      {"base: 'bf16_with_nvfp4_mixed', fp8_recipe: null", "accepted"},
      {"fp8_recipe: 'blokwise'", "did you mean 'blockwise'?"},
      {"fp8_margn: 1", "did you mean 'fp8_margin'?"},
      {"fp8_param: true, fp8_param_gather: false", "the same setting"},
      {"fp8_amax_history_len: 0", "(from fp8opt.recipe.fp8_amax_history_len, line 1)"},
      {"min_loss_scale: 8, initial_loss_scale: 4", "at most initial_loss_scale"},
  };
  for (const auto& [fields, message] : cases) {
    EXPECT_THAT(refusal("fp8opt: {recipe: {" + fields + "}}"), HasSubstr(message));
  }
}

TEST(Recipes, FollowTheComputeCapability) {
  const auto choice = [](int capability, bool fp4 = false) {
    const Recipe recipe = Recipe::for_compute_capability(capability, fp4);
    return fmt::format("{} {}", text_of(recipe.gradient_format()), recipe.token_alignment());
  };
  EXPECT_EQ(choice(70), "f16 1");
  EXPECT_EQ(choice(86), "bf16 1");
  EXPECT_EQ(choice(89), "e5m2/tensor 16");
  EXPECT_EQ(choice(90), "e4m3/block_1x128 16");
  EXPECT_EQ(choice(100), "e4m3/mxfp8 32");
  EXPECT_EQ(choice(110), "e4m3/mxfp8 32");
  EXPECT_EQ(choice(120), "e5m2/tensor 16");
  EXPECT_EQ(choice(100, true), "e2m1/nvfp4_1x16 16");
  EXPECT_EQ(choice(120, true), "e2m1/nvfp4_1x16 16");
  EXPECT_THAT(error_of([&] { choice(90, true); }), HasSubstr("is 9.0, but must be at least 10.0 for FP4"));
  EXPECT_THAT(error_of([&] { choice(9); }), HasSubstr("written like 90"));
}

TEST(LayerPolicy, SaysWhyEachWeightStays) {
  LayerPolicy policy{Recipe::named("nemotron_h_bf16_with_fp8_current_scaling_mixed"), 8};
  policy.excluded.emplace_back("mlp.gate");
  struct Case {
    std::string name;
    std::vector<std::int64_t> shape;
    std::string reason;
  };
  const std::vector<Case> cases{
      {"model.layers.2.mlp.gate_proj.weight", {64, 32}, ""},
      {"transformer.h.5.attn.c_attn.weight", {64, 32}, ""},
      {"blocks.3.experts.0.up", {64, 32}, ""},
      {"blocks.3.experts.up", {5, 64, 32}, ""},
      {"projector.not_lm_head", {64, 32}, ""},
      {"layers.1.experts.4.up", {64, 32}, "the recipe keeps the first layers"},
      {"transformer_blocks/6/up", {64, 32}, "the recipe keeps the last layers"},
      {"layers.3.up", {64, 40}, "a dimension is not a multiple of 16"},
      {"layers.3.up", {16, 40, 64}, "a dimension is not a multiple of 16"},
      {"layers.3.conv", {16, 16, 16, 16}, "not a matrix or a stack of matrices"},
      {"layers.3.ln.weight", {64}, "a norm, a bias or another vector"},
      {"layers.3.experts.up_bias", {16, 64}, "a norm, a bias or another vector"},
      {"layers.3.q_norm.weight", {16, 64}, "a norm, a bias or another vector"},
      {"model.embed_tokens.weight", {64, 32}, "an embedding"},
      {"model.embed_tokens_per_layer.weight", {64, 32}, "an embedding"},
      {"lm_head.weight", {64, 32}, "lm_head is excluded"},
      {"layers.3.mlp.gate.weight", {64, 32}, "mlp.gate is excluded"},
  };
  for (const auto& [name, shape, reason] : cases) {
    const WeightChoice choice = policy.choose(name, shape);
    EXPECT_EQ(choice.reason, reason) << name;
    EXPECT_EQ(text_of(choice.stored), reason.empty() ? "e4m3/tensor" : "bf16") << name;
  }
}

// The names are those of transformers, DeepSpeed, Megatron, Transformer Engine and llm.c.
TEST(LayerPolicy, KeepsRoutersAndStackedGainsWide) {
  const LayerPolicy policy{Recipe::named("bf16_with_mxfp8_mixed")};
  const auto expect_reason = [&](const std::string& reason, const std::vector<std::int64_t>& shape,
                                 const std::vector<std::string>& names) {
    for (const std::string& name : names)
      EXPECT_EQ(policy.choose("h.3." + name, shape).reason, reason) << name;
  };
  expect_reason("a router", {128, 2048},
                {"mlp.gate.weight", "block_sparse_moe.gate.weight", "mlp.router.weight",
                 "ffn.router.layer.weight", "deepspeed_moe.gate.wg.weight", "mlp.shared_expert_gate.weight",
                 "experts.router", "mlp.router_gate.weight"});
  expect_reason("a router", {2560, 64}, {"mlp.gate.weight"});
  expect_reason("", {768, 2048},
                {"mlp.gate_proj.weight", "mlp.gate_up_proj.weight", "mlp.experts.7.gate.weight",
                 "mlp.shared_experts.gate.weight", "per_layer_input_gate.weight", "layernorm_qkv.weight"});
  expect_reason("", {3072, 768}, {"mlp.gate.weight"});
  expect_reason(
      "a norm, a bias or another vector", {48, 1600},
      {"self_attn.q_norm.weight", "ln_1.weight", "ln1w", "ln2b", "ln_f.g", "LayerNorm.gamma", "norm1.scale",
       "layer_norm_weight", "post_feedforward_layernorm_2.weight", "qkvb", "fcprojb"});
  expect_reason("", {48, 1600}, {"qkvw", "norm1.linear.weight", "layernorm_mlp.fc1_weight", "kiln.weight"});
}

TEST(LayerPolicy, WithoutGatherTheStoredWeightStaysWide) {
  const WeightChoice choice =
      LayerPolicy{Recipe::named("fp16_with_fp8_subchannel_scaling_mixed")}.choose("h.0.up", {16, 16});
  EXPECT_EQ(text_of(choice.stored), "f16");
  EXPECT_EQ(text_of(choice.product), "e4m3/block_128x128");
  EXPECT_EQ(LayerPolicy{Recipe::named("bf16_mixed")}.choose("up", {16, 16}).reason,
            "the recipe has no FP8 or FP4");
}

TEST(LayerPolicy, NeedsTheLayerCountToKeepTheLastLayers) {
  const LayerPolicy policy{Recipe::named("bf16_with_fp8_current_scaling_mixed")};
  EXPECT_THAT(error_of<ArgumentError>([&] { policy.choose("h.3.up", {16, 16}); }), HasSubstr("layers is 0"));
  EXPECT_EQ(LayerPolicy::layer_index("blocks.attn.layers.12.experts.3"), 12);
  EXPECT_EQ(LayerPolicy::layer_index("experts.3.h.x"), std::nullopt);
  EXPECT_EQ(LayerPolicy::layer_index("h.99999999999999999999"), std::nullopt);
}

TEST(RecipeInAFile, NeverChangesTheRunInSilence) {
  const auto notices = [](const std::string& text) {
    std::string all;
    for (const std::string& notice : ResolvedConfig::from_json(text).notices) all += notice;
    return all;
  };
  const std::string patched_msamp = "{msamp: {enabled: true}, fp8opt: {recipe: {fp8_wgrad: false}}}";
  EXPECT_EQ(resolve(patched_msamp).recipe.weight_format().dtype, DType::e4m3);
  EXPECT_THAT(notices(patched_msamp), testing::HasSubstr("Megatron's defaults"));
  EXPECT_THAT(notices("{msamp: {enabled: true}, fp8opt: {recipe: 'bf16_mixed'}}"),
              testing::HasSubstr("wins over msamp"));
  EXPECT_THAT(notices("{fp8opt: {recipe: {base: 'bf16_with_mxfp8_mixed', num_layers_at_end_in_bf16: 2}}}"),
              testing::HasSubstr("first_last_layers_bf16"));
  EXPECT_THAT(
      notices("{fp8opt: {recipe: 'bf16_with_fp8_delayed_scaling_mixed', delayed_scaling: {margin: 3}}}"),
      testing::HasSubstr("weights only"));
  EXPECT_THAT(notices("{fp8opt: {recipe: 'bf16_with_mxfp8_mixed', state: 'minimal'}}"),
              testing::HasSubstr("need a master"));
  EXPECT_THAT(refusal("{gradient_clip: 0.3}"), testing::HasSubstr("gradient_clipping"));
}

}  // namespace
}  // namespace fp8opt::test
