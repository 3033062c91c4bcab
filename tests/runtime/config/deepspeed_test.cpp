// What each section of a DeepSpeed file means. The expected values are DeepSpeed's documented defaults.
#include "tests/runtime/config/support.h"

namespace fp8opt::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

// Those beside the two that any file without these keys gets.
std::vector<std::string> notices_of(const std::string& keys) {
  return ResolvedConfig::from_json(R"(gradient_clipping: 0, optimizer: {type: "Adam"}, )" + keys).notices;
}

OptimizerConfig optimizer_of(const std::string& type, const std::string& params = "") {
  return resolve("optimizer: {type: '" + type + "', params: {" + params + "}}").optimizer;
}

std::string origin_of(const ResolvedConfig& resolved, const std::string& name) {
  for (const auto& setting : resolved.settings) {
    if (setting.name == name) return setting.origin;
  }
  return "not in effect";
}

TEST(DeepSpeedOptimizer, AdamDecaysLikeAdamWUnlessTold) {
  const OptimizerConfig adam = optimizer_of("Adam");
  EXPECT_EQ(adam.type, OptimizerType::adamw);
  EXPECT_EQ(adam.lr, 1e-3);
  EXPECT_EQ(adam.weight_decay, 0);
  EXPECT_EQ(optimizer_of("ADAM", "adam_w_mode: false").type, OptimizerType::adam);
  EXPECT_EQ(optimizer_of("AdamW", "adam_w_mode: false").type, OptimizerType::adamw);
  EXPECT_FALSE(optimizer_of("Adam", "bias_correction: false").bias_correction);
}

TEST(DeepSpeedOptimizer, EachClassHasItsOwnDefaults) {
  EXPECT_EQ(optimizer_of("AdamW", "torch_adam: true").weight_decay, 0.01);
  EXPECT_EQ(optimizer_of("AdamW", "torch_adam: true, weight_decay: 0").weight_decay, 0);
  EXPECT_EQ(optimizer_of("Adam", "torch_adam: true, adam_w_mode: false").weight_decay, 0);
  EXPECT_EQ(optimizer_of("Adagrad").lr, 1e-2);
  EXPECT_EQ(optimizer_of("Adagrad").eps, 1e-10);
  EXPECT_EQ(optimizer_of("Lion").beta2, 0.999);
  const OptimizerConfig sgd = optimizer_of("SGD", "momentum: 0.9, nesterov: true, dampening: 0");
  EXPECT_EQ(sgd.momentum, 0.9);
  EXPECT_TRUE(sgd.nesterov);
}

TEST(DeepSpeedPrecision, Fp16IsDynamicAndGrowsOneStepLate) {
  const LossScaleConfig scale = resolve("fp16: {enabled: true}").loss_scale;
  EXPECT_TRUE(scale.dynamic);
  EXPECT_EQ(scale.initial, 65536);
  EXPECT_EQ(scale.window, 1000);
  EXPECT_EQ(scale.hysteresis, 2);
  EXPECT_EQ(scale.min, 1);
  EXPECT_FALSE(scale.grow_after_window);
  EXPECT_EQ(resolve("fp16: {enabled: true, initial_scale_power: 70}").loss_scale.initial, 0x1p70);
  EXPECT_EQ(resolve("fp16: {enabled: true, initial_scale_power: 'auto'}").loss_scale.initial, 65536);
  EXPECT_EQ(resolve("fp16: {enabled: true, loss_scale_window: '2'}").loss_scale.window, 2);
}

TEST(DeepSpeedPrecision, OtherScalesAreStatic) {
  const auto static_scale = [](const char* text) {
    const LossScaleConfig scale = resolve(text).loss_scale;
    return scale.dynamic ? 0 : scale.initial;
  };
  EXPECT_EQ(static_scale("fp16: {enabled: true, loss_scale: 128, min_loss_scale: 0}"), 128);
  EXPECT_EQ(static_scale("fp16: {enabled: false, loss_scale: 128}"), 1);
  EXPECT_EQ(static_scale("bf16: {enabled: true}, fp16: {loss_scale: 128}"), 1);
}

