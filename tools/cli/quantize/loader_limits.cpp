#include "tools/cli/quantize/loader_limits.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/spelling.h"
#include "base/text.h"

namespace fp8opt::cli {
namespace {

constexpr std::string_view kExperts = ".experts";

// transformers has its fastest kernels, DeepGEMM's, only for blocks of 128. So those are kept if they suit
// this much of what smaller ones do.
constexpr double kEnoughCovered = 0.9;
constexpr int kBlockSides[] = {128, 64, 32};

// Modules whose names and shapes are those of an nn.Linear.
struct Exception {
  std::string_view model_types;  // empty for all
  std::string_view modules;
};

constexpr Exception kOtherClasses[] = {
    {"gpt2 openai-gpt imagegpt decision_transformer clvp_decoder", "c_attn q_attn c_proj c_fc"},  // Conv1D
    {"falcon", "query_key_value dense dense_h_to_4h dense_4h_to_h"},  // FalconLinear
};

// The model keeps these in fp32, uses their weights or their types directly, or has no FP8 form of them.
constexpr Exception kNeededWide[] = {
    {"", "weights_proj qformer dt_proj"},
    {"t5 mt5 umt5 longt5 udop pop2piano switch_transformers", "wo"},
    {"nllb-moe", "fc2"},
    {"rwkv", "attention.output feed_forward.value"},
    {"deepseek_v4", "compressor"},
    {"nemotron_h ernie4_5_vl_moe", "experts"},
};

// These load as several modules, whose names are not in the file, and their scales are not cut with them.
constexpr Exception kCutOnLoad[] = {
    {"sarvam_moe param2moe", "query_key_value"},
    {"lara_mini", "linear_attn.in_proj"},
    {"nomic_bert jina_embeddings_v3 gte kimi_k25", "Wqkv wqkv qkv_proj up_gate_proj"},
    {"radio", "attn.qkv"},
    {"molmo2_text molmo3_text", "att_proj ff_proj"},
};

class Limits {
 public:
  Limits(const ModelConfig& config, const std::vector<Conversion>& conversions)
      : other_classes_(modules_in(kOtherClasses, config)),
        needed_wide_(modules_in(kNeededWide, config)),
        cut_on_load_(modules_in(kCutOnLoad, config)) {
    for (const Conversion& conversion : conversions) names_.insert(conversion.tensor->name);
  }

  bool has_cut_modules() const { return !cut_on_load_.empty(); }

  // Empty if the loader can at least decode it.
  std::string reason_not_to_load(const ModelTensor& tensor, TensorFormat format) const {
    const std::string& name = tensor.name;
    if (tensor.shape.size() != 2) return "transformers cannot decode a stack of matrices";
    if (!name.ends_with(".weight")) return "transformers decodes only a module's weight";
    // Only the class of a module tells a head, a table or a tied matrix from a linear layer.
    if (!LayerPolicy::layer_index(name))
      return "outside the numbered layers, where it may be an output head or an embedding";
    if (is_table(name)) return "an embedding";
    if (is_in_any(name, needed_wide_) || is_in_any(name, cut_on_load_) || is_in_fused_attention(name))
      return "transformers needs this layer unquantized";
    if (!experts_module_of(name).empty()) return reason_against_expert(name, format);
    return "";
  }

  bool is_linear(const ModelTensor& tensor) const { return !is_in_any(tensor.name, other_classes_); }

 private:
  template <std::size_t Count>
  static detail::Words modules_in(const Exception (&exceptions)[Count], const ModelConfig& config) {
    detail::Words modules;
    for (const Exception& exception : exceptions) {
      const detail::Words types = detail::split(exception.model_types, " ");
      const auto is_present = [&](std::string_view type) { return config.has_model_type(type); };
      if (types.empty() || std::ranges::any_of(types, is_present))
        std::ranges::copy(detail::split(exception.modules, " "), std::back_inserter(modules));
    }
    return modules;
  }

  static bool is_in_any(const std::string& name, const detail::Words& modules) {
    return std::ranges::any_of(modules,
                               [&](std::string_view module) { return detail::is_in_module(name, module); });
  }

  static bool is_table(const std::string& name) {
    const detail::Words parts = detail::split(name, ".");
    const std::string_view module = parts[parts.size() - 2];
    return module.find("emb") != std::string_view::npos || module.find("bias") != std::string_view::npos;
  }

  // nn.MultiheadAttention multiplies by its out_proj's weight itself.
  bool is_in_fused_attention(const std::string& name) const {
    return name.ends_with(".out_proj.weight") &&
           names_.contains(name.substr(0, name.rfind("out_proj")) + "in_proj_weight");
  }

  // The loader stacks a module's numbered experts, and their scales.
  std::string reason_against_expert(const std::string& name, TensorFormat format) const {
    const detail::Words inner =
        detail::split(std::string_view(name).substr(experts_module_of(name).size()), ".");
    const bool has_bias = names_.contains(name.substr(0, name.rfind('.')) + ".bias");
    if (inner.size() != 3 || !detail::parse_count(inner[0]) || has_bias)
      return "transformers has no quantized form of such experts";
    return detail::has_blocks(format.scaling) ? "" : "transformers needs block scales for experts";
  }

