// DeepSpeed's "scheduler" section, with the defaults of each class.
#include "base/require.h"
#include "runtime/config/sections/reading.h"

namespace fp8opt::detail {
namespace {

// DeepSpeed also takes a list with a value for each group, but its groups are positions and ours are names.
ConfigEntry single(const ConfigEntry& entry) {
  if (!entry.is(Value::Kind::array)) return entry;
  const std::vector<ConfigEntry> items = entry.list();
  if (items.empty()) entry.refuse("must not be empty");
  for (const ConfigEntry& item : items) {
    if (item.number() != items[0].number()) {
      entry.refuse(
          "the schedule takes one value; "
          "give groups their own lr in fp8opt.groups, and they keep their ratio");
    }
  }
  return items[0];
}

void read_max_lr(Reading& reading, const ConfigEntry& entry) {
  double& max_lr = reading.config().schedule.max_lr;
  if (reading.take(single(entry), max_lr) && max_lr == 0) entry.refuse("must be positive");
}

// As in DeepSpeed, the ramp is logarithmic unless this says otherwise.
void read_warmup_type(Reading& reading, const ConfigEntry& entry) {
  if (!reading.given(entry)) return;
  const bool linear = entry.choice({"log", "linear"}) == 1;
  reading.assign(reading.config().schedule.linear_warmup, linear, entry.origin());
}

// An "auto" here is what the Hugging Face Trainer makes of it: from 0 to the optimizer's rate.
void read_warmup_rates(Reading& reading, Section& params) {
  Config& config = reading.config();
  if (const ConfigEntry min = params["warmup_min_lr"]; !min.is_auto())
    reading.take(single(min), config.schedule.min_lr);
  const ConfigEntry max = params["warmup_max_lr"];
  if (max.is_auto()) return;
  if (!max.has_value() && config.schedule.type == ScheduleType::warmup_decay) {
    reading.assign(config.schedule.max_lr, 1e-3, kDeepSpeedDefault);
  }
  if (max) read_max_lr(reading, max);
  if (config.schedule.max_lr != 0 && config.schedule.max_lr != config.optimizer.lr) {
    reading.notice_about(
        &config.schedule.max_lr,
        fmt::format("as in DeepSpeed, the rate peaks at {} ({}), not at the optimizer's lr ({})", max.path(),
                    config.schedule.max_lr, config.optimizer.lr));
  }
}

void read_warmup(Reading& reading, Section& params) {
  ScheduleConfig& schedule = reading.config().schedule;
  reading.take(params["warmup_num_steps"], schedule.warmup_steps);
  read_warmup_type(reading, params["warmup_type"]);
  if (schedule.type != ScheduleType::warmup)
    reading.take(params.required("total_num_steps"), schedule.total_steps);
  if (schedule.type != ScheduleType::warmup_cosine) {
    read_warmup_rates(reading, params);
    return;
  }
  reading.take(params["warmup_min_ratio"], schedule.warmup_min_ratio);
  reading.take(params["cos_min_ratio"], schedule.cosine_min_ratio);
}

void read_cycle_momentum(Reading& reading, Section& params) {
  ScheduleConfig& schedule = reading.config().schedule;
  OptimizerConfig& optimizer = reading.config().optimizer;
  reading.assign(schedule.cycle_momentum, true, kDeepSpeedDefault);
  reading.take(params["cycle_momentum"], schedule.cycle_momentum);
  reading.take(single(params["cycle_min_mom"]), schedule.min_momentum);
  reading.take(single(params["cycle_max_mom"]), schedule.max_momentum);
  reading.take(params["decay_mom_rate"], schedule.momentum_step_rate);
  if (!schedule.cycle_momentum) return;

  if (optimizer.type == OptimizerType::sgd || optimizer.type == OptimizerType::adagrad ||
      optimizer.type == OptimizerType::muon) {
    reading.assign(schedule.cycle_momentum, false, "DeepSpeed's rule");
    reading.notice_about(&schedule.cycle_momentum,
                         "as in DeepSpeed, OneCycle leaves alone the momentum of SGD, Adagrad and Muon");
    return;
  }
  reading.assign(optimizer.beta2, 0.99, "OneCycle's cycle_momentum");
  reading.notice_about(&optimizer.beta2,
                       "as in DeepSpeed, OneCycle's cycle_momentum cycles beta1 and sets beta2 to 0.99");
}

void read_one_cycle(Reading& reading, Section& params) {
  ScheduleConfig& schedule = reading.config().schedule;
  reading.take(single(params.required("cycle_min_lr")), schedule.min_lr);
  read_max_lr(reading, params.required("cycle_max_lr"));

  const ConfigEntry first = params["cycle_first_step_size"];
  const ConfigEntry second = params["cycle_second_step_size"];
  const std::int64_t rising = reading.given(first) ? first.integer(1, kMaxSteps) : 2000;
  const std::int64_t falling = second && reading.given(second) ? second.integer(0, kMaxSteps) : rising;
  reading.assign(schedule.warmup_steps, rising, first ? first.origin() : kDeepSpeedDefault);
  reading.assign(schedule.total_steps, rising + falling, "the two halves of the cycle");

  reading.take(params["cycle_first_stair_count"], schedule.rising_stairs);
  schedule.falling_stairs = schedule.rising_stairs;
  if (const ConfigEntry stairs = params["cycle_second_stair_count"])
    reading.take(stairs, schedule.falling_stairs);
  reading.take(params["decay_step_size"], schedule.step_size);
  reading.take(params["decay_lr_rate"], schedule.step_rate);
  read_cycle_momentum(reading, params);
}

void read_range_test(Reading& reading, Section& params) {
  ScheduleConfig& schedule = reading.config().schedule;
  reading.assign(schedule.min_lr, 1e-3, kDeepSpeedDefault);
  reading.assign(schedule.step_size, 2000, kDeepSpeedDefault);
  reading.assign(schedule.step_rate, 1, kDeepSpeedDefault);
  reading.take(single(params["lr_range_test_min_lr"]), schedule.min_lr);
  reading.take(params["lr_range_test_step_size"], schedule.step_size);
  reading.take(params["lr_range_test_step_rate"], schedule.step_rate);
  reading.take(params["lr_range_test_staircase"], schedule.staircase);
}

}  // namespace

void read_scheduler(Reading& reading, const ConfigEntry& entry) {
  Section section(entry);
  if (!section || entry.value().items.empty()) return;
  const ConfigEntry type = section.required("type");
  Section params(section["params"]);
  section.finish();
  if (!reading.given(type)) return;

  ScheduleConfig& schedule = reading.config().schedule;
  const auto& names = kDeepSpeedScheduleNames.names;
  const std::size_t index = type.choice({names.begin() + 1, names.end() - 1}) + 1;
  reading.assign(schedule.type, static_cast<ScheduleType>(index), type.origin());
  switch (schedule.type) {
    case ScheduleType::one_cycle: read_one_cycle(reading, params); break;
    case ScheduleType::range_test: read_range_test(reading, params); break;
    default: read_warmup(reading, params);
  }
  if (const ConfigEntry last = params["last_batch_iteration"]; reading.given(last)) {
    reading.assign(schedule.steps_before, last.integer(-1, kMaxSteps) + 1, last.origin());
  }
  params.finish();
}

}  // namespace fp8opt::detail