TEST(DeepSpeedPrecision, AliasesAndOldForms) {
  EXPECT_EQ(resolve("bfloat16: {enabled: true}").recipe.dtype(), DType::bf16);
  EXPECT_EQ(resolve("bfloat16: {enabled: true}, bf16: {}").recipe.dtype(), DType::f32);
  EXPECT_EQ(resolve("zero_optimization: true").zero_stage, 1);
  EXPECT_EQ(resolve("zero_optimization: false").zero_stage, 0);
  EXPECT_EQ(resolve("communication_data_type: 'BF16'").communication_dtype, DType::bf16);
  EXPECT_EQ(resolve("{}").communication_dtype, std::nullopt);
}

TEST(DeepSpeedPrecision, MsampLevelsChooseTheState) {
  const Config first = resolve("msamp: {enabled: true}, bf16: {enabled: true}");
  EXPECT_EQ(first.state, StatePrecision::fp32);
  EXPECT_EQ(first.recipe.weight_format().dtype, DType::e4m3);
  EXPECT_EQ(first.recipe.weight_format().scaling, Scaling::tensor_pow2);
  EXPECT_FALSE(first.loss_scale.dynamic);
  EXPECT_EQ(resolve("msamp: {enabled: true, opt_level: 'O2'}").state, StatePrecision::fp8);
  EXPECT_EQ(resolve("msamp: {enabled: true, opt_level: 'O3'}, zero_optimization: true").state,
            StatePrecision::fp8);
  EXPECT_EQ(resolve("msamp: {enabled: true}, fp8opt: {state: 'lean'}").state, StatePrecision::lean);
  EXPECT_EQ(resolve("fp8opt: {state: 'compact'}").state, StatePrecision::compact);
  EXPECT_EQ(resolve("msamp: {enabled: true}").loss_scale.initial, 65536);
  EXPECT_FALSE(resolve("msamp: {enabled: false, opt_level: 'O9'}").recipe.low_precision());
}

TEST(DeepSpeedClipping, AbsentMeansOneExceptUnderMsamp) {
  const ResolvedConfig absent = ResolvedConfig::from_json("{}");
  EXPECT_EQ(absent.config.gradient_clipping, 1);
  EXPECT_THAT(absent.notices, Contains(HasSubstr("gradient_clipping is absent")));
  const ResolvedConfig msamp = ResolvedConfig::from_json("msamp: {enabled: true}");
  EXPECT_EQ(msamp.config.gradient_clipping, 0);
  EXPECT_THAT(msamp.notices, Not(Contains(HasSubstr("gradient_clipping"))));
  EXPECT_EQ(resolve("gradient_clipping: -1").gradient_clipping, 0);
}

TEST(DeepSpeedBatch, TwoSizesGiveTheThird) {
  const auto sizes = [](const char* text, int ranks) {
    const BatchSizes batch = resolve(text, {.data_parallel_size = ranks}).batch;
    return std::vector{batch.total.value_or(0), batch.micro.value_or(0),
                       batch.accumulation_steps.value_or(0)};
  };
  EXPECT_THAT(sizes("train_batch_size: 24, train_micro_batch_size_per_gpu: 3", 4), ElementsAre(24, 3, 2));
  EXPECT_THAT(sizes("train_batch_size: 24, gradient_accumulation_steps: 3", 4), ElementsAre(24, 2, 3));
  EXPECT_THAT(sizes("train_micro_batch_size_per_gpu: 5, gradient_accumulation_steps: 3", 2),
              ElementsAre(30, 5, 3));
  EXPECT_THAT(sizes("train_batch_size: 24", 8), ElementsAre(24, 3, 1));
  EXPECT_THAT(sizes("train_micro_batch_size_per_gpu: 5", 0), ElementsAre(5, 5, 1));
  EXPECT_THAT(sizes("train_micro_batch_size_per_gpu: 5, gradient_accumulation_steps: 'auto'", 2),
              ElementsAre(0, 5, 0));
  const char* all = "train_batch_size: 24, train_micro_batch_size_per_gpu: 3, gradient_accumulation_steps: 2";
  EXPECT_THAT(sizes(all, 0), ElementsAre(24, 3, 2));
  EXPECT_THAT(refusal(all, {.data_parallel_size = 2}),
              HasSubstr("(3) x gradient_accumulation_steps (2) x 2"));
  EXPECT_THAT(refusal("train_batch_size: 10", {.data_parallel_size = 4}),
              HasSubstr("train_batch_size is 10"));
}

