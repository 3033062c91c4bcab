#include <algorithm>
#include <cmath>
#include <filesystem>

#include "base/spelling.h"
#include "base/text.h"
#include "runtime/config/names.h"
#include "tools/cli/command.h"
#include "tools/cli/config/assignments.h"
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

void report_groups(Report& report, const ModelDescription& model, const Config& config) {
  Table table{{"group", "optimizer", "own_state", "tensor_count", "parameters"}};
  bool has_muon = false;
  for (const GroupShare& share : group_shares(model, config)) {
    table.rows.push_back({Cell(share.name, share.name.empty() ? "(default)" : share.name), share.optimizer,
                          share.own_state ? Cell(detail::name_of(*share.own_state)) : Cell(), share.tensors,
                          count_cell(share.parameters)});
    has_muon = has_muon || (share.optimizer == "muon" && share.tensors != 0);
  }
  if (table.rows.size() == 1) return report.json_only("groups", std::move(table));
  report.table("groups", std::move(table));
  if (has_muon) report.line("Muon's scratch, for one batch of matrices, and its FLOPs are left out below.");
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

constexpr const char* kPlanWithoutFile = R"({"gradient_clipping": 0, "zero_optimization": {"stage": 1}})";

class PlanCommand : public Command {
 public:
  Usage usage() override {
    const auto& optimizers = detail::kOptimizerNames.names;
    const auto& modes = detail::kGradientModeNames.names;
    return {"Estimate the memory, checkpoint size and FLOPs of training a Hugging Face model",
            {{"MODEL", &path_, "The model's config.json, or its folder", true},
             {"--config", &config_path_, "A ds_config.json, whose settings the other options override"},
             {"--set", &assignments_, "KEY=VALUE: fill an \"auto\", or override any setting"},
             {"--recipe", &recipe_, "See `fp8opt recipes`; by default the file's, or the one for the GPU"},
             {"--gpu", &gpu_,
              "Such as a100, h100, \"H100 PCIe\" or b200; by default H100 SXM, unless a recipe is given"},
             {"--peak-tflops", &peak_tflops_, "The dense peak of a GPU that the table lacks"},
             {"--ranks", &ranks_, "GPUs in all"},
             {"--model-parallel", &model_parallel_, "GPUs that share one copy of the model evenly"},
             {"--zero-stage",
              &zero_stage_,
              "1, the default, and 2 shard the state over the copies; 0 does not",
              false,
              {"0", "1", "2"}},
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
              &optimizer_,
              "The built-in optimizer; by default adamw",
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
    const Config config = resolve_config(report);
    std::optional<Recipe> given;
    if (!config_path_.empty() || !config.recipe.name.empty()) given = config.recipe;
    if (given && given->name.empty()) given->name = "the file's own";
    if (gpu_.empty() && !given) gpu_ = "H100 SXM";
    const std::optional<Gpu> gpu =
        gpu_.empty() || (given && peak_tflops_ > 0) ? Gpu::named(gpu_) : std::optional(gpu_named(gpu_));
    require_exclusions_match(excluded_, model.weights);
    LayerPolicy policy{choose_recipe(given, gpu), model.shape.layers};
    policy.excluded.insert(policy.excluded.end(), excluded_.begin(), excluded_.end());

    report.field("model", model.type);
    report.field("recipe", policy.recipe.name);
    report.field("gpu", gpu ? gpu->name : Cell());
    report.field("ranks", ranks_);
    report_weights(report, model, policy);
    report_groups(report, model, config);
    report_memory(report, model, policy, config);
    report_flops(report, model, gpu ? gpu->peak(policy.recipe.weight_format().dtype) : std::nullopt);
    report.json_only("gradient_mode", Cell(detail::kGradientModeNames.name(config.gradients)));
    report.json_only("held_dtype", config.gradients == GradientMode::held
                                       ? Cell(detail::name_of(config.held_dtype))
                                       : Cell());
    report.json_only("weight_average", Cell(config.weight_average));
    report.json_only("offload", Cell(config.offload));
    report.json_only("largest_gradient", bytes_cell(largest_gradient_bytes(model, policy.recipe)));
    return ExitCode::fine;
  }

 private:
  void check_options() const {
    check_option("--ranks", ranks_, 1);
    check_option("--model-parallel", model_parallel_, 1);
    check_option("--batch", batch_, 1);
    check_option("--sequence", sequence_, 0);
    if (!(peak_tflops_ >= 0)) detail::fail("--peak-tflops is {}, but must be positive", peak_tflops_);
    if (ranks_ % model_parallel_ != 0) {
      detail::fail("--ranks is {}, but must be a multiple of --model-parallel, {}", ranks_, model_parallel_);
    }
  }

  Config resolve_config(Report& report) const {
    ConfigOptions options;
    options.data_parallel_size = static_cast<int>(ranks_ / model_parallel_);
    add_assignments(assignments_, options);
    const auto set = [&](const char* key, const std::string& value) {
      if (!value.empty()) options.overrides[key] = value;
    };
    set("fp8opt.recipe", recipe_);
    set("fp8opt.zero_stage", zero_stage_);
    set("fp8opt.gradients", gradients_);
    set("fp8opt.held_dtype", held_dtype_);
    set("fp8opt.offload", offload_);
    const bool has_file = !config_path_.empty();
    ResolvedConfig resolved = has_file ? ResolvedConfig::from_file(config_path_, options)
                                       : ResolvedConfig::from_json(kPlanWithoutFile, options);
    if (has_file) {
      for (const std::string& notice : resolved.notices) report.notice(notice);
    }

    Config& config = resolved.config;
    if (const std::optional<OptimizerType> type = detail::kOptimizerNames.find(optimizer_)) {
      config.optimizer.type = *type;
      config.optimizer.momentum = *type == OptimizerType::sgd ? 0.9 : 0;  // so that SGD counts its slot
      config.optimizer.nesterov = false;
    }
    if (config.gradients == GradientMode::released && config.zero_stage != 0 && ranks_ != model_parallel_) {
      detail::fail<ConfigError>(
          "gradients cannot be released while ZeRO stage {} shards the state; hold them, or give "
          "--zero-stage 0",
          config.zero_stage);
    }
    return config;
  }

  static Recipe choose_recipe(const std::optional<Recipe>& given, const std::optional<Gpu>& gpu) {
    if (!gpu) return given.value();
    const Recipe suited = Recipe::for_compute_capability(gpu->compute_capability);
    Recipe recipe = given.value_or(suited);
    const TensorFormat format = recipe.weight_format();
    const bool lacks_scaling = (format.scaling == Scaling::mxfp8 && gpu->compute_capability < 100) ||
                               (format.scaling == Scaling::block_128x128 && gpu->compute_capability != 90);
    if (!gpu->peak(format.dtype) || lacks_scaling) {
      detail::fail<ConfigError>("the {} has no products in {}, which {} needs; its own recipe is {}",
                                gpu->name, format_cell(format).text, recipe.name, suited.name);
    }
    return recipe;
  }

  std::vector<Cell> memory_row(std::string_view name, const Footprint& whole, std::int64_t parameters,
                               const Config& config) const {
    const std::int64_t state_shares = config.zero_stage == 0 ? model_parallel_ : ranks_;
    // Below stage 2, a rank adds up whole gradients so that it has to send them only once.
    const bool shards_gradients =
        config.gradients == GradientMode::held &&
        (config.zero_stage == 2 || config.batch.accumulation_steps.value_or(1) == 1);
    const std::int64_t weights = detail::ceil_div(whole.weights, model_parallel_);
    const std::int64_t gradients =
        detail::ceil_div(whole.gradients, shards_gradients ? state_shares : model_parallel_);
    const std::int64_t all_state = detail::ceil_div(whole.state, state_shares);
    const std::int64_t host_state = std::llround(config.offload * static_cast<double>(all_state));
    const std::int64_t state = all_state - host_state;
    const auto unsharded = static_cast<double>(whole.weights + whole.gradients + whole.state);
    return {name,
            unsharded / static_cast<double>(parameters),
            bytes_cell(weights),
            bytes_cell(gradients),
            bytes_cell(state),
            bytes_cell(weights + gradients + state),
            bytes_cell(whole.checkpoint),
            bytes_cell(host_state)};
  }

  void report_memory(Report& report, const ModelDescription& model, const LayerPolicy& policy,
                     Config config) const {
    const std::int64_t parameters = model.parameters();
    Table table{{"state", "bytes_per_parameter", "weights", "gradients", "optimizer_state", "total",
                 "checkpoint", "host_state"}};
    if (config.offload == 0) table.json_only = {"host_state"};
    table.rows.push_back(memory_row("mixed-precision AdamW", mixed_precision_adamw(parameters), parameters,
                                    {.zero_stage = config.zero_stage}));
    bool lacks_minimal = false;
    for (const std::string_view name : detail::kStateNames.names) {
      config.state = *detail::kStateNames.find(name);
      const std::optional<Footprint> footprint = footprint_of(model, policy, config);
      if (footprint) table.rows.push_back(memory_row(name, *footprint, parameters, config));
      lacks_minimal = lacks_minimal || !footprint;
    }
    report.line("Memory per rank, without activations and communication buffers, and the whole checkpoint:");
    report.table("memory", std::move(table));
    if (config.weight_average != 0) report.line("The states include the average of the weights.");
    if (lacks_minimal) report.line("The minimal state does not take block-scaled weights.");
    if (config.gradients != GradientMode::borrowed) {
      report.line(fmt::format(
          "Gradients are {}. The loop still needs room for its largest one, {} for a whole tensor.",
          detail::kGradientModeNames.name(config.gradients),
          bytes_cell(largest_gradient_bytes(model, policy.recipe)).text));
    }
    if (config.offload != 0) report.line("The total is the GPU's, and leaves out the state in host memory.");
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
  std::string config_path_;
  std::vector<std::string> assignments_;
  std::string recipe_;
  std::string gpu_;
  double peak_tflops_ = 0;
  std::int64_t ranks_ = 1;
  std::int64_t model_parallel_ = 1;
  // These are empty unless they override the configuration.
  std::string zero_stage_;
  std::string gradients_;
  std::string held_dtype_;
  std::string offload_;
  std::string optimizer_;
  std::vector<std::string> excluded_;
  std::int64_t batch_ = 1;
  std::int64_t sequence_ = 0;
  bool recompute_ = false;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace fp8opt::cli
