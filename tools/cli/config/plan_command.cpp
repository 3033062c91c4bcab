#include <algorithm>
#include <filesystem>

#include "base/spelling.h"
#include "base/text.h"
#include "runtime/config/names.h"
#include "tools/cli/command.h"
#include "tools/cli/config/cells.h"
#include "tools/cli/config/footprint.h"
#include "tools/cli/exclusions.h"

namespace fp8opt::cli {
namespace {

// 124439808 reads "124,439,808".
Cell count_cell(std::int64_t count) { return {count, fmt::format("{}", fmt::group_digits(count))}; }

// The weights that share a name across layers, and a fate.
struct WeightKind {
  std::string pattern;
  std::vector<std::int64_t> shape;
  WeightChoice choice;
  std::int64_t tensors = 0;
  std::int64_t parameters = 0;
};

std::string without_layer(std::string name) {
  const std::optional<std::int64_t> layer = LayerPolicy::layer_index(name);
  if (!layer) return name;
  const std::string part = fmt::format(".{}.", *layer);
  return name.replace(name.find(part), part.size(), ".*.");
}

// Vectors are many and small, so they share one row.
std::vector<WeightKind> weight_kinds(const ModelDescription& model, const LayerPolicy& policy) {
  std::vector<WeightKind> kinds;
  for (const WeightDescription& weight : model.weights) {
    const bool vector = weight.shape.size() == 1;
    const WeightKind fresh{vector ? "norms and biases" : without_layer(weight.name),
                           vector ? std::vector<std::int64_t>{} : weight.shape,
                           policy.choose(weight.name, weight.shape)};
    auto kind = std::find_if(kinds.begin(), kinds.end(), [&](const WeightKind& other) {
      return other.pattern == fresh.pattern && other.choice.reason == fresh.choice.reason;
    });
    if (kind == kinds.end()) kind = kinds.insert(kinds.end(), fresh);
    kind->tensors += weight.copies;
    kind->parameters += weight.copies * weight.size();
  }
  std::stable_partition(kinds.begin(), kinds.end(),
                        [](const WeightKind& kind) { return kind.choice.low_precision(); });
  return kinds;
}

void report_weights(Report& report, const ModelDescription& model, const LayerPolicy& policy) {
  Table table{{"name", "shape", "tensor_count", "parameters", "stored", "product", "reason"}};
  std::int64_t tensors = 0;
  std::int64_t low_precision = 0;
  for (const WeightKind& kind : weight_kinds(model, policy)) {
    const WeightChoice& choice = kind.choice;
    table.rows.push_back({kind.pattern, kind.shape.empty() ? Cell() : shape_cell(kind.shape), kind.tensors,
                          count_cell(kind.parameters), format_cell(choice.stored),
                          format_cell(choice.product), choice.low_precision() ? Cell() : choice.reason});
    tensors += kind.tensors;
    low_precision += choice.low_precision() ? kind.parameters : 0;
  }
  report.field("tensor_count", count_cell(tensors));
  report.field("parameters", count_cell(model.parameters()));
  report.field("low_precision_parameters", count_cell(low_precision));
  report.table("weights", std::move(table));
}

Gpu gpu_named(const std::string& name) {
  if (const std::optional<Gpu> gpu = Gpu::named(name)) return *gpu;
  const std::vector<Gpu> gpus = Gpu::built_in();
  detail::Words names;
  for (const Gpu& gpu : gpus) names.emplace_back(gpu.name);
  detail::fail<ConfigError>("unknown GPU {} (known: {}); for another, give --recipe and --peak-tflops",
                            detail::excerpt(name), detail::list_text(names));
}

void check_option(std::string_view name, std::int64_t value, std::int64_t low) {
  if (value < low || value > INT32_MAX)
    detail::fail("{} is {}, but must be from {} to {}", name, value, low, INT32_MAX);
}

class PlanCommand : public Command {
 public:
  Usage usage() override {
    const auto& optimizers = detail::kOptimizerNames.names;
    return {"Estimate the memory, checkpoint size and FLOPs of training a Hugging Face model",
            {{"MODEL", &path_, "The model's config.json, or its folder", true},
             {"--recipe", &recipe_, "See `fp8opt recipes`; by default the one for the GPU"},
             {"--gpu", &gpu_,
              "Such as a100, h100, \"H100 PCIe\" or b200; by default H100 SXM, unless --recipe is given"},
             {"--peak-tflops", &peak_tflops_, "The dense peak of a GPU that the table lacks"},
             {"--ranks", &ranks_, "GPUs in all"},
             {"--model-parallel", &model_parallel_, "GPUs that share one copy of the model evenly"},
             {"--zero-stage", &zero_stage_, "1 and 2 shard the state over the copies; 0 does not"},
             {"--optimizer",
              &optimizer_,
              "The built-in optimizer",
              false,
              {optimizers.begin(), optimizers.end()}},
             {"--exclude", &excluded_, "A further module that stays in 16 bits"},
             {"--batch", &batch_, "Sequences in a step, over all GPUs"},
             {"--sequence", &sequence_, "Tokens in a sequence; 0 takes the model's context length"},
             {"--recompute", &recompute_, "Count the recomputation of activations"}},
            "Reads the GPT-2, Llama, Mistral, Mixtral, Qwen 2 and 3, and DeepSeek-V2 and V3 families.\n"
            "Example: fp8opt plan config.json --gpu b200 --ranks 64 --batch 256 --sequence 4096"};
  }

