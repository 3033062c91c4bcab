#include "optimizer/cpu/packed_update.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "fp8opt/detail/optimizer/weight_scale.h"
#include "fp8opt/rule.h"
#include "optimizer/cpu/gradient_scales.h"

namespace fp8opt::detail {
namespace {

// It has the form of a rule, with the gradient in the weight's place.
struct AddDecay {
  static constexpr std::array<Slot, 0> slots{};

  template <class Real>
  FP8OPT_INLINE void operator()(const RuleStep<Real>& step, Real& grad, const Real& master,
                                Real* /*state*/) const {
    grad = fma(step.weight_decay, master, grad);
  }
};

}  // namespace

// Takes spans along one route.
class PackedUpdate::Pass {
 public:
  Pass(const PackedUpdate& update, const ParameterPlan& parameter, const UpdateScalars& scalars,
       PackedRoute route)
      : update_(update),
        parameter_(parameter),
        scalars_(scalars),
        ops_(update.caster_.tiles()),
        route_(route),
        advance_(packed_advance_for(update.instruction_set_,
                                    route.takes_grad ? parameter.grad.storage() : Storage::f32)),
        move_(packed_move_for(update.instruction_set_,
                              route.takes_master ? parameter.master.storage() : Storage::f32)) {
    const float* const scale_inv = parameter.grad.scale_inv;
    span_.grad_scale_inv = scale_inv != nullptr ? *scale_inv : 1;
    span_.grad_factor = route.takes_grad ? scalars.grad_factor : 1;
    span_.weight_decay = update.decoupled_ ? scalars.step.weight_decay : 0;
  }

  // Returns as PackedUpdate::run.
  std::uint32_t run(Range range) {
    for (std::int64_t begin = range.begin; begin < range.end; begin += kPackedSpan) {
      run_span({begin, std::min(begin + kPackedSpan, range.end)});
    }
    return amax_;
  }

 private:
  void run_span(Range range) {
    point_at(range);
    if (!route_.takes_grad) load_grads(range);
    if (!route_.takes_master) load_masters(range);

    // A last, partial block is padded with zeros, which raise no scale.
    std::uint8_t* const words = span_.words;
    const bool is_partial = range.size() % kStateBlock != 0;
    std::uint16_t padded[kStateBlock];
    if (is_partial) {
      std::memset(padded, 0, sizeof padded);
      span_.words = static_cast<std::uint8_t*>(std::memcpy(padded, words, range.size() * sizeof padded[0]));
    }
    advance_(span_, scalars_);
    const std::uint32_t amax = move_(span_, scalars_);
    if (is_partial) std::memcpy(words, padded, range.size() * sizeof padded[0]);

    const bool is_split = is_among(parameter_.master.storage(), kSplitStorages);
    if (!route_.takes_master) {
      store_masters(range);
    } else if (is_split && amax >= scalar::kInfinityBits) {
      load_masters(range);  // storing them again gives each NaN the one code that all backends agree on
      store_masters(range);
    } else {
      amax_ = std::max(amax_, amax);
      if (parameter_.policy.weight == WeightWrite::with_master && !route_.takes_weight) load_masters(range);
    }
    if (parameter_.policy.weight == WeightWrite::with_master && !route_.takes_weight) {
      for_each_part(range, [&](TileSpan tile, std::int64_t at) {
        ops_.store(parameter_.weight, tile, {.scale = scalars_.weight_scale}, masters_ + at);
      });
    }
  }

  void point_at(Range range) {
    const TensorRef& master = parameter_.master;
    span_.blocks = static_cast<int>(ceil_div(range.size(), kStateBlock));
    for (int block = 0; block < span_.blocks; ++block) {
      span_.whole_index[block] =
          static_cast<std::uint32_t>(parameter_.placement.whole_index(range.begin + block * kStateBlock));
    }
    span_.grad = route_.takes_grad ? parameter_.grad.codes_at(range.begin) : bytes_of(grads_);
    if (route_.takes_grad && has_blocks(parameter_.grad.scaling))
      span_.grad_scales = parameter_.grad.flat_scale_at(range.begin);
    span_.words = parameter_.slots[0].codes_at(range.begin);
    span_.direction_scales = parameter_.slots[0].flat_scale_at(range.begin);
    span_.root_scales = parameter_.slots[1].flat_scale_at(range.begin);
    span_.master = route_.takes_master ? master.codes_at(range.begin) : bytes_of(masters_);
    span_.master_extra = master.remainder != nullptr      ? master.remainder_at(range.begin)
                         : master.block_scales != nullptr ? master.flat_scale_at(range.begin)
                                                          : nullptr;
    span_.weight = route_.takes_weight ? parameter_.weight.codes_at(range.begin) : nullptr;
  }

