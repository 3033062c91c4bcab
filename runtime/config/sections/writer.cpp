// Config::to_json writes DeepSpeed's keys, reads them back, and puts whatever they did not carry into the
// "fp8opt" section. So no field can be lost.
#include <cmath>

#include "runtime/config/fields.h"
#include "runtime/config/group_keys.h"
#include "runtime/config/sections/reading.h"

namespace fp8opt {
namespace detail {
namespace {

template <class T>
void put(Value& object, std::string_view path, const T& field) {
  object.put(path, to_value(field));
}

Value optimizer_section(const OptimizerConfig& optimizer, const MuonConfig& muon) {
  constexpr EnumNames<OptimizerType, 6> kClasses{{"AdamW", "Adam", "SGD", "Lion", "Adagrad", "Muon"}};
  const OptimizerType type = optimizer.type;
  const bool adam = type == OptimizerType::adam || type == OptimizerType::adamw;
  const bool is_muon = type == OptimizerType::muon;
  Value section;
  put(section, "type", kClasses.name(type));
  put(section, "params.lr", optimizer.lr);
  put(section, "params.weight_decay", optimizer.weight_decay);
  if (adam || is_muon || type == OptimizerType::lion) {
    section.put("params.betas",
                {Value::Kind::array, "", {to_value(optimizer.beta1), to_value(optimizer.beta2)}});
  }
  if (adam || is_muon || type == OptimizerType::adagrad) put(section, "params.eps", optimizer.eps);
  if (adam) put(section, "params.bias_correction", optimizer.bias_correction);
  if (type == OptimizerType::adam) put(section, "params.adam_w_mode", false);
  if (type == OptimizerType::sgd) {
    put(section, "params.momentum", optimizer.momentum);
    put(section, "params.nesterov", optimizer.nesterov);
  }
  if (is_muon) put(section, "params.momentum", muon.momentum);
  if (is_muon && muon.adamw_lr) put(section, "params.adam_lr", muon.adamw_lr);
  return section;
}

void put_warmup(Value& params, const ScheduleConfig& schedule, double peak) {
  put(params, "warmup_num_steps", schedule.warmup_steps);
  put(params, "warmup_type", schedule.linear_warmup ? "linear" : "log");
  if (schedule.type != ScheduleType::warmup) put(params, "total_num_steps", schedule.total_steps);
  if (schedule.type == ScheduleType::warmup_cosine) {
    put(params, "warmup_min_ratio", schedule.warmup_min_ratio);
    put(params, "cos_min_ratio", schedule.cosine_min_ratio);
    return;
  }
  put(params, "warmup_min_lr", schedule.min_lr);
  put(params, "warmup_max_lr", peak);
}

void put_one_cycle(Value& params, const ScheduleConfig& schedule, double peak) {
  put(params, "cycle_min_lr", schedule.min_lr);
  put(params, "cycle_max_lr", peak);
  put(params, "cycle_first_step_size", schedule.warmup_steps);
  put(params, "cycle_second_step_size", schedule.total_steps - schedule.warmup_steps);
  put(params, "cycle_first_stair_count", schedule.rising_stairs);
  put(params, "cycle_second_stair_count", schedule.falling_stairs);
  put(params, "decay_step_size", schedule.step_size);
  put(params, "decay_lr_rate", schedule.step_rate);
  put(params, "cycle_momentum", schedule.cycle_momentum);
  put(params, "cycle_min_mom", schedule.min_momentum);
  put(params, "cycle_max_mom", schedule.max_momentum);
  put(params, "decay_mom_rate", schedule.momentum_step_rate);
}

void put_range_test(Value& params, const ScheduleConfig& schedule) {
  put(params, "lr_range_test_min_lr", schedule.min_lr);
  put(params, "lr_range_test_step_size", schedule.step_size);
  put(params, "lr_range_test_step_rate", schedule.step_rate);
  put(params, "lr_range_test_staircase", schedule.staircase);
}

void put_scheduler(Value& document, const Config& config) {
  const ScheduleConfig& schedule = config.schedule;
  const double peak = schedule.max_lr != 0 ? schedule.max_lr : config.optimizer.lr;
  if (kDeepSpeedScheduleNames.name(schedule.type).empty() || peak == 0) return;
  Value params;
  switch (schedule.type) {
    case ScheduleType::one_cycle: put_one_cycle(params, schedule, peak); break;
    case ScheduleType::range_test: put_range_test(params, schedule); break;
    default: put_warmup(params, schedule, peak);
  }
  if (schedule.steps_before != 0) put(params, "last_batch_iteration", schedule.steps_before - 1);
  put(document, "scheduler.type", kDeepSpeedScheduleNames.name(schedule.type));
  document.put("scheduler.params", params);
}

void put_precision(Value& document, const Config& config) {
  if (config.recipe.bf16) put(document, "bf16.enabled", true);
  if (!config.recipe.fp16) return;
  const LossScaleConfig& scale = config.loss_scale;
  put(document, "fp16.enabled", true);
  put(document, "fp16.loss_scale", scale.dynamic ? 0 : scale.initial);
  if (!scale.dynamic) return;
  put(document, "fp16.initial_scale_power", std::ilogb(scale.initial));
  put(document, "fp16.loss_scale_window", scale.window);
  put(document, "fp16.hysteresis", scale.hysteresis);
  put(document, "fp16.consecutive_hysteresis", scale.consecutive_hysteresis);
  put(document, "fp16.min_loss_scale", scale.min);
}

Value deepspeed_keys(const Config& config) {
  Value document;
  const BatchSizes& batch = config.batch;
  if (batch.total) put(document, "train_batch_size", batch.total);
  if (batch.micro) put(document, "train_micro_batch_size_per_gpu", batch.micro);
  if (batch.accumulation_steps) put(document, "gradient_accumulation_steps", batch.accumulation_steps);
  document.put("optimizer", optimizer_section(config.optimizer, config.muon));
  put_scheduler(document, config);
  put(document, "gradient_clipping", config.gradient_clipping);
  put_precision(document, config);
  put(document, "zero_optimization.stage", config.zero_stage);
  if (config.offload != 0) {
    put(document, "zero_optimization.offload_optimizer.device", "cpu");
    put(document, "zero_optimization.offload_optimizer.ratio", config.offload);
  }
  if (config.communication_dtype == DType::f32) put(document, "communication_data_type", "fp32");
  if (config.communication_dtype == DType::f16) put(document, "communication_data_type", "fp16");
  if (config.communication_dtype == DType::bf16) put(document, "communication_data_type", "bf16");
  return document;
}

void put_differences(Value& document, const std::vector<Field>& wanted, const std::vector<Field>& carried) {
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i].text() != carried[i].text())
      document.put(fmt::format("fp8opt.{}", wanted[i].name), wanted[i].value());
  }
}

// The recipe is spelt out, so that the text means the same without the recipes that its writer knew.
void put_recipe(Value& document, Recipe recipe) {
  Recipe carried;
  carried.fp16 = recipe.fp16;
  carried.bf16 = recipe.bf16;
  put_differences(document, fields_of(recipe), fields_of(carried));
  if (document.find("fp8opt")->find("recipe") == nullptr) return;
  Recipe plain;
  put_differences(document, fields_of(recipe), fields_of(plain));
}

}  // namespace
}  // namespace detail

std::string Config::to_json() const {
  validate();
  detail::Value document = detail::deepspeed_keys(*this);
  detail::put(document, "fp8opt.state", state);
  detail::put(document, "fp8opt.seed", seed);
  detail::put_recipe(document, recipe);

  detail::Reading reading;
  detail::read_document(reading, document, {});
  Config wanted = *this;
  wanted.groups.clear();
  detail::put_differences(document, detail::fields_of(wanted), detail::fields_of(reading.config()));
  if (!groups.empty()) document.put("fp8opt.groups", detail::groups_value(groups, muon));
  return detail::json_text(document, true);
}

}  // namespace fp8opt
