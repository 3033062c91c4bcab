#include "fp8opt/recipe.h"

#include <algorithm>
#include <climits>

#include "base/require.h"
#include "base/spelling.h"
#include "fp8opt/config.h"
#include "fp8opt/detail/tensor/format.h"
#include "runtime/recipes/names.h"

namespace fp8opt {
namespace {

using detail::name_of;
using detail::require;

Recipe mixed(DType dtype, std::string_view middle = "") {
  Recipe recipe;
  recipe.fp16 = dtype == DType::f16;
  recipe.bf16 = dtype == DType::bf16;
  recipe.name = fmt::format("{}{}_mixed", recipe.fp16 ? "fp16" : "bf16", middle);
  recipe.params_dtype = dtype;
  recipe.pipeline_dtype = dtype;
  recipe.grad_reduce_in_fp32 = recipe.bf16;
  return recipe;
}

Recipe delayed_scaling(DType dtype) {
  Recipe recipe = mixed(dtype, "_with_fp8_delayed_scaling");
  recipe.fp8 = Fp8Format::hybrid;
  recipe.fp8_recipe = Fp8Scaling::delayed;
  recipe.fp8_amax_history_len = 1024;
  recipe.fp8_amax_most_recent = false;
  recipe.fp8_param_gather = true;
  return recipe;
}

Recipe current_scaling(DType dtype, std::string_view prefix = "", int kept_layers = 1,
                       Fp8Scaling scaling = Fp8Scaling::tensorwise) {
  Recipe recipe = mixed(dtype, "_with_fp8_current_scaling");
  recipe.name.insert(0, prefix);
  recipe.fp8 = Fp8Format::hybrid;
  recipe.fp8_recipe = scaling;
  recipe.first_last_layers_bf16 = true;
  recipe.num_layers_at_start_in_bf16 = kept_layers;
  recipe.num_layers_at_end_in_bf16 = kept_layers;
  recipe.fp8_param_gather = true;
  return recipe;
}

Recipe subchannel_scaling(DType dtype) {
  Recipe recipe = mixed(dtype, "_with_fp8_subchannel_scaling");
  recipe.fp8 = Fp8Format::hybrid;
  recipe.fp8_recipe = Fp8Scaling::blockwise;
  return recipe;
}

Recipe mxfp8(DType dtype) {
  Recipe recipe = mixed(dtype, "_with_mxfp8");
  recipe.fp8 = Fp8Format::e4m3;
  recipe.fp8_recipe = Fp8Scaling::mxfp8;
  recipe.fp8_param_gather = true;
  recipe.reuse_grad_buf_for_mxfp8_param_ag = true;
  return recipe;
}

Recipe nvfp4() {
  Recipe recipe = mixed(DType::bf16, "_with_nvfp4");
  recipe.fp4 = DType::e2m1;
  return recipe;
}

std::string canonical(std::string_view name) {
  std::string result = detail::lower_case(name);
  std::replace(result.begin(), result.end(), '-', '_');
  return result;
}

void check_wide(std::string_view setting, std::optional<DType> dtype) {
  if (!dtype) return;
  const bool wide = dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
  require(wide, setting, name_of(*dtype), "f32, f16 or bf16");
}

void check_wide_types(const Recipe& recipe) {
  require(!(recipe.fp16 && recipe.bf16), "recipe.fp16", true, "false when bf16 is true");
  require(!(recipe.fp32 && (recipe.fp16 || recipe.bf16)), "recipe.fp32", true, "false with fp16 or bf16");
  check_wide("recipe.params_dtype", recipe.params_dtype);
  check_wide("recipe.autocast_dtype", recipe.autocast_dtype);
  check_wide("recipe.pipeline_dtype", recipe.pipeline_dtype);
  const DType dtype = recipe.dtype();
  require(!recipe.fp16 || dtype != DType::bf16, "recipe.params_dtype", "bf16", "f16 or f32 under fp16");
  require(!recipe.bf16 || dtype != DType::f16, "recipe.params_dtype", "f16", "bf16 or f32 under bf16");
  require(!recipe.fp32 || dtype == DType::f32, "recipe.params_dtype", name_of(dtype), "f32 under fp32");
}

void check_narrow_types(const Recipe& recipe) {
  const std::string_view scaling = detail::kFp8ScalingNames.name(recipe.fp8_recipe);
  require(scaling != "invalid", "recipe.fp8_recipe", scaling, "an Fp8Scaling");
  require(recipe.fp4_recipe == Scaling::nvfp4_16x16 || recipe.fp4_recipe == Scaling::nvfp4_1x16,
          "recipe.fp4_recipe", name_of(recipe.fp4_recipe), "nvfp4_16x16 or nvfp4_1x16");
  if (recipe.fp4) {
    require(recipe.fp4 == DType::e2m1, "recipe.fp4", name_of(*recipe.fp4), "e2m1");
    require(!recipe.fp8, "recipe.fp4", "e2m1", "unset when fp8 is set");
  }
  if (!recipe.fp8) return;
  const std::string_view format = detail::kFp8FormatNames.name(*recipe.fp8);
  require(format != "invalid", "recipe.fp8", format, "an Fp8Format");
  if (recipe.fp8 == Fp8Format::hif8) {
    require(recipe.fp8_recipe == Fp8Scaling::tensorwise, "recipe.fp8_recipe", scaling, "tensorwise for hif8");
  }
  if (recipe.fp8_recipe == Fp8Scaling::mxfp8 && recipe.fp8_param_gather) {
    require(recipe.reuse_grad_buf_for_mxfp8_param_ag, "recipe.reuse_grad_buf_for_mxfp8_param_ag", false,
            "true for mxfp8 with fp8_param_gather");
  }
}

void check_ranges(const Recipe& recipe) {
  using detail::require_between;
  require_between("recipe.fp8_margin", recipe.fp8_margin, 0, detail::kMaxDelayedMargin);
  require_between("recipe.fp8_amax_history_len", recipe.fp8_amax_history_len, 1, detail::kMaxDelayedHistory);
  require_between("recipe.num_layers_at_start_in_bf16", recipe.num_layers_at_start_in_bf16, 0, INT_MAX);
  require_between("recipe.num_layers_at_end_in_bf16", recipe.num_layers_at_end_in_bf16, 0, INT_MAX);
  if (recipe.loss_scale) detail::require_positive("recipe.loss_scale", *recipe.loss_scale);
  detail::require_positive("recipe.initial_loss_scale", recipe.initial_loss_scale);
  detail::require_positive("recipe.min_loss_scale", recipe.min_loss_scale);
  require(recipe.min_loss_scale <= recipe.initial_loss_scale, "recipe.min_loss_scale", recipe.min_loss_scale,
          "at most initial_loss_scale");
  detail::require_steps("recipe.loss_scale_window", recipe.loss_scale_window, 1);
  require(recipe.hysteresis >= 1, "recipe.hysteresis", recipe.hysteresis, "at least 1");
}

Scaling activation_scaling(Fp8Scaling scaling) {
  switch (scaling) {
    case Fp8Scaling::tensorwise: return Scaling::tensor;
    case Fp8Scaling::delayed: return Scaling::delayed;
    case Fp8Scaling::blockwise: return Scaling::block_1x128;
    case Fp8Scaling::mxfp8: return Scaling::mxfp8;
    default: return Scaling::tensor_pow2;
  }
}

}  // namespace

std::vector<Recipe> Recipe::built_in() {
  return {mixed(DType::bf16),
          mixed(DType::f16),
          delayed_scaling(DType::bf16),
          delayed_scaling(DType::f16),
          current_scaling(DType::bf16),
          current_scaling(DType::f16),
          current_scaling(DType::bf16, "nemotron_h_", 2),
          current_scaling(DType::bf16, "nanov2_", 2, Fp8Scaling::blockwise),
          subchannel_scaling(DType::bf16),
          subchannel_scaling(DType::f16),
          mxfp8(DType::bf16),
          mxfp8(DType::f16),
          nvfp4()};
}

Recipe Recipe::named(const std::string& name, const std::vector<Recipe>& own) {
  std::vector<Recipe> recipes = built_in();
  recipes.insert(recipes.begin(), own.begin(), own.end());
  const std::string wanted = canonical(name);
  detail::Words names;
  for (const Recipe& recipe : recipes) {
    if (canonical(recipe.name) == wanted) return recipe;
    names.emplace_back(recipe.name);
  }
  detail::fail<ConfigError>("unknown recipe {}{} (known: {})", detail::excerpt(name),
                            detail::suggestion(wanted, names), detail::printable(detail::list_text(names)));
}

Recipe Recipe::for_compute_capability(int compute_capability, bool want_fp4) {
  require(compute_capability >= 30, "the compute capability", compute_capability, "written like 90, for 9.0");
  if (want_fp4) {
    require(compute_capability >= 100, "the compute capability",
            fmt::format("{}.{}", compute_capability / 10, compute_capability % 10), "at least 10.0 for FP4");
    return nvfp4();
  }
  if (compute_capability < 80) return mixed(DType::f16);  // no bf16 before Ampere
  if (compute_capability < 89) return mixed(DType::bf16);
  if (compute_capability < 90 || compute_capability >= 120) return current_scaling(DType::bf16);
  if (compute_capability >= 100) return mxfp8(DType::bf16);
  Recipe recipe = subchannel_scaling(DType::bf16);
  recipe.fp8 = Fp8Format::e4m3;
  return recipe;
}

void Recipe::validate() const {
  require(detail::printable(name) == name, "recipe.name", detail::excerpt(name), "printable");
  check_wide_types(*this);
  check_narrow_types(*this);
  check_ranges(*this);
}

DType Recipe::dtype() const {
  if (params_dtype) return *params_dtype;
  if (fp16) return DType::f16;
  return bf16 ? DType::bf16 : DType::f32;
}

TensorFormat Recipe::activation_format() const {
  if (fp4) return {*fp4, Scaling::nvfp4_1x16};
  if (!fp8) return {dtype()};
  return {fp8 == Fp8Format::hif8 ? DType::hif8 : DType::e4m3, activation_scaling(fp8_recipe)};
}

TensorFormat Recipe::weight_format() const {
  TensorFormat format = activation_format();
  if (fp4) format.scaling = fp4_recipe;
  if (format.scaling == Scaling::block_1x128) format.scaling = Scaling::block_128x128;
  return format;
}

TensorFormat Recipe::gradient_format() const {
  TensorFormat format = activation_format();
  if (fp8 == Fp8Format::hybrid) format.dtype = DType::e5m2;
  return format;
}

int Recipe::token_alignment() const {
  if (!low_precision()) return 1;
  return activation_format().scaling == Scaling::mxfp8 ? 32 : 16;
}

void Config::set_recipe(const Recipe& new_recipe) {
  new_recipe.validate();
  recipe = new_recipe;

  loss_scale = {};
  loss_scale.dynamic = recipe.fp16 && !recipe.loss_scale;
  loss_scale.initial = loss_scale.dynamic ? recipe.initial_loss_scale : recipe.loss_scale.value_or(1);
  loss_scale.min = recipe.min_loss_scale;
  loss_scale.max = std::max(loss_scale.max, loss_scale.initial);
  loss_scale.window = recipe.loss_scale_window;
  loss_scale.hysteresis = recipe.hysteresis;

  delayed_scaling = {recipe.fp8_margin, recipe.fp8_amax_history_len, recipe.fp8_amax_most_recent};
  communication_dtype = recipe.grad_reduce_in_fp32 ? DType::f32 : recipe.dtype();
}

}  // namespace fp8opt
