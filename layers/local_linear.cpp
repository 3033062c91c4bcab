#include "layers/local_linear.h"

#include <cstring>
#include <numeric>
#include <utility>

#include "base/text.h"

namespace fp8opt::detail {
namespace {

// A saved state is this tag, the count of backward passes, and three amax histories of one length.
constexpr std::string_view kStateTag = "linear 1";
constexpr std::size_t kStateHeader = kStateTag.size() + sizeof(std::int64_t);

enum class Role : std::uint8_t { input, weight, gradient };

TensorFormat format_for(const LinearOptions& options, Role role) {
  const Recipe& recipe = options.recipe;
  if (!options.low_precision) return {recipe.dtype()};
  if (role == Role::input) return recipe.activation_format();
  return role == Role::weight ? recipe.weight_format() : recipe.gradient_format();
}

CasterSettings settings_for(const LinearOptions& options, Role role, void* stream) {
  const Recipe& recipe = options.recipe;
  recipe.validate();
  CasterSettings settings{format_for(options, role),
                          {recipe.fp8_margin, recipe.fp8_amax_history_len, recipe.fp8_amax_most_recent}};
  if (settings.format.dtype == DType::hif8 && role == Role::gradient)
    settings.amax_target = kHif8GradientTarget;

  // With the whole matrix's amax, its parts are rounded as they would be on one rank.
  const Split split = options.parallel.split;
  const Role unsplit = split == Split::row ? Role::gradient : Role::input;
  if (split != Split::none && role != unsplit) settings.ranks = {options.parallel.ranks.get(), stream};
  return settings;
}

// Ranks that hold different parts of a gradient must not round them with the same noise.
std::uint64_t noise_id_for(const LinearOptions& options) {
  std::uint64_t stream = options.parallel.split == Split::column ? options.parallel.ranks->rank() : 0;
  for (const unsigned char byte : options.name) stream = mix64(stream) ^ byte;
  return stream;
}

}  // namespace

LocalLinear::LocalLinear(Workspace& workspace, const LinearOptions& options, std::int64_t in,
                         std::int64_t out, std::string what)
    : workspace_(workspace),
      what_(std::move(what)),
      seed_(options.seed),
      noise_id_(noise_id_for(options)),
      input_(workspace, settings_for(options, Role::input, workspace.context().stream), what_),
      weight_(workspace, settings_for(options, Role::weight, workspace.context().stream), what_),
      grad_(workspace, settings_for(options, Role::gradient, workspace.context().stream), what_),
      is_fp4_(options.low_precision && options.recipe.fp4) {
  if (!options.recipe.fp8_wgrad) wide_.emplace(workspace, CasterSettings{{options.recipe.dtype()}}, what_);
  const std::int64_t multiple = std::lcm(input_.rules().size_multiple, is_fp4_ ? 2 : 1);
  if (in % multiple != 0 || out % multiple != 0) {
    fail(
        "{}: the weight on this rank is {} x {}, but {} products need both sides to be multiples of {}; pad "
        "the layer, or set LinearOptions::low_precision to false for it",
        what_, out, in, name_of(format_for(options, Role::weight).dtype), multiple);
  }
}

void LocalLinear::check_weight(const TensorRef& weight) const {
  const std::int64_t multiple = weight_.rules().address_multiple;
  if (weight_.has_format(weight) && reinterpret_cast<std::uintptr_t>(weight.data) % multiple != 0) {
    fail("{}: the weight at {} must be aligned to {} bytes", what_, weight.data, multiple);
  }
}

void LocalLinear::forward(const LinearCall& call) {
  const Scratch::Scope scope(workspace_.scratch());
  const TensorRef x = workspace_.padded(call.x, round_up(call.x.rows, input_.rules().size_multiple));
  workspace_.multiply({input_.by_rows(x), weight_.by_rows(call.weight), call.y, call.bias});
  count_product(call);
}

void LocalLinear::backward(const LinearCall& call) {
  if (call.x.rows == 0) {
    if (call.accumulate) return;
    workspace_.zero(call.weight_grad);
    workspace_.zero(call.bias_grad);
    return;
  }
  const Scratch::Scope scope(workspace_.scratch());
  const std::int64_t multiple = std::lcm(input_.rules().size_multiple, is_fp4_ ? kHadamardRun : 1);
  const TensorRef dy = workspace_.padded(call.y, round_up(call.y.rows, multiple));

  std::optional<Operand> dy_by_rows;
  if (!call.dx.empty()) {
    dy_by_rows = grad_.by_rows(dy, noise(0));
    input_gradient(*dy_by_rows, call);
  }
  if (!call.weight_grad.empty()) weight_gradient(workspace_.padded(call.x, dy.rows), dy, dy_by_rows, call);
  if (!call.bias_grad.empty()) workspace_.sum_rows(call.y, call.bias_grad, call.accumulate);

  input_.advance(call.x);
  weight_.advance(call.weight);
  grad_.advance(call.y);
  ++backward_passes_;
}

void LocalLinear::input_gradient(const Operand& dy, const LinearCall& call) {
  const Scratch::Scope scope(workspace_.scratch());
  const Operand weight =
      call.transposed.empty() ? weight_.by_columns(call.weight) : weight_.by_rows(call.transposed);
  workspace_.multiply({dy, weight, call.dx});
  count_product(call);
}

void LocalLinear::weight_gradient(const TensorRef& x, const TensorRef& dy,
                                  const std::optional<Operand>& dy_by_rows, const LinearCall& call) {
  Product product{.result = call.weight_grad, .accumulate = call.accumulate};
  if (wide_) {
    product.left = wide_->by_columns(dy);
    product.right = wide_->by_columns(x);
  } else {
    const bool reuse = dy_by_rows && grad_.serves_both_ways();
    product.left = reuse ? Operand{dy_by_rows->tensor, true} : grad_.by_columns(dy, noise(1), is_fp4_);
    product.right = input_.by_columns(x, {}, is_fp4_);
  }
  workspace_.multiply(product);
  count_product(call);
}

void LocalLinear::count_product(const LinearCall& call) {
  workspace_.flops().add_product(call.x.rows, call.weight.rows, call.weight.cols);
}

std::optional<NoiseKey> LocalLinear::noise(int use) const {
  if (!is_fp4_) return std::nullopt;
  return noise_key(seed_, noise_id_, 2 * backward_passes_ + use);
}

std::string LocalLinear::save_state() const {
  std::string bytes(kStateTag);
  bytes.append(reinterpret_cast<const char*>(&backward_passes_), sizeof backward_passes_);
  for (const OperandCaster* caster : {&input_, &weight_, &grad_}) {
    bytes += caster->quantizer().save();
  }
  return bytes;
}

void LocalLinear::load_state(std::string_view bytes) {
  const std::string before = save_state();
  if (!bytes.starts_with(kStateTag))
    fail<CheckpointError>("{}: load_state was given bytes that do not come from a layer's save_state", what_);
  if (bytes.size() != before.size()) {
    fail<CheckpointError>(
        "{}: the saved state has {} bytes, but this layer's has {}; load it into a layer with the recipe and "
        "the fp8_amax_history_len that it was saved with",
        what_, bytes.size(), before.size());
  }
  try {
    adopt_state(bytes);
  } catch (const ArgumentError& error) {
    adopt_state(before);
    fail<CheckpointError>("{}: {}", what_, error.what());
  }
}

void LocalLinear::adopt_state(std::string_view bytes) {
  std::memcpy(&backward_passes_, bytes.data() + kStateTag.size(), sizeof backward_passes_);
  if (backward_passes_ < 0 || backward_passes_ > kMaxElements) {
    fail("the saved state is damaged: it counts {} backward passes", backward_passes_);
  }
  bytes.remove_prefix(kStateHeader);
  const std::size_t length = bytes.size() / 3;
  for (OperandCaster* caster : {&input_, &weight_, &grad_}) {
    caster->quantizer().load({bytes.begin(), bytes.begin() + length});
    bytes.remove_prefix(length);
  }
}

}  // namespace fp8opt::detail
