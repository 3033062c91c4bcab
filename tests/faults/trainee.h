#pragma once

#include <cmath>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/io/reader.h"
#include "checkpoint/io/run_directory.h"
#include "tests/support/model.h"
#include "tests/support/warnings.h"

namespace fp8opt::test {

// SGD with a momentum of 1/2 on a gradient of 1, so that the step tells every weight: after n steps the
// momentum is 2 - 2^(1 - n), and the weights have moved by 2n less that. The compact state gets the
// same values from an AdamW whose v is the last gradient's square, so that its moments are packed.
class Trainee {
 public:
  explicit Trainee(const Context& context = {.threads = 1}, int zero_stage = 0,
                   StatePrecision state = StatePrecision::fp8)
      : model_({{"matrix", std::vector(kSize, 0.0F), DType::bf16}, {"bias", {0}}}, context),
        optimizer(model_.optimizer(config(zero_stage, state))) {
    const float grad = state == StatePrecision::compact ? 2 : 1;
    model_[0].grad.write(std::vector(kSize, grad));
    model_[1].grad.write({grad});
  }

  std::int64_t step() const { return optimizer.counts().applied; }

  void train_until(std::int64_t last) {
    while (step() < last) optimizer.step();
  }

  // For the first three steps, whose momentum E4M3 holds exactly.
  bool is_whole_at(std::int64_t wanted) {
    const float momentum = 2 - std::ldexp(2.0F, static_cast<int>(-wanted));
    const std::vector weights(kSize, momentum - 2 * static_cast<float>(wanted));
    const bool has_moments = optimizer.read_slot("matrix", "m") == std::vector(kSize, momentum);
    return optimizer.read_master("matrix") == weights && has_moments && model_[0].weight.read() == weights &&
           model_[1].weight.read()[0] == weights[0] && step() == wanted;
  }

 private:
  static constexpr std::size_t kSize = 4096;

  static Config config(int zero_stage, StatePrecision state) {
    Config config = sgd(1);
    config.optimizer.momentum = 0.5;
    if (state == StatePrecision::compact) {
      config.optimizer = {{.lr = 2, .weight_decay = 0, .beta1 = 0.5, .beta2 = 0, .eps = 0x1p-60}};
      config.optimizer.bias_correction = false;
    }
    config.state = state;
    config.zero_stage = zero_stage;
    config.history_length = 4;
    return config;
  }

  Model model_;

 public:
  FP8Optimizer optimizer;
};

// Of the checkpoint that a load would try first, which has to be undamaged.
inline std::int64_t saved_step(const std::string& path) {
  const auto files = detail::make_posix_file_system();
  const detail::CheckpointReader reader(files, require_checkpoints_at(*files, path).front());
  reader.verify_all(1);
  return reader.manifest().step();
}

}  // namespace fp8opt::test
