// A model, a text and settings that are small enough for tests.
#pragma once

#include <string>

#include "examples/train_gpt/options.h"
#include "examples/train_gpt/trainer.h"

namespace gpt::test {

inline std::string tiny_text() {
  std::string text;
  for (int i = 0; i < 200; ++i) text += "line " + std::to_string(i % 7) + " of the text\n";
  return text;
}

// Overflow ends after a few steps.
inline Options tiny_options(const std::string& recipe, std::int64_t layers = 3, std::int64_t experts = 0) {
  Options options;
  options.architecture = {.layers = layers, .width = 32, .heads = 2, .context = 8, .experts = experts};
  options.steps = 12;
  options.overrides = {{"fp8opt.recipe", recipe},
                       {"fp8opt.recipe.initial_loss_scale", 1 << 20},
                       {"optimizer.params.lr", 0.02},
                       {"train_batch_size", 8}};
  return options;
}

// With FP8 weights and experts.
inline Options tiny_muon_options(std::int64_t experts = 2) {
  Options options = tiny_options("bf16_with_fp8_current_scaling_mixed", 3, experts);
  options.optimizer = fp8opt::OptimizerType::muon;
  return options;
}

inline Trainer make_trainer(const Options& options, const Ranks& ranks = {}) {
  return {tiny_text(), options.architecture, resolve_config(options, ranks.size()), options.seed, ranks};
}

// Returns the validation loss.
inline double train_to(Trainer& trainer, std::int64_t step) {
  while (trainer.optimizer().counts().applied < step && trainer.optimizer().counts().skipped < 100)
    trainer.step();
  return trainer.validation_loss(160);
}

}  // namespace gpt::test