  detail::Words other_classes_;
  detail::Words needed_wide_;
  detail::Words cut_on_load_;
  std::set<std::string> names_;
};

// Empty unless the loader breaks the model whichever of its layers are quantized.
std::string reason_against_model(const ModelConfig& config, TensorFormat format,
                                 const std::vector<Conversion>& conversions) {
  if (format.dtype != DType::e2m1) {
    const bool fails = config.has_model_type("ergo") || config.has_model_type("hrm_text");
    return fails ? "transformers has no FP8 form of this kind of model" : "";
  }
  // It stacks only packed experts, and forgets their global scales. Llama 4's it rebuilds under other names.
  const auto is_numbered_expert = [](const Conversion& conversion) {
    return detail::is_in_module(conversion.tensor->name, "experts.0");
  };
  const bool fails =
      config.has_model_type("llama4_text") || std::ranges::any_of(conversions, is_numbered_expert);
  return fails ? "transformers has no NVFP4 form of a model with such experts" : "";
}

// Applies `reason_against` to what is still to be quantized.
template <class Reason>
void take_back(std::vector<Conversion>& conversions, DType wide, const Reason& reason_against) {
  for (Conversion& conversion : conversions) {
    if (!conversion.quantizes()) continue;
    std::string reason = reason_against(*conversion.tensor);
    if (!reason.empty()) conversion = leave_wide(*conversion.tensor, wide, std::move(reason));
  }
}

bool is_whole_blocks(const Shape& shape, const WeightLayout& layout) {
  if (!detail::has_blocks(layout.format.scaling)) return true;
  const detail::BlockShape block = layout.stored_block();
  return shape[0] % block.rows == 0 && shape[1] % block.cols == 0;
}

int choose_block_side(const std::vector<Conversion>& conversions, WeightLayout layout) {
  std::map<int, double> covered;
  for (const int side : kBlockSides) {
    layout.block_side = side;
    for (const Conversion& conversion : conversions) {
      const Shape& shape = conversion.tensor->shape;
      if (conversion.quantizes() && is_whole_blocks(shape, layout))
        covered[side] += static_cast<double>(shape[0] * shape[1]);
    }
  }
  const double most = covered[layout.block_side];
  return *std::ranges::find_if(kBlockSides, [&](int side) { return covered[side] >= kEnoughCovered * most; });
}

std::set<std::string> partly_wide_experts(const std::vector<Conversion>& conversions) {
  std::set<std::string> modules;
  for (const Conversion& conversion : conversions) {
    if (!conversion.quantizes()) modules.insert(experts_module_of(conversion.tensor->name));
  }
  modules.erase("");
  return modules;
}

}  // namespace

LoaderPlan fit_to_transformers(const ModelConfig& config, bool writes_config, TensorFormat format, DType wide,
                               std::vector<Conversion>& conversions) {
  const std::int64_t wanted = count_quantized(conversions);
  const Limits limits(config, conversions);
  const std::string against_model = reason_against_model(config, format, conversions);
  take_back(conversions, wide, [&](const ModelTensor& tensor) {
    return against_model.empty() ? limits.reason_not_to_load(tensor, format) : against_model;
  });

  // compressed-tensors would decode at the first call anyway, and until then breaks models that read a
  // weight.
  LoaderPlan plan{{format, /*for_transformers=*/true}};
  const auto could_stay_quantized = [&](const Conversion& conversion) {
    return conversion.quantizes() && format.dtype != DType::e2m1 && limits.is_linear(*conversion.tensor);
  };
  plan.decodes_on_load =
      limits.has_cut_modules() || (writes_config && std::ranges::none_of(conversions, could_stay_quantized));
  take_back(conversions, wide, [&](const ModelTensor& tensor) {
    return plan.decodes_on_load || limits.is_linear(tensor)
               ? ""
               : "not an nn.Linear, so transformers would drop its scales on a GPU";
  });

  plan.layout.block_side = choose_block_side(conversions, plan.layout);
  take_back(conversions, wide, [&](const ModelTensor& tensor) -> std::string {
    if (is_whole_blocks(tensor.shape, plan.layout)) return "";
    const detail::BlockShape block = plan.layout.stored_block();
    return fmt::format("transformers decodes only whole blocks, here of {}x{}", block.rows, block.cols);
  });
  const std::set<std::string> partly_wide = partly_wide_experts(conversions);
  take_back(conversions, wide, [&](const ModelTensor& tensor) {
    return partly_wide.contains(experts_module_of(tensor.name))
               ? "transformers quantizes all of a layer's experts or none"
               : "";
  });
  for (Conversion& conversion : conversions) {
    if (conversion.quantizes()) conversion.layout = plan.layout;
  }

  if (const std::int64_t taken_back = wanted - count_quantized(conversions); taken_back != 0) {
    plan.notices.push_back(
        fmt::format("{} of the {} matrices that the recipe would quantize stay unquantized, so that "
                    "transformers loads the model",
                    taken_back, wanted));
  }
  if (plan.layout.block_side != kBlockSides[0]) {
    plan.notices.push_back(
        fmt::format("weight_block_size is [{0}, {0}], since the matrices are not whole blocks of 128",
                    plan.layout.block_side));
  }
  if (plan.decodes_on_load) {
    plan.notices.push_back(fmt::format(
        "transformers cannot compute with {}, so config.json tells it to decode them as it loads; "
        "the model is smaller on disk, but not in memory",
        format.dtype == DType::e2m1 ? "NVFP4 weights" : "these layers in FP8"));
  }
  return plan;
}

std::string experts_module_of(const std::string& name) {
  const std::size_t start = name.find(std::string(kExperts) + ".");
  return start == std::string::npos ? "" : name.substr(0, start + kExperts.size());
}

}  // namespace fp8opt::cli
