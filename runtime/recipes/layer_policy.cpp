#include "base/spelling.h"
#include "base/text.h"
#include "fp8opt/recipe.h"

namespace fp8opt {
namespace {

using detail::Words;

// Tensor cores take low-precision matrices only in multiples of this.
constexpr std::int64_t kAlignment = 16;

Words parts_of(const std::string& name) { return detail::split(name, "./"); }

const std::string* find_module(const std::string& name, const std::vector<std::string>& modules) {
  for (const std::string& module : modules) {
    if (detail::is_in_module(name, module)) return &module;
  }
  return nullptr;
}

// The biases of a stack of experts have two dimensions, so the shape alone does not tell.
bool is_norm_or_bias(const Words& parts) {
  if (parts.empty()) return false;
  const bool has_module = parts.back() == "weight" && parts.size() > 1;
  const std::string_view last = parts[parts.size() - (has_module ? 2 : 1)];
  return last.ends_with("bias") || last.ends_with("norm");
}

std::string kept_layer_reason(const LayerPolicy& policy, const std::string& name) {
  const Recipe& recipe = policy.recipe;
  const std::optional<std::int64_t> layer = LayerPolicy::layer_index(name);
  if (!recipe.first_last_layers_bf16 || !layer) return "";
  if (recipe.num_layers_at_end_in_bf16 > 0 && policy.layers <= 0) {
    detail::fail(
        "LayerPolicy::layers is {}, but the recipe keeps the last layers in 16 bits and needs their number",
        policy.layers);
  }
  if (*layer < recipe.num_layers_at_start_in_bf16) return "the recipe keeps the first layers";
  const bool at_end =
      recipe.num_layers_at_end_in_bf16 > 0 && *layer >= policy.layers - recipe.num_layers_at_end_in_bf16;
  return at_end ? "the recipe keeps the last layers" : "";
}

std::string reason_to_stay(const LayerPolicy& policy, const std::string& name,
                           const std::vector<std::int64_t>& shape) {
  if (!policy.recipe.low_precision()) return "the recipe has no FP8 or FP4";
  const Words parts = parts_of(name);
  if (shape.size() < 2 || is_norm_or_bias(parts)) return "a norm, a bias or another vector";
  if (find_module(name, policy.embeddings) != nullptr) return "an embedding";
  if (const std::string* module = find_module(name, policy.excluded)) {
    return fmt::format("{} is excluded", detail::printable(*module));
  }
  if (shape.size() > 3) return "not a matrix or a stack of matrices";
  if (shape[shape.size() - 2] % kAlignment != 0 || shape.back() % kAlignment != 0) {
    return fmt::format("a dimension is not a multiple of {}", kAlignment);
  }
  return kept_layer_reason(policy, name);
}

}  // namespace

std::vector<std::string> LayerPolicy::default_embeddings() {
  const Words names = detail::split(
      "wte wpe embed embed_in embed_out embed_tokens embed_positions embedding embeddings tok_emb pos_emb "
      "tok_embeddings word_embeddings token_embedding position_embedding position_embeddings shared.weight",
      " ");
  return {names.begin(), names.end()};
}

std::optional<std::int64_t> LayerPolicy::layer_index(const std::string& name) {
  const Words parts = parts_of(name);
  const Words containers{"layers", "layer", "blocks", "block", "h", "transformer_blocks"};
  for (std::size_t i = 1; i < parts.size(); ++i) {
    if (!detail::contains(containers, parts[i - 1])) continue;
    const std::optional<std::int64_t> index = detail::parse_number<std::int64_t>(parts[i]);
    if (index >= 0) return index;
  }
  return std::nullopt;
}

WeightChoice LayerPolicy::choose(const std::string& name, const std::vector<std::int64_t>& shape) const {
  const TensorFormat wide{recipe.dtype()};
  WeightChoice choice{wide, wide, reason_to_stay(*this, name, shape)};
  if (!choice.low_precision()) return choice;
  choice.product = recipe.weight_format();
  if (recipe.fp8_param_gather) choice.stored = choice.product;
  return choice;
}

}  // namespace fp8opt
