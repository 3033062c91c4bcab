#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "tools/cli/exclusions.h"
#include "tools/cli/option_range.h"
#include "tools/cli/quantize/convert.h"
#include "tools/cli/quantize/quantization_config.h"

namespace fp8opt::cli {
namespace {

constexpr std::int64_t kMaxLayers = 1'000'000;

Recipe recipe_named(const std::string& name) {
  if (name == "tensorwise")
    return {.bf16 = true, .fp8 = Fp8Format::e4m3, .fp8_recipe = Fp8Scaling::tensorwise};
  if (name == "blockwise") return {.bf16 = true, .fp8 = Fp8Format::e4m3, .fp8_recipe = Fp8Scaling::blockwise};
  if (name == "mxfp8") return {.bf16 = true, .fp8 = Fp8Format::e4m3, .fp8_recipe = Fp8Scaling::mxfp8};
  if (name == "nvfp4") return {.bf16 = true, .fp4 = DType::e2m1, .fp4_recipe = Scaling::nvfp4_1x16};
  if (name == "hif8")
    detail::fail(
        "HiF8 has no type in safetensors, and no library loads it; choose another --recipe, such as "
        "blockwise");
  try {
    Recipe recipe = Recipe::named(name);
    if (recipe.low_precision()) return recipe;
  } catch (const ConfigError& error) {
    detail::fail("--recipe takes tensorwise, blockwise, mxfp8, nvfp4 or a training recipe: {}", error.what());
  }
  detail::fail("the recipe {} has no FP8 or FP4; to write bf16 or fp32 weights, use `fp8opt dequantize`",
               detail::quote(name));
}

int layer_count_option(std::int64_t count, std::string_view option) {
  require_option_in_range(option, count, 0, kMaxLayers);
  return static_cast<int>(count);
}

std::int64_t count_layers(const Model& model) {
  std::int64_t last = -1;
  for (const ModelTensor& tensor : model.tensors)
    last = std::max(last, LayerPolicy::layer_index(tensor.name).value_or(-1));
  return std::min(last, kMaxLayers) + 1;
}

bool is_named_weight(const ModelTensor& tensor) { return tensor.name.ends_with(".weight"); }

TensorFormat stored_format(const Recipe& recipe) {
  TensorFormat format = recipe.weight_format();
  if (format.scaling == Scaling::delayed) format.scaling = Scaling::tensor;  // there is no history here
  return format;
}

// In a file that follows PyTorch's naming, another matrix is a table or a cache.
Conversion choose(const LayerPolicy& policy, const ModelTensor& tensor, bool names_weights) {
  if (!tensor.dtype) return {&tensor, std::nullopt, "not a weight's format"};
  WeightChoice choice = policy.choose(tensor.name, tensor.shape);
  const bool is_table =
      names_weights && tensor.shape.size() == 2 && tensor.name.find("weight") == std::string::npos;
  if (choice.low_precision() && is_table) choice.reason = "not a layer's weight";
  if (choice.low_precision()) return {&tensor, WeightLayout{stored_format(policy.recipe)}};
  return leave_wide(tensor, policy.recipe.dtype(), choice.reason);
}

void report_quantized(const std::vector<Conversion>& conversions, Report& report) {
  double quantized_bytes = 0;
  double bytes = 0;
  for (const Conversion& conversion : conversions) {
    bytes += static_cast<double>(conversion.tensor->bytes);
    if (conversion.quantizes()) quantized_bytes += static_cast<double>(conversion.tensor->bytes);
  }
  const std::int64_t count = count_quantized(conversions);
  report.field("quantized_tensors", {count, fmt::format("{} of {}", count, conversions.size())});
  Cell share = share_cell(bytes == 0 ? 0 : quantized_bytes / bytes);
  share.text += " of the input's bytes";
  report.field("quantized_share", share);
}

std::string why_nothing_is_quantized(const std::vector<Conversion>& conversions) {
  std::map<std::string, std::int64_t> bytes_by_reason;
  for (const Conversion& conversion : conversions) {
    if (LayerPolicy::layer_index(conversion.tensor->name) && conversion.tensor->shape.size() >= 2)
      bytes_by_reason[conversion.note] += conversion.tensor->bytes;
  }
  const auto most =
      std::ranges::max_element(bytes_by_reason, {}, [](const auto& pair) { return pair.second; });
  return most == bytes_by_reason.end() ? "it has no matrices in numbered layers" : "mostly: " + most->first;
}

class QuantizeCommand final : public Command {
 public:
  Usage usage() override {
    return {
        "Write a model's weights in FP8 or FP4, and report the error of each",
        arguments_.options_with(
            {{"--recipe", &recipe_,
              "The format to write, which is required. tensorwise, blockwise and mxfp8 are FP8 with a scale "
              "for each tensor, 128x128 block or 32 values, and nvfp4 is FP4. A name from `fp8opt recipes` "
              "also keeps the layers that this recipe keeps in 16 bits.",
              true},
             {"--exclude", &excluded_,
              "Do not quantize the module with this name, such as mlp.gate. A model that brings its own code "
              "may need this for layers that are not nn.Linear."},
             {"--keep-first", &keep_first_,
              "Do not quantize this many of the first layers. Default: 0, or the recipe's number if that is "
              "larger."},
             {"--keep-last", &keep_last_, "The same for the last layers."}}),
        "It quantizes the matrices of linear layers. Embeddings, norms, biases, routers and lm_head stay as "
        "they are, and --json gives the reason for every tensor. IN may be quantized already, in any format "
        "that `fp8opt dequantize` reads. An Inf or a NaN in a matrix stops the command with status 1.\n\n"
        "From a model's folder it writes a folder that transformers loads with from_pretrained; nvfp4 also "
        "needs the package compressed-tensors. No loader is promised for a single file.\n\n"
        "So that transformers can load the folder, only linear layers inside the numbered layers are "
        "quantized. Experts are not if they are stored as one stack, or under tensorwise, and nvfp4 refuses "
        "a model whose experts are stored separately. Blocks have to be whole, so blockwise may write blocks "
        "of 64 or 32, which changes no value. transformers decodes GPT-2's and Falcon's layers and all NVFP4 "
        "weights as it loads them, so such a model is smaller only on disk. If nothing can be quantized, the "
        "exit status is 1.",
        {"fp8opt quantize model model-fp8 --recipe blockwise",
         "fp8opt quantize run/last weights.safetensors --recipe mxfp8 --keep-last 1"}};
  }

