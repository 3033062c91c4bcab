#include "tools/cli/plan/known_families.h"

#include <algorithm>

#include "base/text.h"
#include "runtime/config/document/entry.h"

namespace fp8opt::cli {
namespace {

using detail::ConfigEntry;
using detail::Section;

// With these limits no size of a tensor overflows.
constexpr std::int64_t kMaxDimension = std::int64_t{1} << 24;
constexpr std::int64_t kMaxCount = 4096;  // of layers, heads or experts
constexpr std::int64_t kMaxHeadSize = 65536;

class Builder {
 public:
  explicit Builder(const detail::Value& document) : keys_({&document, ""}) {}

  ModelDescription build() {
    const detail::Words types{"gpt2",      "llama", "mistral",   "mixtral",     "qwen2",
                              "qwen2_moe", "qwen3", "qwen3_moe", "deepseek_v2", "deepseek_v3"};
    const bool untyped_gpt2 = !keys_["model_type"] && keys_["n_embd"];
    model_.type = untyped_gpt2 ? "gpt2" : types[keys_.required("model_type").choice(types)];
    if (is("gpt2")) {
      gpt2();
    } else {
      decoder();
    }
    model_.layers = shape_.layers;
    model_.shape = shape_;
    return std::move(model_);
  }

 private:
  bool is(std::string_view family) const { return model_.type.starts_with(family); }
  ModelShape& shape() { return shape_; }

  std::int64_t size(std::string_view key, std::int64_t limit = kMaxDimension) {
    return keys_.required(key).integer(1, limit);
  }
  std::int64_t size_or(std::string_view key, std::int64_t fallback, std::int64_t limit = kMaxDimension) {
    return keys_[key] ? size(key, limit) : fallback;
  }
  std::int64_t count_or_zero(std::string_view key, std::int64_t limit = kMaxCount) {
    return keys_[key] ? keys_[key].integer(0, limit) : 0;
  }
  bool flag_or(std::string_view key, bool fallback) { return keys_[key] ? keys_[key].flag() : fallback; }

  void add(const std::string& name, std::vector<std::int64_t> dimensions, std::int64_t copies = 1) {
    model_.weights.push_back({name, std::move(dimensions), copies});
  }

  void linear(const std::string& name, std::int64_t in, std::int64_t out, bool bias = false) {
    add(name + ".weight", {out, in});
    if (bias) add(name + ".bias", {out});
  }

  void head(bool tied_by_default) {
    if (!flag_or("tie_word_embeddings", tied_by_default))
      linear("lm_head", shape().hidden, shape().vocabulary);
  }

  std::int64_t even_head_size() {
    if (shape().hidden % shape().heads != 0) {
      detail::fail<ConfigError>("the hidden size, {}, is not a multiple of the {} heads", shape().hidden,
                                shape().heads);
    }
    return shape().hidden / shape().heads;
  }

  // GPT-2 stores its matrices as [in, out], and everything has a bias.
  void gpt2_module(const std::string& name, std::vector<std::int64_t> dimensions) {
    const std::int64_t out = dimensions.back();
    add(name + ".weight", std::move(dimensions));
    add(name + ".bias", {out});
  }

  void gpt2() {
    const std::int64_t hidden = shape().hidden = size_or("n_embd", 768);
    const std::int64_t ffn = shape().ffn = size_or("n_inner", 4 * hidden);
    shape().layers = size_or("n_layer", 12, kMaxCount);
    shape().heads = size_or("n_head", 12, kMaxCount);
    shape().head_size = even_head_size();
    shape().vocabulary = size_or("vocab_size", 50257);
    model_.context_length = size_or("n_positions", 1024);
    if (flag_or("add_cross_attention", false)) keys_["add_cross_attention"].refuse("that is not supported");

    add("transformer.wte.weight", {shape().vocabulary, hidden});
    add("transformer.wpe.weight", {model_.context_length, hidden});
    for (std::int64_t layer = 0; layer < shape().layers; ++layer) {
      const std::string prefix = fmt::format("transformer.h.{}.", layer);
      gpt2_module(prefix + "ln_1", {hidden});
      gpt2_module(prefix + "attn.c_attn", {hidden, 3 * hidden});
      gpt2_module(prefix + "attn.c_proj", {hidden, hidden});
      gpt2_module(prefix + "ln_2", {hidden});
      gpt2_module(prefix + "mlp.c_fc", {hidden, ffn});
      gpt2_module(prefix + "mlp.c_proj", {ffn, hidden});
    }
    gpt2_module("transformer.ln_f", {hidden});
    head(true);
  }

  // Llama and its descendants.
  void decoder() {
    shape().hidden = size("hidden_size");
    shape().layers = size("num_hidden_layers", kMaxCount);
    shape().heads = size("num_attention_heads", kMaxCount);
    shape().vocabulary = size("vocab_size");
    shape().ffn = size("intermediate_size");
    shape().gated = true;
    model_.context_length = size_or("max_position_embeddings", 2048, INT32_MAX);
    read_experts();

    add("model.embed_tokens.weight", {shape().vocabulary, shape().hidden});
    for (std::int64_t layer = 0; layer < shape().layers; ++layer) decoder_layer(layer);
    add("model.norm.weight", {shape().hidden});
    head(false);
  }

  void decoder_layer(std::int64_t layer) {
    const std::string prefix = fmt::format("model.layers.{}.", layer);
    add(prefix + "input_layernorm.weight", {shape().hidden});
    if (is("deepseek")) {
      latent_attention(prefix + "self_attn.");
    } else {
      attention(prefix + "self_attn.");
    }
    add(prefix + "post_attention_layernorm.weight", {shape().hidden});
    if (has_experts(layer)) {
      experts(prefix + "mlp.");
    } else {
      mlp(prefix + "mlp.", shape().ffn, is("llama") && flag_or("mlp_bias", false));
    }
  }

