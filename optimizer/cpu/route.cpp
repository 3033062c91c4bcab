#include "optimizer/cpu/route.h"

#include <algorithm>

#include "fp8opt/detail/optimizer/rules.h"
#include "fp8opt/detail/tensor/scales.h"
#include "fp8opt/rule.h"
#include "optimizer/cpu/gradient_scales.h"

namespace fp8opt::detail {
namespace {

int first_array_of(const Rule& rule, SlotKind kind) {
  const auto slot = std::ranges::find(rule.slots, kind, &Slot::kind);
  return slot == rule.slots.end() ? kMaster : 1 + static_cast<int>(slot - rule.slots.begin());
}

FusedRule fused_rule(const Rule& rule) {
  const auto kernel = rule.compiled.cpu_kernel;
  if (kernel == cpu_rule_kernel<AdamRule<true>>) return FusedRule::adamw;
  if (kernel == cpu_rule_kernel<SgdRule>) return FusedRule::sgd;
  if (kernel == cpu_rule_kernel<MomentumRule>) return FusedRule::momentum;
  return kernel == cpu_rule_kernel<LionRule> ? FusedRule::lion : FusedRule::none;
}

// Then a beta times a block's scale is never subnormal, and the kernel may multiply them first.
bool folds_into_scale(float beta) { return beta == 0 || beta >= 0x1p-20F; }

// Then any FP8 number times or over the scale is a normal float.
bool is_moderate(float scale) { return scale >= 0x1p-100F && scale <= 0x1p100F; }

// The kernels multiply only FP8 by its scale.
bool can_read(const TensorRef& tensor) {
  if (tensor.scale_inv == nullptr || *tensor.scale_inv == 1) return true;
  return is_among(tensor.storage(), set_of(DType::e4m3, DType::e5m2)) && is_moderate(*tensor.scale_inv);
}

// Whether a kernel can write this weight with this scale.
bool can_write(const TensorRef& weight, float scale) {
  return format_of(weight.dtype).bits >= 16 ? scale == 1
                                            : is_moderate(scale) && scale == round_down_to_pow2(scale);
}

}  // namespace

Router::Router(InstructionSet instruction_set, const Rule& rule)
    : kernels_(fused_kernels(instruction_set)),
      rule_(fused_rule(rule)),
      array_count_(1 + static_cast<int>(rule.slots.size())),
      momentum_(first_array_of(rule, SlotKind::momentum)),
      variance_(first_array_of(rule, SlotKind::variance)) {}

UpdateRoute Router::route(const ParameterPlan& parameter, const UpdateScalars& scalars) const {
  UpdateRoute route;
  if (kernels_ == nullptr) return route;
  const TensorRef& grad = parameter.grad;
  if (has_blocks(grad.scaling) ? has_foldable_scales(grad, scalars.grad_factor) : can_read(grad))
    route.take_gradient = kernels_->decode_gradient(grad.storage());
  route.grad_in_place = route.take_gradient != nullptr;
  if (parameter.master.storage() == Storage::f32) route.in_place = kMasterBit;
  if (route_slots(parameter, scalars, route)) route_master(parameter, scalars, route);
  route_scaled(parameter, scalars, route);
  return route;
}

// Returns whether the rule's own kernels know its slots.
bool Router::route_slots(const ParameterPlan& parameter, const UpdateScalars& scalars,
                         UpdateRoute& route) const {
  if (rule_ == FusedRule::none) return false;
  const Storage m = parameter.slots[0].storage();
  if (rule_ != FusedRule::adamw) return array_count_ == 1 || m == Storage::momentum_8;

  if (!folds_into_scale(scalars.step.beta1) || !folds_into_scale(scalars.step.beta2)) return false;
  const Storage grad = route.grad_in_place ? parameter.grad.storage() : Storage::f32;
  const TileKernel advance_moments = kernels_->advance_moments(grad, m, parameter.slots[1].storage());
  if (advance_moments == nullptr) return false;
  route.take_gradient = advance_moments;
  if (m == Storage::f32) route.in_place |= 0b110;
  return true;
}

void Router::route_master(const ParameterPlan& parameter, const UpdateScalars& scalars,
                          UpdateRoute& route) const {
  const Storage master = parameter.master.storage();
  const bool writable = can_write(parameter.weight, scalars.weight_scale);
  if (parameter.policy.weight == WeightWrite::with_master && writable) {
    route.advance_master = kernels_->advance_master(rule_, master, parameter.weight.storage());
    if (route.advance_master != nullptr) {
      route.fused |= kWeightBit;
      return;
    }
  }

  const bool suits = !parameter.weight_is_master() || (writable && can_read(parameter.master));
  if (master != Storage::f32 && suits)
    route.advance_master = kernels_->advance_master(rule_, master, Storage::none);
  if (route.advance_master != nullptr) {
    route.fused |= kMasterBit;
    route.store_own_master = kernels_->store_own_master(master, scalars.feedback_gain != 0);
  } else {
    route.advance_master = kernels_->advance_master(rule_, Storage::f32, Storage::none);
  }
}

// Arrays with block scales have kernels of their own, under any rule.
void Router::route_scaled(const ParameterPlan& parameter, const UpdateScalars& scalars,
                          UpdateRoute& route) const {
  const auto take = [&](int array) {
    const Storage storage = state_of(parameter, array).storage();
    const ArrayKernel decode = kernels_->decode(storage);
    if (decode == nullptr) return Storage::f32;
    if (route.advance_master == nullptr) route.decode[array] = decode;
    route.committed |= 1U << array;
    return storage;
  };
  const Storage master = take(kMaster);
  const Storage m = momentum_ != kMaster ? take(momentum_) : Storage::f32;
  const Storage v = variance_ != kMaster ? take(variance_) : Storage::f32;
  if (route.committed == 0) return;

  route.measure = kernels_->measure;
  if (route.advance_master == nullptr) {
    route.unmeasured = route.committed;
  } else if (scalars.feedback_gain != 0 && route.store_own_master == nullptr) {
    route.unmeasured = 1U << momentum_;  // the tile operations feed the error back
  }
  if (parameter.policy.weight == WeightWrite::with_master &&
      parameter.weight.scaling == Scaling::tensor_pow2) {
    route.commit = kernels_->commit(master, m, v, parameter.weight.storage());
  }
  if (route.commit != nullptr) {
    route.committed |= kWeightBit;
  } else {
    route.commit = kernels_->commit(master, m, v, Storage::none);
  }
  FP8OPT_CHECK(route.commit != nullptr);
  route.fused |= route.committed;
}

}  // namespace fp8opt::detail
