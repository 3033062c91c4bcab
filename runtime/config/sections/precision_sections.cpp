// fp16, bf16, msamp, gradient_clipping and communication_data_type, and how they combine with a recipe.
#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "runtime/config/sections/reading.h"

namespace fp8opt::detail {
namespace {

constexpr std::string_view kUseLeanState = R"(for smaller masters, set fp8opt.state to "lean" or "compact")";

// An "auto" is settled by the other type being on, or by a recipe.
std::optional<bool> enabled(Reading& reading, const ConfigEntry& entry, const ConfigEntry& other,
                            bool has_recipe) {
  if (entry.is_auto() && (has_recipe || (other.has_value() && other.flag()))) return std::nullopt;
  return reading.given(entry) ? std::optional(entry.flag()) : std::nullopt;
}

void retype(Recipe& recipe) {
  const bool had_params_dtype = recipe.params_dtype.has_value();
  recipe.fp32 = false;
  recipe.params_dtype.reset();
  if (had_params_dtype) recipe.params_dtype = recipe.dtype();
  if (recipe.pipeline_dtype) recipe.pipeline_dtype = recipe.dtype();
}

void read_training_type(Reading& reading, const ConfigEntry& fp16_entry, const ConfigEntry& bf16_entry,
                        bool has_recipe) {
  const std::optional<bool> fp16 = enabled(reading, fp16_entry, bf16_entry, has_recipe);
  const std::optional<bool> bf16 = enabled(reading, bf16_entry, fp16_entry, has_recipe);
  if (fp16 == true && bf16 == true) fp16_entry.refuse(bf16_entry.path() + " is true too");

  Recipe& recipe = reading.config().recipe;
  const bool fp16_differs = fp16 && *fp16 != recipe.fp16;
  const bool bf16_differs = bf16 && *bf16 != recipe.bf16;
  if (!fp16_differs && !bf16_differs) return;

  const Config before = reading.config();
  recipe.fp16 = fp16.value_or(recipe.fp16 && bf16 != true);
  recipe.bf16 = bf16.value_or(recipe.bf16 && fp16 != true);
  retype(recipe);
  const ConfigEntry& cause = fp16_differs && bf16 != true ? fp16_entry : bf16_entry;
  reading.attribute_changes(before, cause.origin());
  if (before.recipe.dtype() != DType::f32) {
    reading.notice(fmt::format("{} wins over the recipe, so training is in {}, not {}", cause.path(),
                               name_of(recipe.dtype()), name_of(before.recipe.dtype())));
  }
}

void apply_recipe(Reading& reading) {
  Config& config = reading.config();
  const Config before = config;
  reading.validate();  // as set_recipe does, but with the origin of a bad field
  config.set_recipe(before.recipe);
  reading.attribute_changes(before,
                            config.recipe.name.empty() ? "the recipe" : "recipe " + config.recipe.name);
}

bool read_msamp(Reading& reading, const ConfigEntry& entry) {
  Section section(entry);
  const ConfigEntry on = section["enabled"];
  const ConfigEntry level_entry = section["opt_level"];
  reading.ignore(section, "use_te");
  section.finish();
  if (!reading.given(on) || !on.flag()) return false;

  Config& config = reading.config();
  const bool has_level = reading.given(level_entry);
  const std::size_t level = has_level ? level_entry.choice({"O1", "O2", "O3"}) + 1 : 1;
  if (level == 3 && config.zero_stage == 0) level_entry.refuse("O3 needs zero_optimization.stage 1 or 2");
  reading.assign(config.state, level == 1 ? StatePrecision::fp32 : StatePrecision::fp8,
                 has_level ? level_entry.origin() : "msamp.opt_level's default, O1");
  if (!config.recipe.name.empty() || config.recipe.low_precision()) {
    reading.notice(
        "fp8opt.recipe wins over msamp, which then only chooses the precision of the optimizer state");
  } else {
    reading.assign(config.recipe.fp8, Fp8Format::hybrid, on.origin());
    reading.assign(config.recipe.fp8_recipe, Fp8Scaling::power_of_two, on.origin());
    reading.assign(config.recipe.fp8_param_gather, true, on.origin());
  }
  return true;
}

void start_deepspeed_scaler(Reading& reading, const std::string& origin) {
  LossScaleConfig& scale = reading.config().loss_scale;
  reading.assign(scale.dynamic, true, origin);
  reading.assign(scale.initial, 0x1p16, kDeepSpeedDefault);
  reading.assign(scale.grow_after_window, false, "DeepSpeed's rule");
}

// A malformed value is an error even where fp16 is off. Here DeepSpeed takes "auto" to mean the default.
void check_scaler(Section& fp16) {
  if (const ConfigEntry scale = fp16["loss_scale"]; scale.has_value() && scale.number() < 0)
    scale.refuse("must be positive, or 0 for a dynamic scale");
  if (const ConfigEntry power = fp16["initial_scale_power"]; power.has_value()) power.integer(-126, 127);
  if (const ConfigEntry window = fp16["loss_scale_window"]; window.has_value()) window.integer(1);
  if (const ConfigEntry hysteresis = fp16["hysteresis"]; hysteresis.has_value()) hysteresis.integer();
  if (const ConfigEntry consecutive = fp16["consecutive_hysteresis"]; consecutive.has_value())
    consecutive.flag();
  if (const ConfigEntry min = fp16["min_loss_scale"]; min.has_value()) min.number();
}

void read_scaler(Reading& reading, Section& fp16) {
  LossScaleConfig& scale = reading.config().loss_scale;
  if (const ConfigEntry entry = fp16["loss_scale"]; entry.has_value()) {
    const bool dynamic = entry.number() == 0;
    if (dynamic && !scale.dynamic) scale.initial = reading.config().recipe.initial_loss_scale;
    reading.assign(scale.dynamic, dynamic, entry.origin());
    if (!dynamic) reading.take(entry, scale.initial);
  }
  if (!scale.dynamic) return;
  if (const ConfigEntry power = fp16["initial_scale_power"]; power.has_value()) {
    reading.assign(scale.initial, std::ldexp(1.0, static_cast<int>(power.integer())), power.origin());
    scale.max = std::max(scale.max, scale.initial);
  }
  const auto take = [&](std::string_view key, auto& field) {
    if (fp16[key].has_value()) reading.take(fp16[key], field);
  };
  take("loss_scale_window", scale.window);
  take("hysteresis", scale.hysteresis);
  take("consecutive_hysteresis", scale.consecutive_hysteresis);
  take("min_loss_scale", scale.min);
}

void notice_hysteresis(Reading& reading) {
  const Config& config = reading.config();
  if (!config.loss_scale.dynamic || config.loss_scale.hysteresis == 1 || config.zero_stage > 0) return;
  reading.notice_about(
      &config.loss_scale.hysteresis,
      fmt::format("without ZeRO, DeepSpeed ignores fp16.hysteresis and lowers the loss scale on "
                  "every overflow; here the hysteresis of {} holds, and 1 gives DeepSpeed's behaviour",
                  config.loss_scale.hysteresis));
}

void finish_sections(Reading& reading, Section& fp16, Section& bf16) {
  reading.ignore(fp16, "auto_cast");
  refuse_if_on(fp16["fp16_master_weights_and_grads"], kUseLeanState);
  fp16.finish();

  reading.ignore(bf16, "immediate_grad_update");
  refuse_if_on(bf16["bf16_master_weights_and_grads"], kUseLeanState);
  refuse_if_on(bf16["bf16_optimizer_states"], kUseLeanState);
  if (const ConfigEntry check = bf16["check_grad_overflow"]; check.has_value() && !check.flag()) {
    reading.notice(check.path() +
                   " is false, but a step whose gradients are not finite is always skipped here");
  }
  bf16.finish();
}

void read_clipping(Reading& reading, const ConfigEntry& entry, bool msamp) {
  double& limit = reading.config().gradient_clipping;
  if (reading.take(entry, limit)) {
    limit = std::max(limit, 0.0);
  } else if (msamp) {
    reading.assign(limit, 0, "MS-AMP's default");
  } else {
    reading.assign(limit, 1, kDeepSpeedDefault);
    reading.notice_about(
        &limit,
        "gradient_clipping is absent, so the norm is clipped at 1.0, as in DeepSpeed from 0.19.3; "
        "set it to 0 for no clipping");
  }
}

void read_communication_type(Reading& reading, const ConfigEntry& entry) {
  std::optional<DType>& dtype = reading.config().communication_dtype;
  if (!entry || !reading.given(entry)) return;
  constexpr std::array kTypes{DType::f32, DType::f16, DType::bf16};
  if (entry.is(Value::Kind::string) && lower_case(entry.text()) == "fp8") {
    entry.refuse(R"(DeepSpeed has no such type; for FP8, set fp8opt.communication_dtype to "e4m3")");
  }
  reading.assign(dtype, kTypes[entry.choice({"fp32", "fp16", "bf16"})], entry.origin());
}

}  // namespace

void read_precision(Reading& reading, Section& root, bool has_recipe) {
  Section fp16(root["fp16"]);
  Section bf16(root["bf16"]);
  reading.ignore(root, "bfloat16");  // left under this name only where bf16 is present too
  const ConfigEntry fp16_enabled = fp16["enabled"];
  read_training_type(reading, fp16_enabled, bf16["enabled"], has_recipe);
  if (has_recipe) apply_recipe(reading);
  const bool msamp = read_msamp(reading, root["msamp"]);

  const Config& config = reading.config();
  check_scaler(fp16);
  if (!has_recipe && config.recipe.fp16) start_deepspeed_scaler(reading, fp16_enabled.origin());
  if (config.recipe.fp16) read_scaler(reading, fp16);
  if (!has_recipe) notice_hysteresis(reading);
  if (has_recipe && config.recipe.name.empty() && (fp16.entry() || msamp)) {
    reading.notice(
        "fp8opt.recipe is set, so the loss scale and the type in which gradients are reduced take Megatron's "
        "defaults, not DeepSpeed's. That holds even for a recipe of only a few fields");
  }
  if (!has_recipe && msamp && config.recipe.dtype() == DType::f32 && config.zero_stage == 0) {
    start_deepspeed_scaler(reading, "MS-AMP's default");
    reading.assign(reading.config().loss_scale.hysteresis, 1, "MS-AMP's default");
  }
  finish_sections(reading, fp16, bf16);

  read_clipping(reading, root["gradient_clipping"], msamp);
  read_communication_type(reading, root["communication_data_type"]);
}

}  // namespace fp8opt::detail
