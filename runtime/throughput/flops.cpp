#include <cmath>

#include "base/text.h"
#include "fp8opt/throughput.h"

namespace fp8opt {
namespace {

void check_at_least(std::string_view name, std::int64_t value, std::int64_t low) {
  if (value < low) detail::fail("{} is {}, but must be at least {}", name, value, low);
}

void check(const ModelShape& model) {
  check_at_least("layers", model.layers, 1);
  check_at_least("hidden", model.hidden, 1);
  check_at_least("heads", model.heads, 1);
  check_at_least("vocabulary", model.vocabulary, 0);
  check_at_least("query_groups", model.query_groups, 0);
  check_at_least("head_size", model.head_size, 0);
  check_at_least("ffn", model.ffn, 0);
  check_at_least("moe_layers", model.moe_layers, 0);
  check_at_least("experts_per_token", model.experts_per_token, 1);
  check_at_least("expert_ffn", model.expert_ffn, 0);
  check_at_least("experts", model.experts, 0);
  check_at_least("shared_expert_ffn", model.shared_expert_ffn, 0);
  check_at_least("value_head_size", model.value_head_size, 0);
  check_at_least("attention_weights", model.attention_weights, 0);
  if (model.moe_layers > model.layers) {
    detail::fail("moe_layers is {}, but there are only {} layers", model.moe_layers, model.layers);
  }
  if (model.query_groups > model.heads) {
    detail::fail("query_groups is {}, but there are only {} heads", model.query_groups, model.heads);
  }
}

// Totals pass 2^64, so all arithmetic is in doubles.
double real(std::int64_t value) { return static_cast<double>(value); }
double real_or(std::int64_t value, double fallback) { return value != 0 ? real(value) : fallback; }

// Multiply-adds for one token in one layer's forward pass.
double attention_per_token(const ModelShape& model, std::int64_t sequence) {
  const double hidden = real(model.hidden);
  const double heads = real(model.heads);
  const double key_size = real_or(model.head_size, hidden / heads);
  const double key_and_value = key_size + real_or(model.value_head_size, key_size);
  const double usual_weights = hidden * (heads + real_or(model.query_groups, heads)) * key_and_value;
  return real_or(model.attention_weights, usual_weights) + heads * real(sequence) * key_and_value;
}

}  // namespace

Flops step_flops(const ModelShape& model, std::int64_t batch, std::int64_t sequence, Pass pass) {
  check(model);
  check_at_least("batch", batch, 0);
  check_at_least("sequence", sequence, 0);

  // The backward pass costs two forward ones. Recomputation repeats the layers, but not the logits.
  const double passes = pass == Pass::forward ? 1 : 3;
  const double layer_passes = pass == Pass::training_with_recomputation ? 4 : passes;
  const double tokens = real(batch) * real(sequence);
  const double per_multiply_add = 2 * layer_passes * tokens;

  const double hidden = real(model.hidden);
  const double moe_layers = real(model.moe_layers);
  const double ffn = real_or(model.ffn, 4 * hidden);
  const double routed_ffn = real(model.experts_per_token) * real_or(model.expert_ffn, ffn);
  const double per_ffn_unit = per_multiply_add * (model.gated ? 3 : 2) * hidden;

  Flops flops;
  flops.attention = per_multiply_add * real(model.layers) * attention_per_token(model, sequence);
  flops.mlp = per_ffn_unit * (real(model.layers - model.moe_layers) * ffn + moe_layers * routed_ffn);
  flops.logits = 2 * passes * tokens * hidden * real(model.vocabulary);
  flops.routers = per_multiply_add * moe_layers * hidden * real(model.experts);
  flops.shared_experts = per_ffn_unit * moe_layers * real(model.shared_expert_ffn);
  return flops;
}

void FlopCounter::add_product(std::int64_t m, std::int64_t n, std::int64_t k) {
  if (m < 0 || n < 0 || k < 0)
    detail::fail("a product of size {} x {} x {} has a negative dimension", m, n, k);
  add(2 * real(m) * real(n) * real(k));
}

void FlopCounter::add(double flops) {
  if (!std::isfinite(flops) || flops < 0)
    detail::fail("flops is {}, but must be finite and not negative", flops);
  (recomputing_ ? recomputed_flops_ : flops_) += flops;
  ++tracked_;
}

}  // namespace fp8opt
