#include <cmath>

#include "base/encoding.h"
#include "base/spelling.h"
#include "base/text.h"
#include "optimizer/state_layout.h"
#include "runtime/config/names.h"
#include "tools/cli/command.h"
#include "tools/cli/config/assignments.h"
#include "tools/cli/config/cells.h"
#include "tools/cli/exclusions.h"
#include "tools/cli/plan/gpu_memory.h"
#include "tools/cli/plan/plan_report.h"

namespace fp8opt::cli {
namespace {

Gpu gpu_named(const std::string& name) {
  if (const std::optional<Gpu> gpu = Gpu::named(name)) return *gpu;
  const std::vector<Gpu> gpus = Gpu::built_in();
  detail::Words names;
  for (const Gpu& gpu : gpus) names.emplace_back(gpu.name);
  detail::fail<ConfigError>(
      "unknown GPU {} (known: {}); for another, give --recipe, and --gpu-memory or --peak-tflops",
      detail::excerpt(name), detail::list_text(names));
}

void check_option(std::string_view name, std::int64_t value, std::int64_t low) {
  if (value < low || value > INT32_MAX)
    detail::fail("{} is {}, but must be from {} to {}", name, value, low, INT32_MAX);
}

// In bytes, or nothing if the option was not given.
std::optional<std::int64_t> gibibytes_option(std::string_view name, const std::string& text) {
  constexpr double kMost = 1e6;
  if (text.empty()) return std::nullopt;
  const std::optional<double> number = detail::parse_number<double>(text);
  if (!number || !(*number >= 0 && *number <= kMost))
    detail::fail("{} is {}, but must be a number of GiB from 0 to {}", name, detail::excerpt(text), kMost);
  return std::llround(std::ldexp(*number, 30));
}

Recipe choose_recipe(const std::optional<Recipe>& given, const std::optional<Gpu>& gpu) {
  if (!gpu) return given.value();
  const Recipe suited = Recipe::for_compute_capability(gpu->compute_capability);
  Recipe recipe = given.value_or(suited);
  const TensorFormat format = recipe.weight_format();
  const bool lacks_scaling = (format.scaling == Scaling::mxfp8 && gpu->compute_capability < 100) ||
                             (format.scaling == Scaling::block_128x128 && gpu->compute_capability != 90);
  if (!gpu->peak(format.dtype) || lacks_scaling) {
    detail::fail<ConfigError>("the {} has no products in {}, which {} needs; its own recipe is {}", gpu->name,
                              format_cell(format).text, recipe.name, suited.name);
  }
  return recipe;
}

class PlanCommand : public Command {
 public:
  Usage usage() override {
    const auto& optimizers = detail::kOptimizerNames.names;
    const auto& states = detail::kStateNames.names;
    const auto& modes = detail::kGradientModeNames.names;
    return {
        "Say whether training a model fits the GPU, and give its memory, checkpoint size and FLOPs",
        {{"MODEL", &path_, "The model's folder, its config.json or a safetensors file", true},
         {"--config", &run_.config_path, "A ds_config.json, whose settings the other options override"},
         {"--set", &assignments_, "KEY=VALUE: fill an \"auto\", or override any setting"},
         {"--recipe", &recipe_, "See `fp8opt recipes`; by default the file's, or the one for the GPU"},
         {"--gpu", &gpu_,
          "Such as a100, h100, \"H100 PCIe\" or b200; by default H100 SXM, unless a recipe is given"},
         {"--gpu-memory", &gpu_memory_, "The GiB of a GPU that the table lacks"},
         {"--activations", &activations_,
          "The GiB that a run has to leave for them; by default a tenth of the GPU's"},
         {"--peak-tflops", &peak_tflops_, "The dense peak of a GPU that the table lacks"},
         {"--ranks", &run_.ranks, "GPUs in all"},
         {"--model-parallel", &run_.model_parallel, "GPUs that share one copy of the model evenly"},
         {"--zero-stage",
          &zero_stage_,
          "1, the default, and 2 shard the state over the copies; 0 does not",
          false,
          {"0", "1", "2"}},
         {"--state",
          &state_,
          "The state that has to fit; by default fp8",
          false,
          {states.begin(), states.end()}},
         {"--gradients",
          &gradients_,
          "Who keeps the gradients; by default they are borrowed",
          false,
          {modes.begin(), modes.end()}},
         {"--held-dtype",
          &held_dtype_,
          "The format of held gradients; by default f16",
          false,
          {"f32", "bf16", "f16", "e4m3"}},
         {"--offload", &offload_, "The share of the state, from 0 to 1, that lies in host memory"},
         {"--optimizer",
          &run_.optimizer,
          "The built-in optimizer; by default adamw",
          false,
          {optimizers.begin(), optimizers.end()}},
         {"--exclude", &excluded_, "A further module that stays in 16 bits"},
         {"--batch", &step_.batch, "Sequences in a step, over all GPUs"},
         {"--sequence", &step_.sequence, "Tokens in a sequence; 0 takes the model's context length"},
         {"--recompute", &step_.recomputes, "Count the recomputation of activations"}},
        "Takes the shapes from the headers of any model's safetensors files. A config.json is enough for\n"
        "the GPT-2, Llama, Mistral, Mixtral, Qwen 2 and 3, and DeepSeek-V2 and V3 families.\n"
        "Example: fp8opt plan config.json --gpu b200 --ranks 64 --batch 256 --sequence 4096"};
  }

