// Precision recipes under Megatron-Bridge's names, and the policy that says which weights they apply to.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fp8opt/detail/macros.h"
#include "fp8opt/tensor.h"

namespace fp8opt {

struct TensorFormat {
  DType dtype = DType::f32;
  Scaling scaling = Scaling::tensor_pow2;  // of 8-bit and 4-bit types; wider ones take no scale
};

enum class Fp8Format : std::uint8_t {
  e4m3,
  hybrid,  // E4M3 forward, E5M2 backward
  hif8,
};

enum class Fp8Scaling : std::uint8_t {
  tensorwise,
  delayed,
  blockwise,
  mxfp8,
  power_of_two,  // for each tensor, as in MS-AMP
};

// The fields are Megatron-Bridge's, with its defaults. `Recipe{}` is plain fp32.
struct FP8OPT_API Recipe {
  std::string name;

  bool fp32 = false;
  bool fp16 = false;
  bool bf16 = false;
  std::optional<DType> params_dtype{};
  bool grad_reduce_in_fp32 = true;

  std::optional<Fp8Format> fp8{};
  Fp8Scaling fp8_recipe = Fp8Scaling::tensorwise;
  std::optional<DType> fp4{};                 // e2m1
  Scaling fp4_recipe = Scaling::nvfp4_16x16;  // of the weights
  int fp8_margin = 0;
  int fp8_amax_history_len = 1;
  bool fp8_amax_most_recent = true;  // fp8_amax_compute_algo is "most_recent", not "max"
  bool fp8_wgrad = true;             // the weight-gradient product runs in low precision
  bool fp8_param_gather = false;     // the FP8 weight is the only working copy, and what ranks all-gather
  bool reuse_grad_buf_for_mxfp8_param_ag = false;

  bool first_last_layers_bf16 = false;
  int num_layers_at_start_in_bf16 = 0;
  int num_layers_at_end_in_bf16 = 0;

  std::optional<double> loss_scale{};  // unset is dynamic under fp16, and 1 otherwise
  double initial_loss_scale = 0x1p32;
  double min_loss_scale = 1;
  std::int64_t loss_scale_window = 1000;
  int hysteresis = 2;

  // These concern the model. The loop may read them; the library does not act on them.
  bool autocast_enabled = false;
  std::optional<DType> autocast_dtype{};
  std::optional<DType> pipeline_dtype{};
  bool fp8_dot_product_attention = false;
  bool fp8_multi_head_attention = false;

  // Megatron-Bridge's 13.
  static std::vector<Recipe> built_in();
  // Hyphens count as underscores, and `own` is searched first. An unknown name is a ConfigError.
  static Recipe named(const std::string& name, const std::vector<Recipe>& own = {});
  // The recipe for a GPU, where 89 is compute capability 8.9. That is fp16 below 8.0, bf16 up to 8.7, FP8
  // with a scale for each tensor on 8.9 and from 12.0, blockwise E4M3 on 9.0, and MXFP8 from 10.0. FP4 on a
  // GPU before 10.0 is a ConfigError.
  static Recipe for_compute_capability(int compute_capability, bool want_fp4 = false);

  // Throws ConfigError if a field is out of range or contradicts another.
  void validate() const;

  bool low_precision() const { return fp8.has_value() || fp4.has_value(); }
  // Of everything that is not low-precision: f32, f16 or bf16.
  DType dtype() const;

  // The operands of a low-precision layer's products.
  TensorFormat weight_format() const;
  TensorFormat activation_format() const;
  TensorFormat gradient_format() const;

  // An expert's group of tokens is padded to a multiple of this.
  int token_alignment() const;
};

struct WeightChoice {
  TensorFormat stored;   // allocate this, and give it to FP8Optimizer
  TensorFormat product;  // the products take this; without fp8_param_gather the loop casts `stored` to it
  std::string reason;    // why it is not low-precision; empty if it is

  bool low_precision() const { return reason.empty(); }
};

// Decides, by name and shape, which of a model's weights a recipe makes low-precision. That is every matrix,
// or stack of matrices, except:
// - a norm's gain or a bias, even one stacked over heads, experts or layers, such as `q_norm` or llm.c's
//   `ln1w`;
// - a router of experts, such as `router` or `gate`. A `gate` inside an expert is a gated MLP's matrix, and
//   so is one that has more than 1024 rows and at most 12 rows for each column;
// - an embedding, or a part of an excluded module;
// - one whose last two dimensions are not both multiples of 16;
// - one in a layer that the recipe keeps in 16 bits.
struct FP8OPT_API LayerPolicy {
  Recipe recipe;
  std::int64_t layers = 0;  // in the whole model; needed where the recipe keeps the last ones in 16 bits

  // Each is compared with every part of a name, between dots or slashes.
  std::vector<std::string> excluded{"lm_head", "lc_proj", "output_layer", "output.weight"};
  std::vector<std::string> embeddings = default_embeddings();

  // A shape of three dimensions is a stack of matrices. Ask once for a tied weight, by its first name.
  WeightChoice choose(const std::string& name, const std::vector<std::int64_t>& shape) const;

  // The number that follows "layers", "layer", "blocks", "block", "h" or "transformer_blocks" in the name.
  static std::optional<std::int64_t> layer_index(const std::string& name);
  // "wte", "wpe", "embed_tokens", "word_embeddings" and the like.
  static std::vector<std::string> default_embeddings();
};

}  // namespace fp8opt