  ExitCode run(Report& report) override {
    check_options();
    std::error_code ignored;
    const bool folder = std::filesystem::is_directory(path_, ignored);
    const ModelDescription model = read_model_description(folder ? path_ + "/config.json" : path_);
    if (gpu_.empty() && recipe_.empty()) gpu_ = "H100 SXM";
    const std::optional<Gpu> gpu = gpu_.empty() || (!recipe_.empty() && peak_tflops_ > 0)
                                       ? Gpu::named(gpu_)
                                       : std::optional(gpu_named(gpu_));
    require_exclusions_match(excluded_, model.weights);
    LayerPolicy policy{choose_recipe(gpu), model.shape.layers};
    policy.excluded.insert(policy.excluded.end(), excluded_.begin(), excluded_.end());

    report.field("model", model.type);
    report.field("recipe", policy.recipe.name);
    report.field("gpu", gpu ? gpu->name : Cell());
    report.field("ranks", ranks_);
    report_weights(report, model, policy);
    report_memory(report, model, policy);
    report_flops(report, model, gpu ? gpu->peak(policy.recipe.weight_format().dtype) : std::nullopt);
    return ExitCode::fine;
  }

 private:
  void check_options() const {
    check_option("--ranks", ranks_, 1);
    check_option("--model-parallel", model_parallel_, 1);
    check_option("--batch", batch_, 1);
    check_option("--sequence", sequence_, 0);
    if (zero_stage_ < 0 || zero_stage_ > 2)
      detail::fail("--zero-stage is {}, but must be 0, 1 or 2", zero_stage_);
    if (!(peak_tflops_ >= 0)) detail::fail("--peak-tflops is {}, but must be positive", peak_tflops_);
    if (ranks_ % model_parallel_ != 0) {
      detail::fail("--ranks is {}, but must be a multiple of --model-parallel, {}", ranks_, model_parallel_);
    }
  }