  // Calls body(tile, its offset in the span).
  template <class Body>
  static void for_each_part(Range range, const Body& body) {
    for_each_tile(range, [&](TileSpan tile) { body(tile, tile.begin - range.begin); });
  }

  void load_grads(Range range) {
    for_each_part(range, [&](TileSpan tile, std::int64_t at) {
      update_.caster_.load(parameter_.grad, tile, scalars_.grad_factor, grads_ + at);
    });
    if (update_.decoupled_ || scalars_.step.weight_decay == 0) return;
    load_masters(range);
    const AddDecay rule;
    update_.add_decay_(&rule, scalars_.step, grads_, masters_, nullptr, 0,
                       round_up(range.size(), kStateBlock));
  }

  void load_masters(Range range) {
    for_each_part(
        range, [&](TileSpan tile, std::int64_t at) { ops_.load(parameter_.master, tile, 1, masters_ + at); });
  }

  // Leaves what was stored in their place.
  void store_masters(Range range) {
    const TileRounding rounding{
        .stochastic = true, .noise = scalars_.noise, .placement = parameter_.placement, .read_back = true};
    for_each_part(range, [&](TileSpan tile, std::int64_t at) {
      ops_.store(parameter_.master, tile, rounding, masters_ + at);
      if (has_tensor_scale(parameter_)) amax_ = std::max(amax_, ops_.amax_bits(masters_ + at, tile.padded()));
    });
  }

  const PackedUpdate& update_;
  const ParameterPlan& parameter_;
  const UpdateScalars& scalars_;
  const TileOps& ops_;
  PackedRoute route_;
  PackedAdvance advance_;
  PackedMove move_;
  std::uint32_t amax_ = 0;
  PackedSpan span_;
  alignas(64) float grads_[kPackedSpan];
  alignas(64) float masters_[kPackedSpan];
};

PackedUpdate::PackedUpdate(InstructionSet instruction_set, bool decoupled)
    : instruction_set_(instruction_set),
      caster_(instruction_set),
      decoupled_(decoupled),
      add_decay_(cpu_rule_kernel<AddDecay>(instruction_set)) {}

PackedRoute PackedUpdate::route(const ParameterPlan& parameter, const UpdateScalars& scalars) const {
  const TensorRef& grad = parameter.grad;
  const float scale_inv = grad.scale_inv != nullptr ? *grad.scale_inv : 1;
  // The kernel multiplies the scale of E4M3 by 2^8.
  const bool takes_scale = format_of(grad.dtype).bits == 8 ? is_finite(scale_inv * 0x1p8F) : scale_inv == 1;
  PackedRoute route;
  route.takes_grad =
      (has_blocks(grad.scaling) ? has_foldable_scales(grad, scalars.grad_factor) : takes_scale) &&
      (decoupled_ || scalars.step.weight_decay == 0) &&
      packed_advance_for(instruction_set_, grad.storage()) != nullptr;
  route.takes_master = packed_move_for(instruction_set_, parameter.master.storage()) != nullptr;
  // Where a master is not finite or has outgrown the scale, it leaves the weight to the recast.
  route.takes_weight = route.takes_master && parameter.policy.weight == WeightWrite::with_master &&
                       parameter.weight.dtype == DType::e4m3 &&
                       parameter.weight.scaling == Scaling::tensor_pow2 && has_tensor_scale(parameter);
  return route;
}

std::uint32_t PackedUpdate::run(const ParameterPlan& parameter, const UpdateScalars& scalars,
                                Range range) const {
  FP8OPT_CHECK(range.begin % granule_of(parameter.weight) == 0);
  const std::int64_t tail = range.end - range.size() % kStateBlock;
  std::uint32_t amax = Pass(*this, parameter, scalars, route(parameter, scalars)).run({range.begin, tail});
  if (tail != range.end) amax = std::max(amax, Pass(*this, parameter, scalars, {}).run({tail, range.end}));
  if (parameter.policy.weight == WeightWrite::after_range)
    caster_.cast(parameter.master, parameter.weight, range, {});
  return amax;
}

}  // namespace fp8opt::detail
