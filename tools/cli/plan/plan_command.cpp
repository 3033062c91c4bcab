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
#include "tools/cli/option_range.h"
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
    detail::fail<ConfigError>(
        "the {} cannot multiply matrices in {}, which {} needs; the recipe that suits it is {}", gpu->name,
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
        "Say whether training a model fits a GPU, and if not, what would",
        {{"MODEL", &path_, "The model's folder, its config.json or a safetensors file.", true},
         {"--config", &run_.config_path,
          "A DeepSpeed configuration file. Its settings take the place of the defaults below, and the other "
          "options override it."},
         assignments_option(assignments_),
         {"--recipe", &recipe_,
          "The precision recipe, one of those that `fp8opt recipes` lists. Default: the one that suits the "
          "GPU."},
         {"--gpu", &gpu_,
          "The GPU, such as a100, \"A100 40GB\", h100, \"H100 PCIe\" or b200. One that is sold in two sizes "
          "counts as the larger, unless you name the size. Default: H100 SXM, or none if --recipe or "
          "--config is given."},
         {"--gpu-memory", &gpu_memory_,
          "The memory of one GPU in GiB, for a GPU that --gpu does not know. Default: that of --gpu."},
         {"--activations", &activations_,
          "The GiB that have to stay free on each GPU for activations. Default: a tenth of its memory."},
         {"--peak-tflops", &peak_tflops_,
          "The peak TFLOP/s of one GPU on dense matrices, for a GPU that --gpu does not know. Default: that "
          "of --gpu."},
         {"--ranks", &run_.ranks, "The total number of GPUs."},
         {"--model-parallel", &run_.model_parallel,
          "The number of GPUs over which each copy of the model is split evenly. It has to divide --ranks."},
         {"--zero-stage",
          &zero_stage_,
          "The ZeRO stage. 1 and 2 shard the optimizer's state over the copies of the model, and 0 does not. "
          "They shard held gradients too, except at stage 1 with several micro-batches. Default: 1.",
          false,
          {"0", "1", "2"}},
         {"--state",
          &state_,
          "How the master weights and the moments are stored. The report also compares all the states. "
          "Default: fp8.",
          false,
          {states.begin(), states.end()}},
         {"--gradients",
          &gradients_,
          "Who keeps the gradients. borrowed: the training loop keeps them all, in 16 bits. held: the "
          "optimizer adds each to a sum of its own as soon as it is computed. released: each is applied at "
          "once and freed, which rules out sharded state. Default: borrowed.",
          false,
          {modes.begin(), modes.end()}},
         {"--held-dtype",
          &held_dtype_,
          "The number format of held gradients. Default: f16.",
          false,
          {"f32", "bf16", "f16", "e4m3"}},
         {"--offload", &offload_,
          "The share of the optimizer's state, from 0 to 1, that is kept in host memory. Default: 0."},
         {"--optimizer",
          &run_.optimizer,
          "The optimizer. sgd is counted with momentum. Default: adamw.",
          false,
          {optimizers.begin(), optimizers.end()}},
         {"--exclude", &excluded_,
          "Keep the module with this name, such as mlp.gate, in 16 bits, besides those that the recipe "
          "keeps."},
         {"--batch", &step_.batch,
          "The number of sequences in a step, over all GPUs. It changes only the FLOPs."},
         {"--sequence", &step_.sequence,
          "The number of tokens in a sequence. It changes only the FLOPs. Default: the model's context "
          "length."},
         {"--recompute", &step_.recomputes,
          "Add the FLOPs of recomputing the activations in the backward pass."}},
        "It calculates the memory of each GPU, the size of a checkpoint and the FLOPs of a step. The exit "
        "status is 0 whether or not the run fits; --json has \"fits\" and \"remedies\".\n\n"
        "The memory is that of the weights, the gradients, the optimizer's state, Muon's working memory, and "
        "the largest gradient if gradients are held or released. Activations are not calculated: a run fits "
        "if it leaves --activations free. CUDA itself, transposed weights and buffers for communication need "
        "some of that room too.\n\n"
        "The shapes come from the headers of the model's safetensors files. A config.json alone is enough "
        "for GPT-2, Llama, Mistral, Mixtral, Qwen 2 and 3, and DeepSeek-V2 and V3. For those, name the "
        "safetensors file or its index to count what is stored instead.\n\n"
        "Every weight counts as trained, a vision tower's too. Scales, integer and well-known buffers, "
        "copies of tied weights and layers for multi-token prediction are left out. Weights that are stored "
        "in FP8, 8-bit integers, MXFP4 or NVFP4 count by their number of values. Other packed formats, such "
        "as GPTQ's, are refused.\n\n"
        "FLOPs are given only for a plain transformer decoder. They are those of text, with attention over "
        "the whole sequence, and without Muon's matrix products.",
        {"fp8opt plan Llama-3-8B --gpu h100",
         "fp8opt plan config.json --gpu b200 --ranks 64 --batch 256 --sequence 4096"}};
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
    require_option_in_range("--ranks", run_.ranks, 1);
    require_option_in_range("--model-parallel", run_.model_parallel, 1);
    require_option_in_range("--batch", step_.batch, 1);
    require_option_in_range("--sequence", step_.sequence, 0);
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