  Recipe choose_recipe(const std::optional<Gpu>& gpu) const {
    if (!gpu) return Recipe::named(recipe_);
    const Recipe suited = Recipe::for_compute_capability(gpu->compute_capability);
    Recipe recipe = recipe_.empty() ? suited : Recipe::named(recipe_);
    const TensorFormat format = recipe.weight_format();
    const bool lacks_scaling = (format.scaling == Scaling::mxfp8 && gpu->compute_capability < 100) ||
                               (format.scaling == Scaling::block_128x128 && gpu->compute_capability != 90);
    if (!gpu->peak(format.dtype) || lacks_scaling) {
      detail::fail<ConfigError>("the {} has no products in {}, which {} needs; its own recipe is {}",
                                gpu->name, format_cell(format).text, recipe.name, suited.name);
    }
    return recipe;
  }

  std::vector<Cell> memory_row(std::string_view name, const Footprint& whole, std::int64_t parameters) const {
    const std::int64_t weights = detail::ceil_div(whole.weights, model_parallel_);
    const std::int64_t gradients = detail::ceil_div(whole.gradients, model_parallel_);
    const std::int64_t state = detail::ceil_div(whole.state, zero_stage_ == 0 ? model_parallel_ : ranks_);
    const auto unsharded = static_cast<double>(whole.weights + whole.gradients + whole.state);
    return {name,
            unsharded / static_cast<double>(parameters),
            bytes_cell(weights),
            bytes_cell(gradients),
            bytes_cell(state),
            bytes_cell(weights + gradients + state),
            bytes_cell(whole.checkpoint)};
  }

  void report_memory(Report& report, const ModelDescription& model, const LayerPolicy& policy) const {
    OptimizerConfig optimizer;
    optimizer.type = detail::kOptimizerNames.find(optimizer_).value_or(optimizer.type);
    optimizer.momentum = 0.9;  // so that SGD counts its slot
    const std::int64_t parameters = model.parameters();
    Table table{
        {"state", "bytes_per_parameter", "weights", "gradients", "optimizer_state", "total", "checkpoint"}};
    table.rows.push_back(memory_row("mixed-precision AdamW", mixed_precision_adamw(parameters), parameters));
    bool lacks_minimal = false;
    for (const std::string_view name : detail::kStateNames.names) {
      const std::optional<Footprint> footprint =
          footprint_of(model, policy, optimizer, *detail::kStateNames.find(name));
      if (footprint) table.rows.push_back(memory_row(name, *footprint, parameters));
      lacks_minimal = lacks_minimal || !footprint;
    }
    report.line("Memory per rank, without activations and communication buffers, and the whole checkpoint:");
    report.table("memory", std::move(table));
    if (lacks_minimal) report.line("The minimal state does not take block-scaled weights.");
    report.line();
  }

  void report_flops(Report& report, const ModelDescription& model, std::optional<double> peak) const {
    const std::int64_t sequence = sequence_ != 0 ? sequence_ : model.context_length;
    const Flops flops = step_flops(model.shape, batch_, sequence,
                                   recompute_ ? Pass::training_with_recomputation : Pass::training);
    report.field("batch", batch_);
    report.field("sequence", sequence);
    report.field("flops_per_step", flops.total());
    report.field("attention_flops", flops.attention);
    report.field("mlp_flops", flops.mlp);
    report.field("logit_flops", flops.logits);
    if (model.shape.moe_layers > 0) {
      report.field("router_flops", flops.routers);
      report.field("shared_expert_flops", flops.shared_experts);
    }
    if (peak_tflops_ > 0) peak = peak_tflops_ * 1e12;
    if (!peak) return;
    report.field("peak_tflops", *peak / 1e12);
    report.field("seconds_per_step_at_peak", flops.total() / (*peak * static_cast<double>(ranks_)));
  }

  std::string path_;
  std::string recipe_;
  std::string gpu_;
  double peak_tflops_ = 0;
  std::int64_t ranks_ = 1;
  std::int64_t model_parallel_ = 1;
  std::int64_t zero_stage_ = 1;
  std::string optimizer_ = "adamw";
  std::vector<std::string> excluded_;
  std::int64_t batch_ = 1;
  std::int64_t sequence_ = 0;
  bool recompute_ = false;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace fp8opt::cli
