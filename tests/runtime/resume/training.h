// A small model with every kind of state, and gradients that depend only on the step.
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "base/text.h"
#include "tests/support/model.h"

namespace fp8opt::test {

// Models of different seeds have the same names and shapes, and nothing else in common.
inline Model mixed_model(std::uint64_t seed, const Context& context = test_context()) {
  Model model({{"fp8", gaussian(4300, seed, 0.02), DType::e4m3, DType::f32},
               {"bf16", gaussian(4097, seed + 1, 0.02), DType::bf16, DType::f32, "slow", 1},
               {"delayed", gaussian(4096, seed + 2, 0.02), DType::e5m2, DType::f32},
               {"gain", gaussian(7, seed + 3), DType::f32, DType::f32, "slow"},
               {"frozen", gaussian(130, seed + 4), DType::e4m3, DType::f32},
               {"empty", {}, DType::f16, DType::f32}},
              context);
  model[0].parameter.shape = {43, 100};
  model[1].parameter.shape = {17, 241};
  model[2].parameter.weight.scaling = Scaling::delayed;
  model[4].parameter.frozen = true;
  return model;
}

inline Config mixed_config(StatePrecision state = StatePrecision::fp8) {
  Config config;
  config.state = state;
  config.seed = 5;
  config.optimizer.weight_decay = 0.1;
  config.groups = {{"slow", 3e-4, 0.0}};
  config.schedule = {.type = ScheduleType::warmup, .warmup_steps = 6};
  config.loss_scale = {.dynamic = true, .initial = 1024, .window = 3};
  config.gradient_clipping = 1.1;
  config.history_length = 5;
  config.delayed_scaling.history_length = 4;
  return config;
}

inline std::int64_t steps_taken(const FP8Optimizer& optimizer) {
  return optimizer.counts().applied + optimizer.counts().skipped;
}

// Steps 3 and 4 overflow in the first tensor.
inline void train_until(Model& model, FP8Optimizer& optimizer, std::int64_t last_step) {
  for (std::int64_t step = steps_taken(optimizer) + 1; step <= last_step; ++step) {
    for (std::size_t index = 0; index < model.size(); ++index) {
      const std::int64_t size = detail::element_count(model[index].parameter.shape, "a test tensor");
      std::vector<float> grad = gaussian(size, 100 * step + index, 0.01 * optimizer.loss_scale());
      if (index == 0 && (step == 3 || step == 4)) grad[0] = INFINITY;
      detail::make_device(model.context())
          ->upload(model[index].grad.view().data, grad.data(), size * sizeof(float));
      const Parameter& parameter = model[index].parameter;
      if (optimizer.config().gradients != GradientMode::borrowed)
        optimizer.take_grad(parameter.name, model[index].grad.view(), parameter.expert);
    }
    optimizer.step();
  }
}

// Everything that can be observed.
inline std::vector<Bytes> everything(const Model& model, const FP8Optimizer& optimizer,
                                     const std::vector<std::string>& slots = {"m", "v"}) {
  std::string text = fmt::format("{} {} {} {} {}", optimizer.counts().applied, optimizer.counts().skipped,
                                 optimizer.loss_scale(), optimizer.lr(), optimizer.config().to_json());
  for (const Parameter& parameter : model.parameters()) {
    const ParameterCounts counts = optimizer.counts(parameter.name, parameter.expert);
    text += fmt::format(" {} {}", counts.updates, counts.overflows);
  }
  for (const StepReport& step : optimizer.history()) {
    text += fmt::format(" {} {} {} {} {} {} {} {}", step.step, step.skipped, step.grad_norm, step.dense_norm,
                        step.clip_factor, step.loss_scale, step.lr, step.overflow_parameter);
  }
  std::vector<Bytes> all = model.snapshot(optimizer, slots);
  all.emplace_back(text.begin(), text.end());
  return all;
}

}  // namespace fp8opt::test
