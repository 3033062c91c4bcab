#include <algorithm>

#include "base/spelling.h"
#include "base/text.h"
#include "fp8opt/recipe.h"

namespace fp8opt {
namespace {

using detail::Words;

// Tensor cores take low-precision matrices only in multiples of this.
constexpr std::int64_t kAlignment = 16;

// Generous bounds, for names that can mean two things.
constexpr std::int64_t kMostStackedGains = 256;
constexpr std::int64_t kMostExperts = 1024;
constexpr std::int64_t kWidestMlp = 12;  // times its input

Words parts_of(const std::string& name) { return detail::split(name, "./"); }

const std::string* find_module(const std::string& name, const std::vector<std::string>& modules) {
  for (const std::string& module : modules) {
    if (detail::is_in_module(name, module)) return &module;
  }
  return nullptr;
}

// "norm", "ln" and llm.c's "lnfw", with any number: "layernorm2", "ln1", "ln1w".
bool is_word_for_norm(std::string_view word) {
  std::string letters(word);
  std::erase_if(letters, [](char each) { return each >= '0' && each <= '9'; });
  return letters.ends_with("norm") || letters.ends_with("norms") ||
         detail::contains({"ln", "lnw", "lnb", "lnf", "lnfw", "lnfb"}, letters);
}

// Stacked over experts, heads or layers they have two dimensions, so the shape alone does not tell.
bool is_norm_or_bias(Words parts, std::int64_t rows) {
  const Words attributes{"weight", "w", "gain", "g", "gamma", "beta", "b", "scale"};
  if (parts.size() > 1 && detail::contains(attributes, parts.back())) parts.pop_back();
  if (parts.empty()) return false;
  const std::string last = detail::lower_case(parts.back());
  if (last.ends_with("bias") || last.ends_with("norm")) return true;
  if (detail::contains({"qkvb", "attprojb", "fcb", "fcprojb"}, last)) return true;  // llm.c's biases
  // A name that only mentions a norm may be a product's, as Transformer Engine's layernorm_qkv is.
  return rows <= kMostStackedGains && std::ranges::any_of(detail::split(last, "_"), is_word_for_norm);
}

// A rounded router sends tokens to other experts, and is too small to save anything.
bool is_router(const Words& parts, std::int64_t rows, std::int64_t cols) {
  // "gate" also names a gated MLP's matrix. That has more rows than a router has experts, and is not as
  // narrow as a router that is stored transposed.
  bool may_be_mlp = rows > kMostExperts && rows / kWidestMlp <= cols;
  for (const std::string_view part : parts) {
    if (detail::contains(detail::split(part, "_"), "router")) return true;
    if (detail::contains({"shared_expert_gate", "moe_gate", "ffn_gate_inp"}, part)) return true;
    if (part == "gate" && !may_be_mlp) return true;
    may_be_mlp |= part.find("expert") != std::string_view::npos;
  }
  return false;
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
  if (shape.size() < 2 || is_norm_or_bias(parts, shape[shape.size() - 2]))
    return "a norm, a bias or another vector";
  if (find_module(name, policy.embeddings) != nullptr) return "an embedding";
  if (const std::string* module = find_module(name, policy.excluded)) {
    return fmt::format("{} is excluded", detail::printable(*module));
  }
  if (is_router(parts, shape[shape.size() - 2], shape.back())) return "a router";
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
      "tok_embeddings word_embeddings token_embedding position_embedding position_embeddings shared.weight "
      "embed_tokens_per_layer word_embedding positions_embed",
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
