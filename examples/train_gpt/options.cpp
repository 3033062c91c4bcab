#include "options.h"

#include <CLI/CLI.hpp>

namespace gpt {
namespace {

constexpr std::int64_t kLargestSize = 1 << 16;
constexpr std::int64_t kLargestCount = std::int64_t{1} << 40;

constexpr const char* kFooter =
    R"(It runs on the CPU, and prints the loss, the gradient norm, the loss scale and the throughput. At
the end it prints the validation loss, a sample of text, and the results as one line of JSON. The
default loss scale starts at 2^32, so the first steps overflow and are skipped. Progress lines and
checkpoints count skipped steps too.

If the gradients overflow even at the lowest loss scale, the run saves to --save before it ends, so
that `fp8opt doctor` can tell why. The checkpoint before that one stays: beside it under
--keep-last, and otherwise as a copy whose name ends in -before.

Examples:
  train_gpt --text input.txt --steps 1000 --stop-after 500 --save run/last
  train_gpt --text input.txt --steps 1000 --resume run/last
  train_gpt --text input.txt --recipe bf16_with_mxfp8_mixed --state lean
  train_gpt --text input.txt --optimizer muon --state compact
  train_gpt --text input.txt --gradients held --held-dtype e4m3
  mpirun -n 4 train_gpt --text input.txt --experts 4 --zero 2)";

std::vector<std::filesystem::path> default_text() {
  std::vector<std::filesystem::path> paths;
  for (const char* name : {"docs", "include", "examples", "layers", "checkpoint", "runtime"}) {
    paths.push_back(std::filesystem::path(FP8OPT_SOURCE_DIR) / name);
  }
  return paths;
}

void add_number(CLI::App& app, const std::string& flag, std::int64_t& value, std::int64_t least,
                std::int64_t most, const std::string& help) {
  app.add_option(flag, value, help + "\n(default: " + std::to_string(value) + ")")
      ->check(CLI::Range(least, most).description(""));
}

void add_model_options(CLI::App& app, Architecture& model) {
  app.option_defaults()->group("Model");
  add_number(app, "--layers", model.layers, 1, kLargestSize, "The number of transformer blocks");
  add_number(app, "--width", model.width, 2, kLargestSize, "The size of the residual stream");
  add_number(app, "--heads", model.heads, 1, kLargestSize,
             "The number of attention heads, each of an even size");
  add_number(app, "--context", model.context, 1, kLargestSize, "The length of a sequence, in bytes");
  add_number(app, "--experts", model.experts, 0, kLargestSize,
             "Makes every second block a mixture of this many experts, which are\nspread over the ranks; 0 "
             "means none");
}

void add_optimizer_options(CLI::App& app, Options& options) {
  app.option_defaults()->group("Optimizer");
  app.add_option("--config", options.config_file,
                 "A DeepSpeed configuration file. Its settings take the place of the\ndefaults below, and "
                 "the other options override it");
  const auto set_optimizer = [&options](const std::string& name) {
    options.optimizer = name == "muon" ? fp8opt::OptimizerType::muon : fp8opt::OptimizerType::adamw;
  };
  app.add_option_function<std::string>("--optimizer", set_optimizer,
                                       "adamw or muon. Muon trains the matrices of the blocks, and leaves "
                                       "the\nembedding, the head and the norms to AdamW (default: adamw)")
      ->check(CLI::IsMember({"adamw", "muon"}).description(""))
      ->excludes("--config");

  const auto add_override = [&](const char* flag, const char* key, const std::string& help) {
    const auto set = [&options, key](const std::string& value) { options.overrides[key] = value; };
    app.add_option_function<std::string>(flag, set, help);
  };
  add_override("--recipe", "fp8opt.recipe",
               "The precision recipe, one of those that `fp8opt recipes` lists\n(default: "
               "fp16_with_fp8_current_scaling_mixed)");
  add_override(
      "--state", "fp8opt.state",
      "How master weights and moments are stored: fp32, fp8, lean, compact\nor minimal (default: fp8)");
  add_override("--gradients", "fp8opt.gradients",
               "borrowed: the model keeps all gradients. held: the optimizer adds up\neach block's as soon "
               "as they are computed. released: it applies them\nat once, and clips each tensor by itself; "
               "this needs a single rank\n(default: borrowed)");
  add_override("--held-dtype", "fp8opt.held_dtype",
               "The format of held gradients: f32, bf16, f16 or e4m3 (default: f16)");
  add_override("--lr", "optimizer.params.lr",
               "The peak learning rate, which is reached after a tenth of the steps\n(default: 0.005, or "
               "0.01 with muon)");
  add_override("--batch", "train_batch_size",
               "The number of sequences in a step, over all ranks (default: 16)");
  add_override("--accumulate", "gradient_accumulation_steps",
               "The number of backward passes that a step is divided into\n(default: 2, or 1 with released "
               "gradients)");
  add_override("--zero", "zero_optimization.stage",
               "The ZeRO stage: 1 or 2 shards the optimizer's state over the ranks\n(default: 0)");

  const auto set_each = [&options](const std::vector<std::string>& settings) {
    for (const std::string& setting : settings) {
      const std::size_t equals = setting.find('=');
      if (equals == std::string::npos) throw CLI::ValidationError("--set", setting + " is not KEY=VALUE");
      options.overrides[setting.substr(0, equals)] = setting.substr(equals + 1);
    }
  };
  app.add_option_function<std::vector<std::string>>(
      "--set", set_each, "KEY=VALUE sets any key of the configuration, such as\ngradient_clipping=0.5");
}

void add_run_options(CLI::App& app, Options& options) {
  app.option_defaults()->group("Run");
  app.add_option("--text", options.text,
                 "The files to learn from. A folder stands for its .md, .h and .cpp\nfiles (default: this "
                 "project's manual and sources)");
  add_number(app, "--steps", options.steps, 0, kLargestCount,
             "The length of the run and of its schedule, without skipped steps");
  app.add_option("--stop-after", options.stop_after,
                 "Stop early after this many steps, with the schedule of --steps, so\nthat --resume can "
                 "finish the run (default: run to the end)");
  app.add_option("--seed", options.seed,
                 "Seeds the first weights, the order of the data and the stochastic\nrounding (default: 0)");
  app.add_option("--threads", options.threads,
                 "The threads of each rank (default: every core, or 1 with several ranks)")
      ->check(CLI::Range(1, 1024).description(""));
  CLI::Option* save =
      app.add_option("--save", options.save,
                     "Write a checkpoint to this directory at the end, or if the gradients\noverflow even at "
                     "the lowest loss scale (default: do not save)");
  add_number(app, "--save-every", options.save_every, 0, kLargestCount,
             "Also save after every so many steps; 0 saves only at the end");
  app.get_option("--save-every")->needs(save);
  app.add_option("--keep-last", options.keep_last,
                 "Keep this many checkpoints, as step-N inside the directory of --save\n(default: each save "
                 "replaces the one before)")
      ->check(CLI::Range(1, 1 << 20).description(""))
      ->needs(save);
  CLI::Option* resume = app.add_option("--resume", options.resume,
                                       "Resume from this checkpoint, or from the newest in this "
                                       "directory.\nGive the same text and model as before");
  app.add_flag("--keep-settings", options.keep_settings,
               "Resume with the learning rate and schedule of this command line, and\nnot with those in the "
               "checkpoint")
      ->needs(resume);
}

void add_output_options(CLI::App& app, Options& options) {
  app.option_defaults()->group("Output");
  add_number(app, "--report-every", options.report_every, 1, kLargestCount,
             "Print a line of progress after every so many steps");
  add_number(app, "--validation-bytes", options.validation_bytes, 1, kLargestCount,
             "The most bytes of held-out text to compute the validation loss on");
  add_number(app, "--sample", options.sample_bytes, 0, kLargestCount,
             "The number of bytes of text to generate at the end");
  app.add_option("--peak-tflops", options.peak_tflops,
                 "The peak TFLOP/s of one rank. With it, progress lines show the share\nof the peak that the "
                 "model uses, or MFU (default: not shown)");
  app.add_option("--metrics", options.metrics_file,
                 "Append each step's metrics to this JSON Lines file (default: none)");
}

}  // namespace

std::optional<int> parse_options(int argc, char** argv, Options& options) {
  CLI::App app("Trains a small GPT on the bytes of a text, with FP8 weights and FP8Optimizer.", "train_gpt");
  app.footer(kFooter);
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
