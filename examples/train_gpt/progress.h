// What the program prints. All ranks make each call together, and the first one prints.
#pragma once

#include <fp8opt/throughput.h>

#include <cstdint>
#include <string_view>

#include "options.h"
#include "trainer.h"

namespace gpt {

class Progress {
 public:
  // Describes the run, and starts the clock.
  Progress(const Options& options, const Trainer& trainer, const Ranks& ranks);

  // Throws LossScaleError when no scale that the run may use has carried a step for a long time.
  void record(const StepResult& result);

  // The time between these two does not count as training.
  void pause() { meter_.pause(); }
  void resume() { meter_.resume(); }

  void end_training();
  void print(std::string_view line) const;
  void print_sample(std::string_view text) const;
  // The last line, in JSON.
  void print_result(double validation_loss) const;

 private:
  void describe(const Options& options) const;
  void note_partial_steps(const fp8opt::StepReport& applied);
  void report(const fp8opt::Throughput& throughput);

  const Trainer& trainer_;
  Ranks ranks_;
  fp8opt::ThroughputMeter meter_;

  std::int64_t skips_in_a_row_ = 0;
  std::int64_t partial_steps_in_a_row_ = 0;
  fp8opt::StepReport last_skip_;
  fp8opt::StepReport last_applied_;
  double recent_loss_ = 0;  // summed over the steps since the last line
  std::int64_t recent_steps_ = 0;
  double seconds_ = 0;
  double tokens_ = 0;
};

}  // namespace gpt
