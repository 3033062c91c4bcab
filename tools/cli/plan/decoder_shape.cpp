#include "tools/cli/plan/decoder_shape.h"

#include <algorithm>
#include <map>
#include <stdexcept>

#include "base/text.h"
#include "fp8opt/recipe.h"

namespace fp8opt::cli {
namespace {

using detail::Words;

struct UnknownShape : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Args>
void require_for_flops(bool holds, fmt::format_string<Args...> otherwise, Args&&... args) {
  if (!holds) detail::fail<UnknownShape>(otherwise, std::forward<Args>(args)...);
}

bool has_part(const Words& parts, std::string_view wanted) {
  const Words candidates = detail::split(wanted, " ");
  return std::ranges::find_first_of(parts, candidates) != parts.end();
}

bool mentions(std::string_view name, std::string_view words) {
  return std::ranges::any_of(detail::split(words, " "), [&](std::string_view word) {
    return name.find(word) != std::string_view::npos;
  });
}

// One layer's weights by the work that they do.
struct LayerWeights {
  std::int64_t attention = 0;
  std::int64_t queries = 0;  // if they have a matrix of their own
  std::int64_t attention_output = 0;
  std::int64_t mlp = 0;  // for every token
  std::int64_t router = 0;
  std::int64_t routed = 0;  // of all experts
  std::int64_t experts = 0;

  bool operator==(const LayerWeights&) const = default;
};

class DecoderReader {
 public:
  DecoderReader(const ModelDescription& model, const ModelKeys& keys) : keys_(keys) {
    read_config();
    for (const WeightDescription& weight : model.weights) add(weight);
    require_for_flops(has_embedding_ && std::ssize(layers_) == shape_.layers,
                      "the weights are not those of the config's layers and vocabulary");
    read_attention();
    read_mlps();
  }

  const ModelShape& shape() const { return shape_; }
  bool has_towers() const { return has_towers_; }

 private:
  std::int64_t required(const Words& names) const {
    const std::int64_t count = keys_.count(names);
    require_for_flops(count != 0, "no config.json gives {}", names.front());
    return count;
  }

  void read_config() {
    shape_.layers = keys_.layers();
    require_for_flops(shape_.layers != 0, "no config.json gives num_hidden_layers");
    shape_.hidden = required({"hidden_size", "n_embd", "d_model"});
    if (const detail::Value* classes = keys_.find("architectures")) {
      require_for_flops(mentions(detail::json_text(*classes), "CausalLM LMHead ConditionalGeneration"),
                        "it is not a model that generates text");
    }
    require_for_flops(!keys_.is_true("is_encoder_decoder"), "it has an encoder");
    for (const detail::Value& setting : keys_.of_text().items) {
      require_for_flops(!mentions(setting.key, "loop recurren cycles ut_steps"),
                        "{} may make its layers run more than once", detail::quote(setting.key));
      if (setting.key != "layer_types") continue;
      for (const detail::Value& type : setting.items) {
        require_for_flops(
            detail::contains({"full_attention", "sliding_attention", "chunked_attention"}, type.text),
            "it has layers of type {}", detail::excerpt(type.text));
      }
    }
  }

  static void require_known(bool is_known, const WeightDescription& weight) {
    require_for_flops(is_known, "the work of {} is not known", detail::quote(weight.name));
  }

  void add(const WeightDescription& weight) {
    if (mentions(weight.name, "vision visual audio multi_modal")) {
      has_towers_ = true;
      return;
    }
    const std::string name = detail::lower_case(weight.name);
    if (name.ends_with("bias") || (mentions(name, "norm ln_") && weight.shape.size() <= 1)) return;
    const Words parts = detail::split(name, ".");
    const std::optional<std::int64_t> layer = LayerPolicy::layer_index(name);
    if (!layer) return add_outside_layers(weight, parts);
    if (has_part(parts, "self_attn attn attention self_attention"))
      return add_attention(weight, parts, layers_[*layer]);
    if (weight.shape.size() <= 1) return;
    require_known(has_part(parts, "mlp feed_forward ffn block_sparse_moe shared_mlp fc1 fc2"), weight);
    add_mlp(weight, parts, layers_[*layer]);
  }

  void add_outside_layers(const WeightDescription& weight, const Words& parts) {
    if (weight.shape.size() <= 1 || has_part(parts, "wpe embed_positions")) return;
    const bool is_embedding = has_part(parts, "embed_tokens embed_in wte word_embeddings tok_embeddings");
    require_known(is_embedding || has_part(parts, "lm_head embed_out output"), weight);
    require_known(weight.shape.size() == 2 && weight.shape[1] == shape_.hidden &&
                      (shape_.vocabulary == 0 || shape_.vocabulary == weight.shape[0]),
                  weight);
    shape_.vocabulary = weight.shape[0];
    has_embedding_ |= is_embedding;
  }

