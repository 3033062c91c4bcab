#include "runtime/runtime.h"

#include <xxhash.h>

#include <algorithm>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/format/manifest.h"
#include "comm/membership.h"
#include "fp8opt/detail/optimizer/loss_scaler.h"
#include "fp8opt/detail/optimizer/rules.h"
#include "fp8opt/detail/optimizer/weight_scale.h"

namespace fp8opt::detail {
namespace {

Config validated(Config config) {
  config.validate();
  config.schedule.stage_start = 0;  // the settings may be those of a run that had earlier stages
  return config;
}

void check_rule(const Rule& rule) {
  if (rule.name.empty()) fail("the optimizer has no name");
  if (rule.slots.size() > kMaxSlots) {
    fail("optimizer {} has {} slots; the limit is {}", quote(rule.name), rule.slots.size(), kMaxSlots);
  }
  // Checkpoints keep the master and a frozen weight beside the slots.
  std::set<std::string_view> taken{"", "master", "weight"};
  for (const Slot& slot : rule.slots) {
    const std::string_view name = slot.name != nullptr ? slot.name : "";
    if (!taken.insert(name).second || printable(name) != name) {
      fail("optimizer {} has a slot named {}, which is empty, repeated or reserved", quote(rule.name),
           quote(name));
    }
  }
}

std::set<DType> trained_weight_types(const ParameterTable& table, const HostCollectives& world) {
  std::vector<std::uint64_t> counts(static_cast<std::size_t>(DType::hif8) + 1);
  for (const Entry& entry : table.entries) {
    const auto index = static_cast<std::size_t>(entry.weight.dtype);
    if (!entry.parameter.frozen && index < counts.size()) ++counts[index];
  }
  counts = world.sum(std::move(counts));
  std::set<DType> types;
  for (std::size_t index = 0; index < counts.size(); ++index) {
    if (counts[index] != 0) types.insert(static_cast<DType>(index));
  }
  return types;
}

// Only formats too narrow to hold a weight unscaled get a scale.
TensorRef as_written(TensorRef weight) {
  if (format_of(weight.dtype).bits >= 16) weight.scale_inv = nullptr;
  return weight;
}

// Now, and not at the first save, hours into the run.
void require_saveable(const Runtime& runtime) {
  const std::uint64_t own = std::ranges::count_if(runtime.table.entries, [&](const Entry& entry) {
    const Range held = entry.plan < 0 ? entry.weight.all() : runtime.plans[entry.plan].owned;
    return !held.empty() && runtime.ranks.is_owner(entry);
  });
  const std::uint64_t pieces = runtime.ranks.world().sum({own})[0];
  require_within_limits(std::ssize(runtime.tensor_names), static_cast<std::int64_t>(pieces));
}

std::uint64_t noise_stream_of(const Parameter& parameter) {
  return XXH64(parameter.name.data(), parameter.name.size(),
               static_cast<std::uint64_t>(parameter.expert + 1));
}

}  // namespace

Runtime::Runtime(const std::vector<Parameter>& parameters, const Config& settings, const Context& where,
                 const OptimizerChoice& choice, Start start)
    : context(where),
      device(make_device(context)),
      ranks(context, device),
      config(ranks.together([&] { return validated(settings); })),
      table(ranks.together([&] {
        require_within_limits(std::ssize(parameters), 0);
        return ParameterTable(parameters, config, *device);
      })) {
  ranks.world().together([&] { choose_optimizer(choice); });
  ranks.agree(*this, start == Start::from_weights);
  weight_types = trained_weight_types(table, ranks.world());
  plan_parameters();
  ranks.share(*this);
  require_saveable(*this);
  ranks.world().together([&] {
    allocate_state();
    allocate_step();
    ranks.attach(*this);
    start_engine();
  });
  if (start == Start::from_weights) take_masters(true);
  if (whole_tensor_step) whole_tensor_step->attach(*this);
  if (step_plan.rank != 0) return;
  log_info(describe_state(*this));
  const auto is_narrow = [](const Entry& entry) { return format_of(entry.weight.dtype).bits < 16; };
  if (config.recipe.low_precision() && config.recipe.fp8_param_gather &&
      std::ranges::none_of(table.entries, is_narrow)) {
    log_warning(
        "the recipe stores its matrices in FP8, but no weight here is; LayerPolicy says what to allocate");
  }
}

void Runtime::start_engine() {
  const EngineSetup setup{
      context, device, step_plan, plans, subclass ? nullptr : &rule, built_in ? &config.optimizer : nullptr};
  engine = context.backend == Backend::cpu ? make_cpu_engine(setup) : make_cuda_engine(setup);
  if (subclass) whole_tensor_step.emplace(*this);
}

void Runtime::choose_optimizer(const OptimizerChoice& choice) {
  if (choice.subclass) {
    subclass = *choice.subclass;
    if (!subclass) fail("the Optimizer is null");
    slot_names = subclass->slots();
    rule = {subclass->name(), {}, subclass->hyperparameters(), {}};
    for (const std::string& name : slot_names) rule.slots.push_back({name.c_str(), SlotKind::exact});
    check_rule(rule);
  } else {
    built_in = !choice.rule;
    rule = built_in ? built_in_rule(config.optimizer) : *choice.rule;
    if (rule.compiled.cpu_kernel == nullptr) fail("rule {} does not come from make_rule", quote(rule.name));
    check_rule(rule);
    for (const Slot& slot : rule.slots) slot_names.emplace_back(slot.name);
  }
  if (!built_in) {
    config.optimizer = OptimizerConfig{rule.hyperparameters};
    config.validate();
  }
}

void Runtime::plan_parameters() {
  for (Entry& entry : table.entries) {
    const Parameter& parameter = entry.parameter;
    if (parameter.frozen) continue;
    entry.plan = static_cast<int>(plans.size());
    entry_of_plan.push_back(static_cast<int>(&entry - table.entries.data()));
    plans.push_back({.grad = entry.grad,
                     .weight = as_written(entry.weight),
                     .transposed = as_written(entry.transposed),
                     .owned = entry.weight.all(),
                     .placement = entry.placement,
                     .noise_stream = noise_stream_of(parameter),
                     .id = entry.id,
                     .group = entry.group,
                     .is_expert = parameter.expert >= 0});
  }
}

void Runtime::allocate_state() {
  // A subclass works on fp32 masters, which cost less than compressed ones with scratch to decode them into.
  const StatePrecision precision = subclass ? StatePrecision::fp32 : config.state;
  const OptimizerType type = config.optimizer.type;
  const bool is_adam = built_in && (type == OptimizerType::adam || type == OptimizerType::adamw);
  std::vector<StateLayout> layouts;
  std::vector<ParameterPlan*> delayed;
  for (std::size_t index = 0; index < plans.size(); ++index) {
    ParameterPlan& plan = plans[index];
    const Entry& entry = table.entries[entry_of_plan[index]];
    layouts.push_back(state_layout(precision, plan.weight.dtype, entry.whole_shape(), rule.slots));
    if (layouts.back().master == MasterKind::weight) {
      require_own_master(plan.weight.dtype, plan.weight.scaling, entry.label);
    }
    plan.feeds_back_error =
        is_adam && layouts.back().master == MasterKind::weight && plan.weight.dtype != DType::f32;
    if (has_tensor_scale(plan) && plan.weight.scaling == Scaling::delayed) delayed.push_back(&plan);
  }
  arena = StateArena(device, plans, layouts, rule.slots);

  const std::size_t length = config.delayed_scaling.history_length;
  amax_histories = Buffer<float>(device, delayed.size() * length, "amax histories");
  for (std::size_t i = 0; i < delayed.size(); ++i)
    delayed[i]->amax_history = amax_histories.data() + i * length;
}

void Runtime::allocate_step() {
  constexpr std::string_view kPurpose = "the step's bookkeeping";
  parameter_plans = Buffer(device, plans, kPurpose);
  states = Buffer(device, std::vector<ParameterState>(plans.size()), kPurpose);
  groups = Buffer(device, configured_groups(), kPurpose);
  scalars = Buffer<StepScalars>(device, 1, kPurpose);
  history = Buffer<StepRecord>(device, config.history_length, "the history of steps");
  tally = Buffer<std::uint64_t>(device, step_plan.tally_words() + ranks.extra_tally_words(), kPurpose);
  weight_amax = Buffer<std::uint32_t>(device, step_plan.amax_count, kPurpose);
  written_amax = Buffer<std::uint32_t>(device, 1, kPurpose);
  write_scalars({.settings = configured_settings(),
                 .scaler = {.scale = static_cast<float>(config.loss_scale.initial),
                            .overflows_left = config.loss_scale.hysteresis}});

  step_plan.parameters = parameter_plans.data();
  step_plan.states = states.data();
  step_plan.groups = groups.data();
  step_plan.scalars = scalars.data();
  step_plan.history = history.data();
  step_plan.tally = tally.data();
  step_plan.weight_amax = weight_amax.data();
  step_plan.history_length = config.history_length;
  step_plan.parameter_count = static_cast<std::int32_t>(plans.size());
  step_plan.group_count = static_cast<std::int32_t>(groups.size());
  step_plan.slot_count = static_cast<std::int32_t>(rule.slots.size());
}

void Runtime::require_usable_here() const {
  if (ranks.world().size() > 1) require_same_process(process_);
  if (context.backend == Backend::cpu || process_.is_current()) return;
  fail<DeviceError>("this process was forked from the one that made the optimizer, and cannot use its GPU");
}

StepSettings Runtime::configured_settings() const {
  return {config.loss_scale,
          config.schedule,
          config.optimizer.lr,
          config.gradient_clipping,
          config.seed,
          config.delayed_scaling,
          config.optimizer.bias_correction};
}

std::vector<GroupState> Runtime::configured_groups() const {
  const Hyperparameters defaults = hyperparameters_of(config.optimizer);
  std::vector<GroupState> all{{defaults, defaults}};
  for (const ParameterGroup& group : config.groups) {
    Hyperparameters own = defaults;
    own.lr = group.lr.value_or(defaults.lr);
    own.weight_decay = group.weight_decay.value_or(defaults.weight_decay);
    all.push_back({own, own});
  }
  return all;
}

}  // namespace fp8opt::detail