  ExitCode run(Report& report) override {
    check_options();
    const ModelDescription model = read_model_description(path_);
    read_settings();
    const RunSetup setup = run_.resolve();
    std::optional<Recipe> given;
    if (!run_.config_path.empty() || !setup.config.recipe.name.empty()) given = setup.config.recipe;
    if (given && given->name.empty()) given->name = "the file's own";
    if (gpu_.empty() && !given) gpu_ = "H100 SXM";
    const bool is_described = given && (peak_tflops_ > 0 || !gpu_memory_.empty());
    const std::optional<Gpu> gpu =
        gpu_.empty() || is_described ? Gpu::named(gpu_) : std::optional(gpu_named(gpu_));
    require_exclusions_match(excluded_, model.weights);
    LayerPolicy policy{choose_recipe(given, gpu), model.layers};
    policy.excluded.insert(policy.excluded.end(), excluded_.begin(), excluded_.end());
    const PlannedModel planned(model, policy, setup.config);

    report_fit(report, planned, run_, room_on(gpu));
    for (const std::string& notice : setup.notices) report.notice(notice);
    for (const std::string& notice : model.notices) report.notice(notice);
    report.field("model", model.type.empty() ? Cell() : model.type);
    report.field("shapes_from", model.is_from_headers ? "safetensors" : "config");
    report.field("recipe", policy.recipe.name);
    report.field("gpu", gpu ? gpu->name : Cell());
    report.field("ranks", setup.ranks);
    report_weights(report, model, policy);
    report_groups(report, planned, setup.config);
    report_memory(report, planned, model.parameters(), setup);
    std::optional<double> peak = gpu ? gpu->peak(policy.recipe.weight_format().dtype) : std::nullopt;
    if (peak_tflops_ > 0) peak = peak_tflops_ * 1e12;
    report_flops(report, model, step_, peak, setup.ranks);
    return ExitCode::fine;
  }

 private:
  void check_options() const {
    check_option("--ranks", run_.ranks, 1);
    check_option("--model-parallel", run_.model_parallel, 1);
    check_option("--batch", step_.batch, 1);
    check_option("--sequence", step_.sequence, 0);
    if (!(peak_tflops_ >= 0)) detail::fail("--peak-tflops is {}, but must be positive", peak_tflops_);
    if (run_.ranks % run_.model_parallel != 0) {
      detail::fail("--ranks is {}, but must be a multiple of --model-parallel, {}", run_.ranks,
                   run_.model_parallel);
    }
  }

  void read_settings() {
    add_assignments(assignments_, run_.settings);
    const auto set = [&](const char* key, const std::string& value) {
      if (!value.empty()) run_.settings.overrides[key] = value;
    };
    set("fp8opt.recipe", recipe_);
    set("fp8opt.state", state_);
    set("fp8opt.zero_stage", zero_stage_);
    set("fp8opt.gradients", gradients_);
    set("fp8opt.held_dtype", held_dtype_);
    set("fp8opt.offload", offload_);
    // It is resolved again for each remedy, and may be a pipe.
    if (!run_.config_path.empty()) run_.config_text = detail::read_document_bytes(run_.config_path);
  }

  std::optional<GpuRoom> room_on(const std::optional<Gpu>& gpu) const {
    const std::optional<std::int64_t> own = gibibytes_option("--gpu-memory", gpu_memory_);
    const std::optional<std::int64_t> activations = gibibytes_option("--activations", activations_);
    const std::optional<std::int64_t> memory = own ? own : memory_of_gpu(gpu_);
    if (!memory) return std::nullopt;
    return GpuRoom{gpu && !own ? gpu->name : "GPU", *memory, activations.value_or(*memory / 10)};
  }

  std::string path_;
  RunOptions run_;
  PlannedStep step_;
  std::vector<std::string> assignments_;
  std::vector<std::string> excluded_;
  double peak_tflops_ = 0;
  // These are empty unless they are given.
  std::string gpu_;
  std::string gpu_memory_;
  std::string activations_;
  std::string recipe_;
  std::string state_;
  std::string zero_stage_;
  std::string gradients_;
  std::string held_dtype_;
  std::string offload_;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace fp8opt::cli