  static void add_attention(const WeightDescription& weight, const Words& parts, LayerWeights& layer) {
    if (has_part(parts, "sinks q_norm k_norm")) return;
    const bool is_output = has_part(parts, "o_proj out_proj c_proj dense wo");
    const bool is_queries = has_part(parts, "q_proj q_b_proj wq");
    const bool is_input = has_part(
        parts,
        "k_proj v_proj wk wv qkv_proj c_attn query_key_value wqkv q_a_proj kv_a_proj_with_mqa kv_b_proj");
    require_known(
        weight.shape.size() == 2 && (is_output || is_queries || is_input) && !mentions(weight.name, "lora"),
        weight);
    layer.attention += weight.size();
    if (is_queries) layer.queries = weight.shape[0];
    if (is_output) layer.attention_output += weight.size();
  }

  void add_mlp(const WeightDescription& weight, const Words& parts, LayerWeights& layer) const {
    require_known(std::ranges::count(weight.shape, shape_.hidden) != 0, weight);
    const auto experts = std::ranges::find(parts, "experts");
    if (experts == parts.end()) {
      require_known(weight.shape.size() == 2 && !mentions(weight.name, "embed"), weight);
      (has_part(parts, "gate router shared_expert_gate") ? layer.router : layer.mlp) += weight.size();
      return;
    }
    const auto number = experts + 1 == parts.end() ? std::nullopt : detail::parse_count(experts[1]);
    require_known(weight.shape.size() == (number ? 2 : 3) && number < INT32_MAX, weight);
    layer.experts = std::max(layer.experts, number ? *number + 1 : weight.shape[0]);
    layer.routed += weight.size();
  }

  // Only the heads' total width counts, so they stand as one head.
  void read_attention() {
    const LayerWeights& first = layers_.begin()->second;
    for (const auto& [index, layer] : layers_) {
      require_for_flops(layer.attention_output >= shape_.hidden && layer.attention == first.attention,
                        "layer {} has no attention like the others'", index);
    }
    shape_.heads = 1;
    shape_.attention_weights = first.attention;
    shape_.value_head_size = first.attention_output / shape_.hidden;
    shape_.head_size = first.queries != 0 ? first.queries : shape_.value_head_size;
    require_for_flops(shape_.head_size == shape_.value_head_size || keys_.count({"v_head_dim"}) != 0,
                      "its queries are not as wide as its heads");
  }

  void read_mlps() {
    std::optional<LayerWeights> dense;
    std::optional<LayerWeights> sparse;
    for (const auto& [index, layer] : layers_) {
      std::optional<LayerWeights>& kind = layer.experts == 0 ? dense : sparse;
      require_for_flops(kind.value_or(layer) == layer, "layer {} has no MLP like the others'", index);
      kind = layer;
      shape_.moe_layers += layer.experts == 0 ? 0 : 1;
    }
    const std::int64_t mlp = dense ? dense->mlp + dense->router : 0;
    const std::int64_t expert = sparse ? sparse->routed / sparse->experts : 0;
    const std::int64_t shared = sparse ? sparse->mlp : 0;
    // The formula takes these as so many matrices of one width, and any such split gives the same sum.
    const std::int64_t common = std::gcd(mlp, std::gcd(expert, shared));
    shape_.gated = common % (3 * shape_.hidden) == 0;
    const std::int64_t unit = (shape_.gated ? 3 : 2) * shape_.hidden;
    require_for_flops(common % unit == 0 && (!dense || mlp != 0) && (!sparse || expert != 0),
                      "its MLPs are of no known form");
    shape_.ffn = mlp / unit;
    if (!sparse) return;
    shape_.expert_ffn = expert / unit;
    shape_.shared_expert_ffn = shared / unit;
    shape_.experts = sparse->router / shape_.hidden;
    shape_.experts_per_token = required({"num_experts_per_tok", "experts_per_token", "moe_k"});
    require_for_flops(shape_.experts_per_token <= sparse->experts, "it has fewer experts than a token takes");
  }

  const ModelKeys& keys_;
  ModelShape shape_;
  std::map<std::int64_t, LayerWeights> layers_;
  bool has_embedding_ = false;
  bool has_towers_ = false;
};

}  // namespace

void find_decoder_shape(ModelDescription& model, const ModelKeys& keys) {
  try {
    const DecoderReader reader(model, keys);
    model.shape = reader.shape();
    if (reader.has_towers())
      model.notices.emplace_back("the FLOPs are those of text, without images or sound");
    if (keys.count({"sliding_window", "attention_chunk_size"}) != 0)
      model.notices.emplace_back(
          "the FLOPs count attention over the whole sequence, even where a window limits it");
  } catch (const UnknownShape& reason) {
    model.why_no_shape = reason.what();
  }
}

}  // namespace fp8opt::cli