constexpr const char* kTrainerFile = R"({
  "fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"},
  "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": 1e-6}},
  "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto",
                                                    "warmup_num_steps": "auto", "total_num_steps": "auto"}},
  "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
  "gradient_clipping": "auto", "train_batch_size": "auto"
})";

TEST(DeepSpeedAuto, EveryUnfilledOneThatMattersIsNamed) {
  EXPECT_THAT(
      refusal(kTrainerFile),
      HasSubstr("needs a value for fp16.enabled, bf16.enabled, gradient_clipping, optimizer.params.betas, "
                "optimizer.params.lr, scheduler.params.warmup_num_steps, scheduler.params.total_num_steps;"));
}

TEST(DeepSpeedAuto, ValuesFillOnlyAutoAndOverridesReplaceAnything) {
  ConfigOptions options;
  options.auto_values = {{"bf16.enabled", true},
                         {"gradient_clipping", 0.5},
                         {"optimizer.params.lr", 1e-9},
                         {"optimizer.params.betas", "[0.7, 0.8]"},
                         {"optimizer.params.eps", 1e-3},
                         {"scheduler.params.warmup_num_steps", 10},
                         {"scheduler.params.total_num_steps", 100}};
  const ResolvedConfig resolved = ResolvedConfig::from_json(kTrainerFile, options);
  const Config& config = resolved.config;
  EXPECT_EQ(config.recipe.dtype(), DType::bf16);
  EXPECT_EQ(config.gradient_clipping, 0.5);
  EXPECT_EQ(config.optimizer.lr, 1e-9);
  EXPECT_EQ(config.optimizer.beta2, 0.8);
  EXPECT_EQ(config.optimizer.eps, 1e-6);
  EXPECT_EQ(config.schedule.max_lr, 0);  // the optimizer's rate, not WarmupDecayLR's default
  EXPECT_EQ(config.schedule.total_steps, 100);
  EXPECT_EQ(origin_of(resolved, "optimizer.lr"), "optimizer.params.lr, set by the caller");
  EXPECT_EQ(origin_of(resolved, "optimizer.eps"), "optimizer.params.eps, line 3");
  EXPECT_EQ(origin_of(resolved, "seed"), "default");
  EXPECT_EQ(origin_of(resolved, "loss_scale.window"), "not in effect");

  options.overrides = {{"optimizer.params.eps", 1e-3}, {"fp8opt.state", "lean"}};
  EXPECT_EQ(resolve(kTrainerFile, options).optimizer.eps, 1e-3);
  EXPECT_EQ(resolve(kTrainerFile, options).state, StatePrecision::lean);
  EXPECT_EQ(resolve("{}", {.overrides = {{"optimizer.params.lr", 2}}}).optimizer.lr, 2);
  EXPECT_THAT(refusal("{}", {.overrides = {{"lr", 1}}}), HasSubstr("unknown key lr (set by the caller)"));
}