  void attention(const std::string& prefix) {
    const std::int64_t hidden = shape().hidden;
    const std::int64_t heads = shape().heads;
    const bool has_groups = !is("llama") || keys_["num_key_value_heads"];
    const std::int64_t groups = shape().query_groups =
        has_groups ? size("num_key_value_heads", heads) : heads;
    const std::int64_t head_size = shape().head_size = read_head_size();
    const bool bias = (is("llama") || is("qwen3")) && flag_or("attention_bias", false);
    const bool qkv_bias = bias || (is("qwen2") && flag_or("qkv_bias", true));

    linear(prefix + "q_proj", hidden, heads * head_size, qkv_bias);
    linear(prefix + "k_proj", hidden, groups * head_size, qkv_bias);
    linear(prefix + "v_proj", hidden, groups * head_size, qkv_bias);
    linear(prefix + "o_proj", heads * head_size, hidden, bias);
    if (!is("qwen3")) return;
    add(prefix + "q_norm.weight", {head_size});
    add(prefix + "k_norm.weight", {head_size});
  }

  std::int64_t read_head_size() {
    if (keys_["head_dim"]) return size("head_dim", kMaxHeadSize);
    return model_.type == "qwen3" ? 128 : even_head_size();
  }

  void latent_attention(const std::string& prefix) {
    const std::int64_t hidden = shape().hidden;
    const std::int64_t heads = shape().heads;
    const std::int64_t rope = size("qk_rope_head_dim", kMaxHeadSize);
    const std::int64_t plain = size("qk_nope_head_dim", kMaxHeadSize);
    const std::int64_t value = shape().value_head_size = size("v_head_dim", kMaxHeadSize);
    const std::int64_t query_rank = count_or_zero("q_lora_rank", kMaxDimension);
    const std::int64_t kv_rank = size("kv_lora_rank");
    const bool bias = flag_or("attention_bias", false);
    shape().head_size = plain + rope;

    shape().attention_weights = 0;
    const auto projection = [&](const char* name, std::int64_t in, std::int64_t out, bool has_bias) {
      linear(prefix + name, in, out, has_bias);
      shape().attention_weights += in * out;
    };
    if (query_rank == 0) {
      projection("q_proj", hidden, heads * (plain + rope), false);
    } else {
      projection("q_a_proj", hidden, query_rank, bias);
      add(prefix + "q_a_layernorm.weight", {query_rank});
      projection("q_b_proj", query_rank, heads * (plain + rope), false);
    }
    projection("kv_a_proj_with_mqa", hidden, kv_rank + rope, bias);
    add(prefix + "kv_a_layernorm.weight", {kv_rank});
    projection("kv_b_proj", kv_rank, heads * (plain + value), false);
    projection("o_proj", heads * value, hidden, bias);
  }

  void read_experts() {
    if (is("deepseek")) {
      shape().experts = count_or_zero("n_routed_experts");
    } else if (is("mixtral") || model_.type.ends_with("_moe")) {
      shape().experts =
          size(is("mixtral") || keys_["num_local_experts"] ? "num_local_experts" : "num_experts", kMaxCount);
    }
    if (shape().experts == 0) return;
    shape().experts_per_token = size("num_experts_per_tok", shape().experts);
    shape().expert_ffn = is("mixtral") ? shape().ffn : size("moe_intermediate_size");
    if (is("deepseek")) shape().shared_expert_ffn = count_or_zero("n_shared_experts") * shape().expert_ffn;
    if (is("qwen2")) shape().shared_expert_ffn = size("shared_expert_intermediate_size");
    if (const ConfigEntry dense = keys_["mlp_only_layers"]) {
      for (const ConfigEntry& layer : dense.list()) dense_layers_.push_back(layer.integer(0, kMaxCount));
    }
  }

  bool has_experts(std::int64_t layer) {
    if (shape().experts == 0) return false;
    if (is("deepseek"))
      return layer >= count_or_zero("first_k_dense_replace") && layer % size_or("moe_layer_freq", 1) == 0;
    const bool listed = std::find(dense_layers_.begin(), dense_layers_.end(), layer) != dense_layers_.end();
    return !listed && (layer + 1) % size_or("decoder_sparse_step", 1) == 0;
  }

  void mlp(const std::string& prefix, std::int64_t ffn, bool bias) {
    linear(prefix + "gate_proj", shape().hidden, ffn, bias);
    linear(prefix + "up_proj", shape().hidden, ffn, bias);
    linear(prefix + "down_proj", ffn, shape().hidden, bias);
  }

  void experts(const std::string& prefix) {
    const std::int64_t hidden = shape().hidden;
    ++shape().moe_layers;
    linear(prefix + "gate", hidden, shape().experts);
    add(prefix + "experts.*.gate_proj.weight", {shape().expert_ffn, hidden}, shape().experts);
    add(prefix + "experts.*.up_proj.weight", {shape().expert_ffn, hidden}, shape().experts);
    add(prefix + "experts.*.down_proj.weight", {hidden, shape().expert_ffn}, shape().experts);
    if (shape().shared_expert_ffn > 0) mlp(prefix + "shared_experts.", shape().shared_expert_ffn, false);
    if (is("qwen2")) linear(prefix + "shared_expert_gate", hidden, 1);
  }

  Section keys_;
  ModelDescription model_;
  ModelShape shape_;
  std::vector<std::int64_t> dense_layers_;
};

}  // namespace

ModelDescription describe_known_family(const detail::Value& config) { return Builder(config).build(); }

}  // namespace fp8opt::cli
