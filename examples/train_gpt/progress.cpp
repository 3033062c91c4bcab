#include "progress.h"

#include <cmath>
#include <cstdio>
#include <string>
#include <utility>

namespace gpt {
namespace {

// More than it takes a dynamic scale to fall from its ceiling to its floor.
constexpr std::int64_t kMostSkipsInARow = 200;

fp8opt::ThroughputMeter make_meter(const Options& options, const Ranks& ranks) {
  fp8opt::MeterOptions meter{.every = options.report_every, .jsonl_path = options.metrics_file};
  if (options.peak_tflops) meter.peak_flops = *options.peak_tflops * 1e12;
  return fp8opt::ThroughputMeter(meter, {.world = ranks.world()});
}

std::string json_number(double value) { return std::isfinite(value) ? fmt::format("{}", value) : "null"; }

}  // namespace

Progress::Progress(const Options& options, const Trainer& trainer, const Ranks& ranks)
    : trainer_(trainer), ranks_(ranks), meter_(make_meter(options, ranks)) {
  describe(options);
}

void Progress::describe(const Options& options) const {
  const Architecture& model = options.architecture;
  const fp8opt::Config& config = trainer_.optimizer().config();
  const std::int64_t sequences = trainer_.sequences_per_step();
  print(
      fmt::format("model   {} layers of width {}{}", model.layers, model.width,
                  model.experts > 0 ? fmt::format(", with {} experts in every second", model.experts) : ""));
  print(fmt::format("recipe  {}, with {} matrices in low precision{}",
                    config.recipe.name.empty() ? "as configured" : config.recipe.name,
                    trainer_.model().weights().low_precision_matrices(),
                    ranks_.size() > 1 ? " on rank 0" : ""));
  print(fmt::format("step    {} sequences of {} bytes on {} rank{}, {:.3g} GFLOP", sequences, model.context,
                    ranks_.size(), ranks_.size() > 1 ? "s" : "",
                    fp8opt::step_flops(model.shape(), sequences, model.context).total() / 1e9));
}

void Progress::record(const StepResult& result) {
  if (result.report.skip_reason == fp8opt::SkipReason::spike) {
    print(fmt::format("skipped step {}, whose norm of {:.3g} is far above the recent ones",
                      result.report.step, result.report.grad_norm));
  } else if (result.report.skipped) {
    last_skip_ = result.report;
    if (++skips_in_a_row_ > kMostSkipsInARow) {
      throw fp8opt::LossScaleError(fmt::format(
          "step {}: {} steps in a row were skipped at a loss scale of {}; the last overflow was in '{}'",
          last_skip_.step, skips_in_a_row_, last_skip_.loss_scale, last_skip_.overflow_parameter));
    }
  } else {
    if (skips_in_a_row_ > 0) {
      print(fmt::format("skipped {} step{} on overflow, last in {}; the loss scale is now {}",
                        skips_in_a_row_, skips_in_a_row_ > 1 ? "s" : "", last_skip_.overflow_parameter,
                        result.report.loss_scale));
    }
    skips_in_a_row_ = 0;
    note_partial_steps(result.report);
    last_applied_ = result.report;
    recent_loss_ += result.report.loss.value();
    ++recent_steps_;
  }
  if (const auto throughput = meter_.step(result.work, &trainer_.optimizer())) report(*throughput);
}

// Released gradients that overflow leave their own tensors alone, and the step counts as applied.
void Progress::note_partial_steps(const fp8opt::StepReport& applied) {
  if (!applied.overflow_parameter.empty()) {
    ++partial_steps_in_a_row_;
  } else if (const std::int64_t steps = std::exchange(partial_steps_in_a_row_, 0); steps > 0) {
    print(fmt::format("{} step{} left some tensors alone on overflow; the loss scale is now {}", steps,
                      steps > 1 ? "s" : "", applied.loss_scale));
  }
}

void Progress::end_training() {
  if (const auto throughput = meter_.flush(&trainer_.optimizer())) report(*throughput);
}

void Progress::report(const fp8opt::Throughput& throughput) {
  seconds_ += throughput.seconds;
  tokens_ += throughput.tokens_per_second * throughput.seconds;
  if (recent_steps_ == 0) return;

  const double loss = recent_loss_ / static_cast<double>(recent_steps_);
  recent_loss_ = 0;
  recent_steps_ = 0;
  print(fmt::format(
      "step {:5}  loss {:.4f}  norm {:5.2f}  lr {:.2e}  scale {:<7}  {:6.0f} tokens/s  {:5.1f} GFLOP/s{}",
      trainer_.steps(), loss, last_applied_.grad_norm, last_applied_.lr,
      trainer_.optimizer().last_step().loss_scale, throughput.tokens_per_second,
      throughput.flops_per_second / 1e9,
      throughput.mfu ? fmt::format("  MFU {:.1f}%", 100 * *throughput.mfu) : ""));
}

void Progress::print(std::string_view line) const {
  if (ranks_.rank() != 0) return;
  fmt::print("{}\n", line);
  std::fflush(stdout);
}

void Progress::print_sample(std::string_view text) const {
  // The model can produce any byte, and a terminal would obey some.
  std::string shown = "sample:\n  | ";
  for (const char byte : text) {
    if (byte == '\n') {
      shown += "\n  | ";
    } else {
      shown += byte >= ' ' && byte <= '~' ? byte : '?';
    }
  }
  print(shown);
}

void Progress::print_result(double validation_loss) const {
  const fp8opt::FP8Optimizer& optimizer = trainer_.optimizer();
  print(fmt::format(R"({{"validation_loss": {}, "steps": {}, "skipped": {}, "loss_scale": {}, "ranks": {}, )"
                    R"("state_bytes": {}, "seconds": {:.2f}, "tokens_per_second": {:.0f}, )"
                    R"("gradient_bytes": {}}})",
                    json_number(validation_loss), optimizer.counts().applied, optimizer.counts().skipped,
                    optimizer.loss_scale(), ranks_.size(), optimizer.state_bytes(), seconds_,
                    seconds_ > 0 ? tokens_ / seconds_ : 0, trainer_.gradient_bytes()));
}

}  // namespace gpt