TEST(DeepSpeedNotices, EachDifferenceGetsOne) {
  EXPECT_THAT(notices_of("bf16: {enabled: true}, zero_optimization: {stage: 2, cpu_offload: false}"),
              IsEmpty());
  EXPECT_THAT(notices_of("fp16: {enabled: true}, zero_optimization: {stage: 1}"), IsEmpty());
  EXPECT_THAT(notices_of("fp16: {enabled: true, hysteresis: 1}, amp: {enabled: false}"), IsEmpty());
  EXPECT_THAT(notices_of("compression_training: {weight_quantization: {shared: {enabled: false}}}"),
              IsEmpty());
  const std::vector<std::pair<std::string, std::string>> cases{
      {"fp16: {enabled: true}", "DeepSpeed ignores fp16.hysteresis"},
      {"zero_optimization: {stage: 3}", "stage 3 runs as stage 2"},
      {"zero_optimization: {offload_optimizer: {device: 'nvme'}}", "masters and moments stay"},
      {"zero_optimization: {cpu_offload_param: true}", "zero_optimization.cpu_offload_param has no effect"},
      {"zero_optimization: {offload_param: {device: 'cpu'}}", "the weights stay"},
      {"steps_per_print: 1, zero_optimization: {overlap_comm: true}", "overlap_comm, steps_per_print"},
      {"bf16: {check_grad_overflow: false}", "always skipped"},
      {"data_types: {grad_accum_dtype: 'fp32'}", "the types that the loop allocates"},
      {"train_batch_size: 'auto'", "left to the training loop"},
      {"step_per_print: 1", "did you mean 'steps_per_print'?"},
      {"my_model: {layers: 3}", "unknown key 'my_model' is ignored"},
      {"scheduler: {type: 'WarmupLR', params: {warmup_max_lr: 0.5}}", "not at the optimizer's lr (0.001)"},
      {"scheduler: {type: 'OneCycle', params: {cycle_min_lr: 0, cycle_max_lr: 1}}", "sets beta2 to 0.99"},
  };
  for (const auto& [keys, notice] : cases) EXPECT_THAT(notices_of(keys), ElementsAre(HasSubstr(notice)));
  EXPECT_THAT(notices_of("fp16: {enabled: true}, fp8opt: {loss_scale: {hysteresis: 3}}"), IsEmpty());
}

TEST(DeepSpeedErrors, WhatWouldChangeTheNumbersIsRefused) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"optimizer: {type: 'OneBitAdam'}", "optimizer.type is 'OneBitAdam' (line 1), but the built-in"},
      {"optimizer: {type: 'Adam', params: {amsgrad: true}}", "optimizer.params.amsgrad is true"},
      {"optimizer: {type: 'Adam', params: {max_grad_norm: 1}}", "the key for that is gradient_clipping"},
      {"optimizer: {type: 'SGD', params: {dampening: 0.1}}", "dampening is 0.1"},
      {"optimizer: {type: 'Adagrad', params: {lr_decay: 0.1}}", "lr_decay is 0.1"},
      {"scheduler: {type: 'StepLR'}", "must be one of WarmupLR, "},
      {"scheduler: {type: 'WarmupLR', params: {warmup_max_lr: [1, 2]}}", "fp8opt.groups"},
      {"gradient_allreduce_op: 'SUM'", "always averaged"},
      {"amp: {enabled: true}", "amp is {\"enabled\": true}"},
      {"sparse_attention: {mode: 'fixed'}", "sparse_attention is"},
      {"compression_training: {weight_quantization: {shared: {enabled: true}}}", "compression_training is"},
      {"zero_optimization: {zero_quantized_gradients: true}", "zero_quantized_gradients is true"},
      {"fp16: {fp16_master_weights_and_grads: true}", "\"lean\""},
      {"communication_data_type: 'fp8'", "fp8opt.communication_dtype"},
  };
  for (const auto& [text, message] : cases) EXPECT_THAT(refusal(text), HasSubstr(message));
  EXPECT_EQ(refusal("optimizer: {type: 'Adam', params: {amsgrad: false}}"), "accepted");
}

