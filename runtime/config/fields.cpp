#include "runtime/config/fields.h"

#include "optimizer/groups.h"
#include "runtime/config/conversions.h"
#include "runtime/config/group_keys.h"

namespace fp8opt::detail {
namespace {

template <class T>
Field field(std::string_view name, T& member, bool in_effect = true) {
  return {name, &member, in_effect,
          [](const void* address) { return to_value(*static_cast<const T*>(address)); },
          [](const ConfigEntry& entry, void* address) { read(entry, *static_cast<T*>(address)); }};
}

// Only read_groups sets it, since a group starts from other fields.
Field groups_field(std::vector<ParameterGroup>& groups) {
  return {"groups", &groups, !groups.empty(),
          [](const void* address) {
            return groups_value(*static_cast<const std::vector<ParameterGroup>*>(address), {});
          },
          nullptr};
}

// Megatron-Bridge spells these two otherwise than Recipe holds them.
Field amax_algorithm_field(bool& most_recent, bool in_effect) {
  return {"recipe.fp8_amax_compute_algo", &most_recent, in_effect,
          [](const void* address) {
            return to_value(*static_cast<const bool*>(address) ? "most_recent" : "max");
          },
          [](const ConfigEntry& entry, void* address) {
            *static_cast<bool*>(address) = entry.choice({"max", "most_recent"}) == 1;
          }};
}

Field fp4_recipe_field(Scaling& scaling, bool in_effect) {
  return {"recipe.fp4_recipe", &scaling, in_effect,
          [](const void* address) {
            return to_value(*static_cast<const Scaling*>(address) == Scaling::nvfp4_1x16 ? "nvfp4_1x16"
                                                                                         : "nvfp4");
          },
          [](const ConfigEntry& entry, void* address) {
            const bool rows = entry.choice({"nvfp4", "nvfp4_1x16", "nvfp4_16x16"}) == 1;
            *static_cast<Scaling*>(address) = rows ? Scaling::nvfp4_1x16 : Scaling::nvfp4_16x16;
          }};
}

std::vector<Field> schedule_fields(ScheduleConfig& schedule) {
  const bool cosine = schedule.type == ScheduleType::warmup_cosine;
  const bool decay = schedule.type == ScheduleType::warmup_decay;
  const bool warmup = cosine || decay || schedule.type == ScheduleType::warmup;
  const bool cycle = schedule.type == ScheduleType::one_cycle;
  const bool range = schedule.type == ScheduleType::range_test;
  const bool stable = schedule.type == ScheduleType::warmup_stable_decay;
  const bool momentum = cycle && schedule.cycle_momentum;
  return {
      field("schedule.type", schedule.type),
      field("schedule.steps_before", schedule.steps_before, schedule.steps_before != 0),
      field("schedule.warmup_steps", schedule.warmup_steps, warmup || cycle || stable),
      field("schedule.linear_warmup", schedule.linear_warmup, warmup),
      field("schedule.total_steps", schedule.total_steps, cosine || decay || cycle || stable),
      field("schedule.decay_steps", schedule.decay_steps, stable),
      field("schedule.decay_shape", schedule.decay_shape, stable),
      field("schedule.min_lr", schedule.min_lr, (warmup && !cosine) || cycle || range || stable),
      field("schedule.max_lr", schedule.max_lr, (warmup || cycle || stable) && schedule.max_lr != 0),
      field("schedule.warmup_min_ratio", schedule.warmup_min_ratio, cosine),
      field("schedule.cosine_min_ratio", schedule.cosine_min_ratio, cosine),
      field("schedule.step_size", schedule.step_size, cycle || range),
      field("schedule.step_rate", schedule.step_rate, cycle || range),
      field("schedule.staircase", schedule.staircase, range),
      field("schedule.rising_stairs", schedule.rising_stairs, cycle),
      field("schedule.falling_stairs", schedule.falling_stairs, cycle),
      field("schedule.cycle_momentum", schedule.cycle_momentum, cycle),
      field("schedule.min_momentum", schedule.min_momentum, momentum),
      field("schedule.max_momentum", schedule.max_momentum, momentum),
      field("schedule.momentum_step_rate", schedule.momentum_step_rate, momentum),
      field("schedule.stage", schedule.stage, schedule.stage != 1),
      field("schedule.stage_start", schedule.stage_start, schedule.stage_start != 0),
  };
}

std::vector<Field> loss_scale_fields(LossScaleConfig& scale) {
  return {
      field("loss_scale.dynamic", scale.dynamic),
      field("loss_scale.initial", scale.initial),
      field("loss_scale.min", scale.min, scale.dynamic),
      field("loss_scale.max", scale.max, scale.dynamic),
      field("loss_scale.factor", scale.factor, scale.dynamic),
      field("loss_scale.window", scale.window, scale.dynamic),
      field("loss_scale.grow_after_window", scale.grow_after_window, scale.dynamic),
      field("loss_scale.hysteresis", scale.hysteresis, scale.dynamic),
      field("loss_scale.consecutive_hysteresis", scale.consecutive_hysteresis, scale.dynamic),
  };
}

std::vector<Field> other_fields(Config& config) {
  // A loop may use delayed scaling without a recipe, so a changed setting counts too.
  const DelayedScaling& amax = config.delayed_scaling;
  const bool delayed = config.recipe.weight_format().scaling == Scaling::delayed ||
                       (config.recipe.name.empty() && (amax.margin != 0 || amax.most_recent));
  return {
      field("gradient_clipping", config.gradient_clipping),
      groups_field(config.groups),
      field("state", config.state),
      field("seed", config.seed),
      field("history_length", config.history_length),
      field("delayed_scaling.margin", config.delayed_scaling.margin, delayed),
      field("delayed_scaling.history_length", config.delayed_scaling.history_length, delayed),
      field("delayed_scaling.most_recent", config.delayed_scaling.most_recent, delayed),
      field("zero_stage", config.zero_stage),
      field("communication_dtype", config.communication_dtype),
      field("batch.total", config.batch.total),
      field("batch.micro", config.batch.micro),
      field("batch.accumulation_steps", config.batch.accumulation_steps),
      field("gradients", config.gradients, config.gradients != GradientMode::borrowed),
      field("held_dtype", config.held_dtype, config.gradients == GradientMode::held),
      field("tensor_clipping", config.tensor_clipping, config.gradients == GradientMode::released),
      field("offload", config.offload, config.offload != 0),
      field("weight_average", config.weight_average, config.weight_average != 0),
      field("spike_threshold", config.spike_threshold, config.spike_threshold != 0),
      field("tensor_norm_history", config.tensor_norm_history, config.tensor_norm_history != 0),
      field("metrics_folder", config.metrics_folder, !config.metrics_folder.empty()),
  };
}

}  // namespace

std::vector<Field> fields_of(OptimizerConfig& optimizer) {
  const bool adam = optimizer.type == OptimizerType::adam || optimizer.type == OptimizerType::adamw ||
                    optimizer.type == OptimizerType::muon;
  const bool betas = adam || optimizer.type == OptimizerType::lion;
  const bool sgd = optimizer.type == OptimizerType::sgd;
  return {
      field("optimizer.type", optimizer.type),
      field("optimizer.lr", optimizer.lr),
      field("optimizer.weight_decay", optimizer.weight_decay),
      field("optimizer.beta1", optimizer.beta1, betas),
      field("optimizer.beta2", optimizer.beta2, betas),
      field("optimizer.eps", optimizer.eps, adam || optimizer.type == OptimizerType::adagrad),
      field("optimizer.bias_correction", optimizer.bias_correction, adam),
      field("optimizer.momentum", optimizer.momentum, sgd),
      field("optimizer.nesterov", optimizer.nesterov, sgd),
  };
}

std::vector<Field> fields_of(MuonConfig& muon, bool in_effect) {
  const bool has_own = !muon.own_coefficients.empty();
  return {
      field("muon.momentum", muon.momentum, in_effect),
      field("muon.nesterov", muon.nesterov, in_effect),
      field("muon.scaling", muon.scaling, in_effect),
      field("muon.extra_scale", muon.extra_scale, in_effect),
      field("muon.coefficients", muon.coefficients, in_effect && !has_own),
      field("muon.own_coefficients", muon.own_coefficients, in_effect && has_own),
      field("muon.steps", muon.steps, in_effect && muon.steps != 0),
      field("muon.eps", muon.eps, in_effect),
      field("muon.fp32_products", muon.fp32_products, in_effect),
      field("muon.adamw_patterns", muon.adamw_patterns, in_effect),
      field("muon.adamw_lr", muon.adamw_lr, in_effect && muon.adamw_lr),
  };
}

// Fields that set_recipe copies into the Config are in effect there, not here.
std::vector<Field> fields_of(Recipe& recipe) {
  const bool narrow = recipe.low_precision();
  const bool kept = recipe.first_last_layers_bf16;
  return {
      field("recipe.name", recipe.name, !recipe.name.empty()),
      field("recipe.fp32", recipe.fp32, recipe.fp32),
      field("recipe.fp16", recipe.fp16),
      field("recipe.bf16", recipe.bf16),
      field("recipe.params_dtype", recipe.params_dtype, recipe.params_dtype.has_value()),
      field("recipe.grad_reduce_in_fp32", recipe.grad_reduce_in_fp32, false),
      field("recipe.fp8", recipe.fp8, recipe.fp8.has_value()),
      field("recipe.fp8_recipe", recipe.fp8_recipe, recipe.fp8.has_value()),
      field("recipe.fp4", recipe.fp4, recipe.fp4.has_value()),
      fp4_recipe_field(recipe.fp4_recipe, recipe.fp4.has_value()),
      field("recipe.fp8_margin", recipe.fp8_margin, false),
      field("recipe.fp8_amax_history_len", recipe.fp8_amax_history_len, false),
      amax_algorithm_field(recipe.fp8_amax_most_recent, false),
      field("recipe.fp8_wgrad", recipe.fp8_wgrad, narrow),
      field("recipe.fp8_param_gather", recipe.fp8_param_gather, narrow),
      field("recipe.reuse_grad_buf_for_mxfp8_param_ag", recipe.reuse_grad_buf_for_mxfp8_param_ag, false),
      field("recipe.first_last_layers_bf16", recipe.first_last_layers_bf16, narrow),
      field("recipe.num_layers_at_start_in_bf16", recipe.num_layers_at_start_in_bf16, kept),
      field("recipe.num_layers_at_end_in_bf16", recipe.num_layers_at_end_in_bf16, kept),
      field("recipe.loss_scale", recipe.loss_scale, false),
      field("recipe.initial_loss_scale", recipe.initial_loss_scale, false),
      field("recipe.min_loss_scale", recipe.min_loss_scale, false),
      field("recipe.loss_scale_window", recipe.loss_scale_window, false),
      field("recipe.hysteresis", recipe.hysteresis, false),
      field("recipe.autocast_enabled", recipe.autocast_enabled, recipe.autocast_enabled),
      field("recipe.autocast_dtype", recipe.autocast_dtype, recipe.autocast_enabled),
      field("recipe.pipeline_dtype", recipe.pipeline_dtype, false),
      field("recipe.fp8_dot_product_attention", recipe.fp8_dot_product_attention,
            recipe.fp8_dot_product_attention),
      field("recipe.fp8_multi_head_attention", recipe.fp8_multi_head_attention,
            recipe.fp8_multi_head_attention),
  };
}

std::vector<Field> fields_of(Config& config) {
  std::vector<Field> fields;
  for (const std::vector<Field>& part :
       {fields_of(config.optimizer), fields_of(config.muon, uses_muon(config)),
        schedule_fields(config.schedule), loss_scale_fields(config.loss_scale), other_fields(config),
        fields_of(config.recipe)}) {
    fields.insert(fields.end(), part.begin(), part.end());
  }
  return fields;
}

}  // namespace fp8opt::detail
