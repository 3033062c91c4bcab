// DeepSpeed's "optimizer" section, with the defaults of the class that each type stands for.
#include "runtime/config/sections/reading.h"

namespace fp8opt::detail {
namespace {

void read_type(Reading& reading, const ConfigEntry& entry) {
  if (!reading.given(entry)) return;
  const Words lacking = split(
      "lamb muon onebitadam zerooneadam onebitlamb muadam muadamw musgd adadelta adafactor "
      "adamax asgd lbfgs nadam radam rmsprop rprop sparseadam",
      " ");
  if (contains(lacking, lower_case(entry.text()))) {
    entry.refuse(
        "the built-in optimizers are Adam, AdamW, SGD, Lion and Adagrad; "
        "to use another, remove this section and pass a Rule or an Optimizer to FP8Optimizer");
  }
  reading.take(entry, reading.config().optimizer.type);
}

void read_betas(Reading& reading, const ConfigEntry& entry) {
  if (!reading.given(entry)) return;
  const std::vector<ConfigEntry> betas = entry.list();
  if (betas.size() != 2) entry.refuse("must be a list of two numbers");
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

void read_params(Reading& reading, Section& params) {
  OptimizerConfig& optimizer = reading.config().optimizer;
  switch (optimizer.type) {
    case OptimizerType::sgd: read_sgd(reading, params); break;
    case OptimizerType::lion: read_betas(reading, params["betas"]); break;
    case OptimizerType::adagrad: read_adagrad(reading, params); break;
    default: read_adam(reading, params);
  }
  reading.take(params["lr"], optimizer.lr);
  reading.take(params["weight_decay"], optimizer.weight_decay);

  refuse_if_on(params["amsgrad"]);
  refuse_if_on(params["maximize"]);
  if (const ConfigEntry entry = params["max_grad_norm"])
    entry.refuse("the key for that is gradient_clipping");
  reading.ignore(params, "fused foreach capturable set_grad_none fp32_optimizer_states");
  params.finish();
}

}  // namespace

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
