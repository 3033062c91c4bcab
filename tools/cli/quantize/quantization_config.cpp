#include "tools/cli/quantize/quantization_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

namespace fp8opt::cli {
namespace {

using Json = nlohmann::json;

// Heads that are tied, or new, are in no file. They have no number in their names.
constexpr const char* kUnnumberedModules = R"((?!.*\.\d+(\.|$)).*)";
// A file may have another name for them.
constexpr const char* kAllExperts = R"(.*\.experts)";

struct Modules {
  std::set<std::string> quantized;
  std::set<std::string> wide{"lm_head"};
  bool has_stacks = false;
  bool has_quantized_experts = false;

  explicit Modules(const std::vector<Conversion>& conversions) {
    for (const Conversion& conversion : conversions) {
      const ModelTensor& tensor = *conversion.tensor;
      const std::string experts = experts_module_of(tensor.name);
      const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
      has_stacks |= tensor.shape.size() == 3;
      if (conversion.quantizes()) {
        quantized.insert(module);
        has_quantized_experts |= !experts.empty();
      } else if (!experts.empty()) {
        wide.insert(experts);
      } else if (tensor.shape.size() == 2 && tensor.name.ends_with(".weight")) {
        wide.insert(module);
      }
    }
  }

  // A loader also takes a name for the start or the end of longer ones.
  bool reaches_quantized(const std::string& name) const {
    return std::ranges::any_of(quantized, [&](const std::string& module) {
      return module.ends_with(name) || module.starts_with(name + ".");
    });
  }
};

std::string as_pattern(const std::string& name, std::string_view special) {
  std::string pattern;
  for (const char character : name) {
    if (special.find(character) != std::string_view::npos) pattern += '\\';
    pattern += character;
  }
  return pattern;
}

// transformers reads each name as a regular expression. Dots stay bare, since it also renames modules.
constexpr std::string_view kSpecialButDots = R"(\^$*+?()[]{}|)";

Json fp8_config(const LoaderPlan& plan, const Modules& modules) {
  std::vector<std::string> skipped;
  skipped.reserve(modules.wide.size() + 2);
  for (const std::string& name : modules.wide)
    skipped.push_back(as_pattern(name, kSpecialButDots) + (modules.reaches_quantized(name) ? "$" : ""));
  skipped.emplace_back(kUnnumberedModules);
  if (modules.has_stacks && !modules.has_quantized_experts) skipped.emplace_back(kAllExperts);

  const Scaling scaling = plan.layout.format.scaling;
  Json config{{"quant_method", "fp8"},
              {"fmt", "e4m3"},
              {"activation_scheme", "dynamic"},
              {"weight_block_size", nullptr},
              {"modules_to_not_convert", skipped}};
  const detail::BlockShape block = plan.layout.stored_block();
  if (detail::has_blocks(scaling)) config["weight_block_size"] = {block.rows, block.cols};
  if (scaling == Scaling::mxfp8) config["scale_fmt"] = "ue8m0";
  return config;
}

// Only the weights are quantized, since the activations' scales would need calibration.
Json nvfp4_config(const Modules& modules) {
  std::vector<std::string> skipped;
  for (const std::string& name : modules.wide) {
    // A file may lack the prefix that the model's class gives to its modules.
    const std::string pattern = as_pattern(name, std::string(kSpecialButDots) + ".");
    skipped.push_back(modules.reaches_quantized(name) ? name : R"(re:(.*\.)?)" + pattern + R"((\.|$))");
  }
  skipped.push_back(std::string("re:") + kUnnumberedModules);
  const Json weights{
      {"num_bits", 4},     {"type", "float"},  {"strategy", "tensor_group"},          {"group_size", 16},
      {"symmetric", true}, {"dynamic", false}, {"scale_dtype", "torch.float8_e4m3fn"}};
  return {{"quant_method", "compressed-tensors"},
          {"format", "nvfp4-pack-quantized"},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", {{"targets", Json::array({"Linear"})}, {"weights", weights}}}}},
          {"ignore", skipped}};
}

}  // namespace

Json quantization_config(const LoaderPlan& plan, const std::vector<Conversion>& conversions) {
  const Modules modules(conversions);
  Json config = plan.layout.format.dtype == DType::e2m1 ? nvfp4_config(modules) : fp8_config(plan, modules);
  if (plan.decodes_on_load) config["dequantize"] = true;
  return config;
}

std::string_view loader_name(const LoaderPlan& plan) {
  return plan.layout.format.dtype == DType::e2m1 ? "transformers with compressed-tensors" : "transformers";
}

}  // namespace fp8opt::cli
