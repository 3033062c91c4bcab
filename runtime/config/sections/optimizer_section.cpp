// DeepSpeed's "optimizer" section, with the defaults of the class that each type stands for.
#include "runtime/config/sections/reading.h"

namespace fp8opt::detail {
namespace {

void read_type(Reading& reading, const ConfigEntry& entry) {
  if (!reading.given(entry)) return;
  const Words lacking = split(
      "lamb onebitadam zerooneadam onebitlamb muadam muadamw musgd adadelta adafactor "
      "adamax asgd lbfgs nadam radam rmsprop rprop sparseadam",
      " ");
  if (contains(lacking, lower_case(entry.text()))) {
    entry.refuse(
        "the built-in optimizers are Adam, AdamW, SGD, Lion, Adagrad and Muon; "
        "to use another, remove this section and pass a Rule or an Optimizer to FP8Optimizer");
  }
  reading.take(entry, reading.config().optimizer.type);
}

void read_betas(Reading& reading, const ConfigEntry& entry) {
  if (!reading.given(entry)) return;
  const std::vector<ConfigEntry> betas = two_betas(entry);
  reading.take(betas[0], reading.config().optimizer.beta1);
  reading.take(betas[1], reading.config().optimizer.beta2);
}

void refuse_unless_zero(Reading& reading, const ConfigEntry& entry) {
  if (reading.given(entry) && entry.number() != 0) entry.refuse("only 0 is supported");
}

void read_adam(Reading& reading, Section& params) {
  OptimizerConfig& optimizer = reading.config().optimizer;
  read_betas(reading, params["betas"]);
  reading.take(params["eps"], optimizer.eps);
  reading.take(params["bias_correction"], optimizer.bias_correction);

  const ConfigEntry mode = params["adam_w_mode"];
  const bool decoupled = !reading.given(mode) || mode.flag();
  if (optimizer.type == OptimizerType::adam && decoupled) {
    reading.assign(optimizer.type, OptimizerType::adamw, "optimizer.type Adam, with adam_w_mode on");
  }
  const ConfigEntry torch = params["torch_adam"];
  if (reading.given(torch) && torch.flag() && optimizer.type == OptimizerType::adamw) {
    reading.assign(optimizer.weight_decay, 0.01, "PyTorch's default, by torch_adam");
  }
}

void read_sgd(Reading& reading, Section& params) {
  OptimizerConfig& optimizer = reading.config().optimizer;
  reading.take(params["momentum"], optimizer.momentum);
  reading.take(params["nesterov"], optimizer.nesterov);
  refuse_unless_zero(reading, params["dampening"]);
}

void read_adagrad(Reading& reading, Section& params) {
  OptimizerConfig& optimizer = reading.config().optimizer;
  reading.assign(optimizer.lr, 1e-2, "Adagrad's default");
  reading.assign(optimizer.eps, 1e-10, "Adagrad's default");
  reading.take(params["eps"], optimizer.eps);
  refuse_unless_zero(reading, params["lr_decay"]);
  refuse_unless_zero(reading, params["initial_accumulator_value"]);
}

// "lr" is both parts' rate, unless a part has its own. Without it, each has a default of its own.
void read_muon_rates(Reading& reading, Section& params) {
  double& lr = reading.config().optimizer.lr;
  std::optional<double>& adamw_lr = reading.config().muon.adamw_lr;
  const ConfigEntry shared = params["lr"];
  const ConfigEntry for_muon = params["muon_lr"];
  const ConfigEntry for_adam = params["adam_lr"];
  const auto take_adamw_lr = [&](const ConfigEntry& entry) {
    if (entry.has_value()) reading.assign(adamw_lr, entry.number(), entry.origin());
  };
  if (!reading.take(shared, lr)) {
    reading.assign(lr, 0.02, kDeepSpeedDefault);
    reading.assign(adamw_lr, 3e-4, kDeepSpeedDefault);
  }
  if (reading.take(for_muon, lr)) take_adamw_lr(shared);
  if (reading.given(for_adam)) take_adamw_lr(for_adam);
}

void read_muon(Reading& reading, Section& params) {
  OptimizerConfig& optimizer = reading.config().optimizer;
  reading.assign(optimizer.beta2, 0.95, kDeepSpeedDefault);
  reading.assign(optimizer.eps, 1e-10, kDeepSpeedDefault);
  read_betas(reading, params["betas"]);
  reading.take(params["eps"], optimizer.eps);
  reading.take(params["momentum"], reading.config().muon.momentum);
  read_muon_rates(reading, params);

  if (const ConfigEntry method = params["ns_method"]; reading.given(method)) {
    method.choice({"gram", "standard"});
    reading.notice(
        fmt::format("{} has no effect: both methods give the same update but for rounding, and each shape "
                    "gets the faster",
                    method.path()));
  }
  if (const ConfigEntry per_head = params["per_head_muon"]; reading.given(per_head)) per_head.flag();
  if (const ConfigEntry mode = params["adam_w_mode"]; reading.given(mode) && !mode.flag()) {
    mode.refuse(
        "the parameters that Muon does not take go to AdamW; to use another optimizer for them, give it to "
        "the group 'adamw' in fp8opt.groups");
  }
  reading.ignore(params, "torch_adam");
}

// DeepSpeed gives a scheduler's bounds to every group as they are.
void note_shared_schedule(Reading& reading) {
  const Config& config = reading.config();
  const double adamw_lr = config.muon.adamw_lr.value_or(config.optimizer.lr);
  if (adamw_lr == config.optimizer.lr || (config.schedule.max_lr == 0 && config.schedule.min_lr == 0)) return;
  reading.notice_about(&config.schedule.type,
                       fmt::format("DeepSpeed would give the scheduler's rates to both Muon and AdamW; here "
                                   "they are Muon's, and AdamW keeps the ratio of {} to {}",
                                   adamw_lr, config.optimizer.lr));
}

void read_params(Reading& reading, Section& params) {
  OptimizerConfig& optimizer = reading.config().optimizer;
  switch (optimizer.type) {
    case OptimizerType::sgd: read_sgd(reading, params); break;
    case OptimizerType::lion: read_betas(reading, params["betas"]); break;
    case OptimizerType::adagrad: read_adagrad(reading, params); break;
    case OptimizerType::muon: read_muon(reading, params); break;
    default: read_adam(reading, params);
  }
  if (optimizer.type != OptimizerType::muon) reading.take(params["lr"], optimizer.lr);
  reading.take(params["weight_decay"], optimizer.weight_decay);

  refuse_if_on(params["amsgrad"]);
  refuse_if_on(params["maximize"]);
  if (const ConfigEntry entry = params["max_grad_norm"])
    entry.refuse("the key for that is gradient_clipping");
  reading.ignore(params, "fused foreach capturable set_grad_none fp32_optimizer_states");
  params.finish();
}

}  // namespace

std::vector<ConfigEntry> two_betas(const ConfigEntry& entry) {
  std::vector<ConfigEntry> betas = entry.list();
  if (betas.size() != 2) entry.refuse("must be a list of two numbers");
  return betas;
}

void note_muon_differences(Reading& reading) {
  if (reading.config().optimizer.type != OptimizerType::muon) return;
  reading.notice_about(&reading.config().muon.adamw_patterns,
                       "DeepSpeed keeps a matrix from Muon only if its name has 'embed' or 'lm_head'; here "
                       "AdamW also takes other embeddings and output layers, such as GPT-2's wte and wpe, "
                       "unless fp8opt.muon.adamw_patterns says otherwise");
  note_shared_schedule(reading);
}

// DeepSpeed finds the heads in the model's own configuration, which a list of parameters lacks.
void check_per_head(Reading& reading, const ConfigEntry& optimizer, bool has_split) {
  const ConfigEntry per_head = Section(Section(optimizer)["params"])["per_head_muon"];
  if (!per_head.has_value() || !per_head.flag()) return;
  if (!has_split) {
    per_head.refuse(
        "the size of a head is not known here; put the Q, K and V projections into a group of fp8opt.groups "
        "whose \"split\" is that size, such as [128]");
  }
  reading.notice(per_head.path() +
                 " acts only through \"split\" in fp8opt.groups: heads are orthogonalized apart only in the "
                 "groups that have one");
}

void read_optimizer(Reading& reading, const ConfigEntry& entry) {
  Section section(entry);
  if (!section) {
    reading.notice_about(
        &reading.config().optimizer.type,
        "there is no optimizer section, so AdamW runs at a rate of 0.001 without weight decay, "
        "unless the program sets another optimizer");
    return;
  }
  // A caller may override a parameter of the default optimizer without naming it.
  const bool from_caller = entry.value().line == 0;
  read_type(reading, from_caller ? section["type"] : section.required("type"));
  Section params(section["params"]);
  reading.ignore(section, "legacy_fusion");
  section.finish();
  read_params(reading, params);
}

}  // namespace fp8opt::detail
