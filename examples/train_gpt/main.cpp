// Trains a small GPT with FP8Optimizer. Trainer::step in trainer.cpp is the part to copy.
#include <omp.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <exception>
#include <filesystem>

#include "options.h"
#include "progress.h"
#include "trainer.h"

// Null under another BLAS.
extern "C" __attribute__((weak)) void openblas_set_num_threads(int threads);

namespace gpt {
namespace {

// OpenMP runs everything, BLAS calls included. A second pool of threads would fight it for the cores.
void set_threads(int threads, const Ranks& ranks) {
  if (threads == 0) threads = ranks.size() > 1 ? 1 : omp_get_max_threads();
  if (openblas_set_num_threads != nullptr) openblas_set_num_threads(1);
  omp_set_num_threads(threads);
}

// The library logs to the logger of this name.
void set_logger(const Ranks& ranks) {
  const auto logger = spdlog::stderr_color_mt("fp8opt");
  logger->set_pattern("%n: %v");
  if (ranks.rank() != 0) logger->set_level(spdlog::level::off);
}

void train(const Options& options, Trainer& trainer, Progress& progress) {
  const std::int64_t last = std::min(options.steps, options.stop_after.value_or(options.steps));
  const auto goes_on = [&] { return trainer.optimizer().counts().applied < last; };
  while (goes_on()) {
    progress.record(trainer.step());
    if (options.save_every > 0 && trainer.steps() % options.save_every == 0 && goes_on()) {
      progress.pause();
      trainer.save(options.save, options.keep_last);
      progress.resume();
    }
  }
  progress.end_training();
}

// Returns the copy's path.
std::string copy_beside(const std::string& checkpoint) {
  const std::string stem = std::filesystem::canonical(checkpoint).string() + "-before";
  std::string copy = stem;
  for (int number = 2; std::filesystem::exists(copy); ++number) copy = fmt::format("{}-{}", stem, number);
  std::filesystem::copy(checkpoint, copy);
  return copy;
}

// The history in this checkpoint tells what went wrong. It must not cost the run one to go back to.
void save_failed_run(const Options& options, Trainer& trainer, Progress& progress, const Ranks& ranks) {
  progress.end_training();
  if (options.keep_last == 0 && ranks.rank() == 0 && fp8opt::has_checkpoint(options.save))
    progress.print("kept the earlier checkpoint as " + copy_beside(options.save));
  trainer.save(options.save, options.keep_last == 0 ? 0 : options.keep_last + 1);
  progress.print(fmt::format("saved step {0} to {1}; `fp8opt doctor {1}` tells what went wrong",
                             trainer.steps(), options.save));
}

void run(const Options& options, const Ranks& ranks) {
  set_threads(options.threads, ranks);
  set_logger(ranks);
  const fp8opt::Config config = resolve_config(options, ranks.size());
  Trainer trainer(read_text(options.text), options.architecture, config, options.seed, ranks);
  if (!options.resume.empty()) trainer.resume(options.resume, options.keep_settings);

  Progress progress(options, trainer, ranks);
  if (!options.resume.empty()) progress.print(fmt::format("resumed at step {}", trainer.steps()));
  try {
    train(options, trainer, progress);
  } catch (const fp8opt::LossScaleError&) {
    if (!options.save.empty()) save_failed_run(options, trainer, progress, ranks);
    throw;
  }
  if (!options.save.empty()) {
    trainer.save(options.save, options.keep_last);
    progress.print(fmt::format("saved step {} to {}", trainer.steps(), options.save));
  }

  const double loss = trainer.validation_loss(options.validation_bytes);
  progress.print(fmt::format("validation loss {:.4f} nats per byte", loss));
  if (options.sample_bytes > 0) progress.print_sample(trainer.sample(options.sample_bytes));
  progress.print_result(loss);
}

}  // namespace
}  // namespace gpt

int main(int argc, char** argv) {
  gpt::Options options;
  if (const auto status = gpt::parse_options(argc, argv, options)) return *status;
  return gpt::launch([&](const gpt::Ranks& ranks) {
    try {
      gpt::run(options, ranks);
      return 0;
    } catch (const std::exception& error) {
      fmt::print(stderr, "train_gpt: {}\n", error.what());
      return 1;
    }
  });
}
