#include "options.h"

#include <CLI/CLI.hpp>

namespace gpt {
namespace {

constexpr std::int64_t kLargestSize = 1 << 16;
constexpr std::int64_t kLargestCount = std::int64_t{1} << 40;

std::vector<std::filesystem::path> default_text() {
  std::vector<std::filesystem::path> paths;
  for (const char* name : {"docs", "include", "examples", "layers", "checkpoint", "runtime"}) {
    paths.push_back(std::filesystem::path(FP8OPT_SOURCE_DIR) / name);
  }
  return paths;
}

void add_number(CLI::App& app, const std::string& flag, std::int64_t& value, std::int64_t least,
                std::int64_t most, const std::string& help) {
  app.add_option(flag, value, help)->check(CLI::Range(least, most).description(""))->capture_default_str();
}

void add_model_options(CLI::App& app, Architecture& model) {
  app.option_defaults()->group("Model");
  add_number(app, "--layers", model.layers, 1, kLargestSize, "Transformer blocks");
  add_number(app, "--width", model.width, 2, kLargestSize, "Size of the residual stream");
  add_number(app, "--heads", model.heads, 1, kLargestSize, "Attention heads");
  add_number(app, "--context", model.context, 1, kLargestSize, "Bytes in a sequence");
  add_number(app, "--experts", model.experts, 0, kLargestSize,
             "Experts in every second block, over all ranks");
}

void add_optimizer_options(CLI::App& app, Options& options) {
  app.option_defaults()->group("Optimizer");
  app.add_option("--config", options.config_file, "A DeepSpeed file, instead of the built-in settings");
  const auto set_optimizer = [&options](const std::string& name) {
    options.optimizer = name == "muon" ? fp8opt::OptimizerType::muon : fp8opt::OptimizerType::adamw;
  };
  app.add_option_function<std::string>("--optimizer", set_optimizer, "adamw, the default, or muon")
      ->check(CLI::IsMember({"adamw", "muon"}).description(""))
      ->excludes("--config");

  const auto add_override = [&](const char* flag, const char* key, const std::string& help) {
    const auto set = [&options, key](const std::string& value) { options.overrides[key] = value; };
    app.add_option_function<std::string>(flag, set, help);
  };
  add_override("--recipe", "fp8opt.recipe", "A name that `fp8opt recipes` lists");
  add_override("--state", "fp8opt.state", "fp32, fp8, lean, minimal or compact");
  add_override("--gradients", "fp8opt.gradients", "borrowed, held or released");
  add_override("--held-dtype", "fp8opt.held_dtype", "f32, bf16, f16 or e4m3");
  add_override("--lr", "optimizer.params.lr", "The highest learning rate");
  add_override("--batch", "train_batch_size", "Sequences in a step, over all ranks");
  add_override("--accumulate", "gradient_accumulation_steps", "Backward passes in a step");
  add_override("--zero", "zero_optimization.stage", "1 or 2 shards the state over the ranks");

  const auto set_each = [&options](const std::vector<std::string>& settings) {
    for (const std::string& setting : settings) {
      const std::size_t equals = setting.find('=');
      if (equals == std::string::npos) throw CLI::ValidationError("--set", setting + " is not KEY=VALUE");
      options.overrides[setting.substr(0, equals)] = setting.substr(equals + 1);
    }
  };
  app.add_option_function<std::vector<std::string>>("--set", set_each, "KEY=VALUE sets any other key");
}

void add_run_options(CLI::App& app, Options& options) {
  app.option_defaults()->group("Run");
  app.add_option("--text", options.text, "Files or folders to learn; by default this project's own");
  add_number(app, "--steps", options.steps, 0, kLargestCount, "Applied steps in the whole run");
  app.add_option("--stop-after", options.stop_after,
                 "Stop after so many of them, keeping the whole schedule");
  app.add_option("--seed", options.seed, "Of the weights, the data's order and the rounding");
  app.add_option("--threads", options.threads, "By default every core, or 1 under mpirun")
      ->check(CLI::Range(1, 1024).description(""));
  CLI::Option* save =
      app.add_option("--save", options.save, "Write a checkpoint here at the end, or when it fails");
  add_number(app, "--save-every", options.save_every, 0, kLargestCount, "And after every so many steps");
  app.get_option("--save-every")->needs(save);
  app.add_option("--keep-last", options.keep_last, "Keep so many numbered checkpoints, and not only the last")
      ->check(CLI::Range(1, 1 << 20).description(""))
      ->needs(save);
  CLI::Option* resume = app.add_option("--resume", options.resume, "Go on from this checkpoint");
  app.add_flag("--keep-settings", options.keep_settings, "And use the given rate and schedule, not its own")
      ->needs(resume);
}

void add_output_options(CLI::App& app, Options& options) {
  app.option_defaults()->group("Output");
  add_number(app, "--report-every", options.report_every, 1, kLargestCount, "Steps between progress lines");
  add_number(app, "--validation-bytes", options.validation_bytes, 1, kLargestCount,
             "At most so many are scored");
  add_number(app, "--sample", options.sample_bytes, 0, kLargestCount, "Bytes of text to generate at the end");
  app.add_option("--peak-tflops", options.peak_tflops, "One rank's peak rate, for MFU");
  app.add_option("--metrics", options.metrics_file, "Append each step to this JSON Lines file");
}

}  // namespace

std::optional<int> parse_options(int argc, char** argv, Options& options) {
  CLI::App app("Trains a small GPT on the bytes of a text, with FP8 weights and FP8Optimizer.", "train_gpt");
  add_run_options(app, options);
  add_optimizer_options(app, options);
  add_model_options(app, options.architecture);
  add_output_options(app, options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (options.text.empty()) options.text = default_text();
  return std::nullopt;
}

}  // namespace gpt