  ExitCode run(Report& report) override {
    const LayerPolicy policy = make_policy();
    const auto cpu = detail::make_cpu_device({});
    const Model model = open_model(arguments_.input, arguments_.unscaled, cpu);
    std::vector<Conversion> conversions = choose_all(policy, model);

    // Of the single files, only that of blockwise has the names that transformers reads.
    const TensorFormat format = stored_format(policy.recipe);
    const bool is_folder = arguments_.writes_folder(model);
    std::optional<LoaderPlan> plan;
    if (model.config && (is_folder || format.scaling == Scaling::block_128x128))
      plan = fit_to_transformers(*model.config, is_folder, format, policy.recipe.dtype(), conversions);
    const bool quantizes = std::ranges::any_of(conversions, &Conversion::quantizes);
    if (is_folder && !quantizes) {
      detail::fail<CheckpointError>("nothing in {} can be quantized so that transformers loads it ({})",
                                    detail::quote(arguments_.input), why_nothing_is_quantized(conversions));
    }
    const nlohmann::json quantization = plan && quantizes ? quantization_config(*plan, conversions) : nullptr;

    report_quantized(conversions, report);
    report.field("loader", plan && is_folder ? Cell(loader_name(*plan)) : Cell({}, "none"));
    convert(arguments_, model, conversions, quantization, *cpu, report);
    report.json_only("quantization_config", Cell(RawJson{quantization.dump()}, ""));
    if (!quantizes) report.notice("nothing was quantized");
    for (const std::string& notice : plan ? plan->notices : std::vector<std::string>()) report.notice(notice);
    if (model.config && !is_folder) {
      report.notice(fmt::format(
          "a single file has no config.json{}; name a folder as OUT for a model that transformers loads",
          quantization.is_null() ? "" : ", and --json gives the quantization_config that this one needs"));
    }
    return ExitCode::fine;
  }

 private:
  std::vector<Conversion> choose_all(LayerPolicy policy, const Model& model) const {
    require_exclusions_match(excluded_, model.tensors);
    policy.layers = count_layers(model);
    if (policy.layers == 0 && keep_first_ + keep_last_ > 0) {
      detail::fail(
          "--keep-first and --keep-last need numbered layers, such as layers.0, and the model has none");
    }
    const bool names_weights = std::ranges::any_of(model.tensors, is_named_weight);
    std::vector<Conversion> conversions;
    conversions.reserve(model.tensors.size());
    for (const ModelTensor& tensor : model.tensors)
      conversions.push_back(choose(policy, tensor, names_weights));
    return conversions;
  }

  LayerPolicy make_policy() const {
    LayerPolicy policy{recipe_named(recipe_)};
    policy.excluded.insert(policy.excluded.end(), excluded_.begin(), excluded_.end());
    Recipe& recipe = policy.recipe;
    recipe.first_last_layers_bf16 = true;
    recipe.num_layers_at_start_in_bf16 =
        std::max(recipe.num_layers_at_start_in_bf16, layer_count_option(keep_first_, "--keep-first"));
    recipe.num_layers_at_end_in_bf16 =
        std::max(recipe.num_layers_at_end_in_bf16, layer_count_option(keep_last_, "--keep-last"));
    return policy;
  }

  ConvertArguments arguments_;
  std::string recipe_;
  std::vector<std::string> excluded_;
  std::int64_t keep_first_ = 0;
  std::int64_t keep_last_ = 0;
};

}  // namespace

std::unique_ptr<Command> make_quantize_command() { return std::make_unique<QuantizeCommand>(); }

}  // namespace fp8opt::cli