TEST(DeepSpeedErrors, BadValuesNameKeyAndValue) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"fp16: {enabled: true, loss_scale_window: 0}",
       "fp16.loss_scale_window is 0 (line 1), but must be at least 1"},
      {"fp16: {enabled: true, loss_scale_window: -1}", "loss_scale_window is -1"},
      {"fp16: {enabled: true, loss_scale_window: true}", "loss_scale_window is true"},
      {"fp16: {enabled: true, loss_scale_window: []}", "loss_scale_window is []"},
      {"fp16: {enabled: true, loss_scale_window: 0.5}", "must be a whole number"},
      {"fp16: {enabled: true, loss_scale: -1}", "fp16.loss_scale is -1"},
      {"fp16: {enabled: true, loss_scale: true}", "fp16.loss_scale is true"},
      {"fp16: {enabled: true, min_loss_scale: 0}", "(from fp16.min_loss_scale, line 1)"},
      {"fp16: {enabled: true, initial_scale_power: 128}", "must be at most 127"},
      {"fp16: {enabled: true}, bf16: {enabled: true}", "bf16.enabled is true too"},
      {"fp16: {enabled: 2}", "must be true or false"},
      {"fp16: true", "fp16 is true (line 1), but must be an object"},
      {"gradient_clipping: NaN", "must be a finite number"},
      {"gradient_clipping: 1e999", "must be a finite number"},
      {"gradient_clipping: '0,5'", "must be a finite number"},
      {"train_batch_size: 0", "train_batch_size is 0"},
      {"zero_optimization: {stage: 4}", "must be at most 3"},
      {"zero_optimization: {cpu_offload: true, offload_optimizer: {}}", "is given too"},
      {"msamp: {enabled: true, opt_level: 'O3'}", "O3 needs zero_optimization.stage"},
      {"optimizer: {params: {}}", "optimizer.type is missing"},
      {"optimizer: {type: 'Adam', params: {betas: [0.9]}}", "a list of two numbers"},
      {"optimizer: {type: 'Adam', params: {betas: [0.9, 1]}}", "(from optimizer.params.betas[1], line 1)"},
      {"scheduler: {type: 'WarmupDecayLR'}", "scheduler.params.total_num_steps is missing"},
      {"scheduler: {type: 'WarmupLR', params: {warmup_num_steps: 0}}", "scheduler.params.warmup_num_steps"},
      {"fp8opt: {seed: -1}", "fp8opt.seed is -1"},
      {"fp8opt: {groups: [{lr: 1}]}", "fp8opt.groups[0].name is missing"},
  };
  for (const auto& [text, message] : cases) EXPECT_THAT(refusal(text), HasSubstr(message));
}

TEST(DeepSpeedErrors, NullIsTheDefaultOnlyWhereDeepSpeedTakesIt) {
  for (const char* text :
       {"gradient_clipping: null", "zero_optimization: {stage: null}", "fp16: {enabled: null}",
        "fp16: {loss_scale: null}", "optimizer: {type: 'Adam', params: {lr: null}}",
        "optimizer: {type: 'Adam', params: {betas: [null, 0.9]}}", "fp8opt: {state: null}"}) {
    EXPECT_THAT(refusal(text), HasSubstr("is null (line 1)")) << text;
  }
  const Config config = resolve(R"(train_batch_size: null, communication_data_type: null, optimizer: null
      zero_optimization: {offload_optimizer: null}
      scheduler: {type: "WarmupLR", params: {warmup_max_lr: null}})");
  EXPECT_EQ(config.batch.total, std::nullopt);
  EXPECT_EQ(config.schedule.max_lr, 0);
}

TEST(DeepSpeedErrors, MisspellingsGetASuggestion) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"gradient_cliping: 1", "gradient_clipping"},
      {"FP16: {enabled: true}", "fp16"},
      {"optimiser: {}", "optimizer"},
      {"fp16: {enabeld: true}", "enabled"},
      {"zero_optimization: {stag: 1}", "stage"},
      {"optimizer: {typ: 'Adam'}", "type"},
      {"optimizer: {type: 'Adamm'}", "adamw"},
      {"optimizer: {type: 'Adam', params: {weight_deacy: 1}}", "weight_decay"},
      {"scheduler: {type: 'WarmupLR', params: {warmup_num_step: 1}}", "warmup_num_steps"},
      {"fp8opt: {state: 'minmal'}", "minimal"},
      {"fp8opt: {loss_scale: {windw: 1}}", "window"},
  };
  for (const auto& [text, key] : cases) EXPECT_THAT(refusal(text), HasSubstr("did you mean '" + key + "'?"));
  EXPECT_THAT(refusal("'fp16.enabled': true"), HasSubstr("takes no dotted keys"));
}

}  // namespace
}  // namespace fp8opt::test
