// The model, its data and its FP8Optimizer. All ranks make each call together.
#pragma once

#include <fp8opt/fp8opt.h>

#include <cstdint>
#include <string>

#include "model.h"
#include "text.h"

namespace gpt {

struct StepResult {
  fp8opt::StepReport report;  // its loss is the mean over all ranks' tokens, in nats
  fp8opt::StepWork work;
};

class Trainer {
 public:
  Trainer(std::string text, const Architecture& architecture, const fp8opt::Config& config,
          std::uint64_t seed, const Ranks& ranks);

  StepResult step();

  // In nats for each byte.
  double validation_loss(std::int64_t most_bytes);
  std::string sample(std::int64_t bytes);

  void save(const std::string& path, int keep_last = 0);
  void resume(const std::string& path, bool keep_settings = false);

  const Model& model() const { return model_; }
  const fp8opt::FP8Optimizer& optimizer() const { return optimizer_; }
  // Skipped ones count too, as they do in reports, errors and checkpoints.
  std::int64_t steps() const { return optimizer_.counts().applied + optimizer_.counts().skipped; }
  // The model's room for gradients, and the optimizer's.
  std::int64_t gradient_bytes() const {
    return model_.weights().gradient_bytes() + optimizer_.gradient_bytes();
  }
  std::int64_t sequences_per_step() const { return micro_batch_ * accumulation_steps_ * ranks_.size(); }

 private:
  Ranks ranks_;
  std::int64_t context_;
  std::int64_t micro_batch_;
  std::int64_t accumulation_steps_;
  Corpus corpus_;
  DataPosition position_;
  Model model_;
  fp8opt::FP8Optimizer optimizer_;
};

}  // namespace gpt
