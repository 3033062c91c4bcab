// Says which storages each stage is compiled for.
#include "optimizer/cpu/fused.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "fp8opt/detail/optimizer/error_feedback.h"
#include "fp8opt/detail/optimizer/rules.h"
#include "fp8opt/detail/real.h"
#include "tensor/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimizer/cpu/fused.cpp"
#include <hwy/foreach_target.h>

#include "tensor/cpu/integers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8opt::detail::HWY_NAMESPACE {
namespace {

#if (HWY_TARGET & FP8OPT_VECTOR_TARGETS) != 0

using enum DType;

constexpr int kBlocks = kTileBlocks;

// Each of these uses those before it.
#include "optimizer/cpu/block_numbers-inl.h"
#include "optimizer/cpu/decode-inl.h"
//
#include "optimizer/cpu/master-inl.h"
//
#include "optimizer/cpu/advance-inl.h"
#include "optimizer/cpu/commit-inl.h"
#include "optimizer/cpu/own_master-inl.h"

constexpr StorageSet kFusedGradients = kCommonStorages | kScaledGradients;
constexpr StorageSet kFusedVariances = set_of(Storage::variance_16, Storage::variance_8);
constexpr StorageSet kScaledMasters = set_of(Storage::scaled_f16, Storage::scaled_i16);
constexpr StorageSet kFusedScaled = kScaledMasters | set_of(Storage::momentum_8) | kFusedVariances;
constexpr StorageSet kOwnMasters = set_of(bf16, e4m3);
constexpr StorageSet kFusedMasters =
    set_of(f32, Storage::split_bf16, Storage::split_bf16_8) | kScaledMasters | kOwnMasters;

template <class F>
using WriterOf =
    std::conditional_t<F::kScaled, ScaledWriter, std::conditional_t<F::kSplit, SplitWriter<F>, FloatWriter>>;

// kernel_of(Form<storage>{}), or null.
template <StorageSet Set, class KernelOf>
auto if_among(Storage storage, const KernelOf& kernel_of) {
  return is_among(storage, Set) ? visit<Set>(set_of(storage), kernel_of) : nullptr;
}

TileKernel choose_decode_gradient(Storage grad) {
  return if_among<kFusedGradients>(grad, [](auto form) { return &decode_gradient<decltype(form)>; });
}

template <class M, class V>
TileKernel moments_for(Storage grad) {
  return if_among<kFusedGradients>(grad, [](auto form) { return &advance_moments<decltype(form), M, V>; });
}

TileKernel choose_advance_moments(Storage grad, Storage m, Storage v) {
  if (m == Storage::f32 && v == Storage::f32) return moments_for<PlainForm<f32>, PlainForm<f32>>(grad);
  if (m != Storage::momentum_8) return nullptr;
  return if_among<kFusedVariances>(v, [&](auto form) { return moments_for<Momentum, decltype(form)>(grad); });
}

template <class Step>
TileKernel master_for(Storage master, Storage weight) {
  if (weight == Storage::none) {
    return if_among<kFusedMasters>(
        master, [](auto form) { return &advance_master<Step, decltype(form), WriterOf<decltype(form)>>; });
  }
  const bool is_known = master == Storage::f32 && weight == plain_storage(bf16);
  return is_known ? advance_master<Step, PlainForm<f32>, FloatAndWeightWriter> : nullptr;
}

TileKernel choose_advance_master(FusedRule rule, Storage master, Storage weight) {
  switch (rule) {
    case FusedRule::adamw: return master_for<AdamWeightStep>(master, weight);
    case FusedRule::sgd: return master_for<SgdStep>(master, weight);
    case FusedRule::momentum: return master_for<MomentumStep<MomentumRule>>(master, weight);
    case FusedRule::lion: return master_for<MomentumStep<LionRule>>(master, weight);
    default: return nullptr;
  }
}

ArrayKernel choose_decode(Storage storage) {
  return if_among<kFusedScaled>(storage, [](auto form) { return &decode_array<decltype(form)>; });
}

TileKernel choose_store_own_master(Storage master, bool feeds_back) {
  return if_among<kOwnMasters>(master, [&](auto form) {
    constexpr DType kCode = decltype(form)::kCode;
    return feeds_back ? &store_own_master<kCode, true> : &store_own_master<kCode, false>;
  });
}

template <class M, class V>
CommitKernel commit_for(Storage master, Storage weight) {
  if (weight == plain_storage(e4m3)) {
    return if_among<kScaledMasters>(master, [](auto form) { return &commit<decltype(form), M, V, true>; });
  }
  if (weight != Storage::none) return nullptr;
  if constexpr (M::kScaled || V::kScaled) {
    if (master == Storage::f32) return commit<PlainForm<f32>, M, V, false>;
  }
  return if_among<kScaledMasters>(master, [](auto form) { return &commit<decltype(form), M, V, false>; });
}

CommitKernel choose_commit(Storage master, Storage m, Storage v, Storage weight) {
  return if_among<set_of(f32, Storage::momentum_8)>(m, [&](auto m_form) {
    return if_among<set_of(f32) | kFusedVariances>(
        v, [&](auto v_form) { return commit_for<decltype(m_form), decltype(v_form)>(master, weight); });
  });
}

const FusedKernels* all_kernels() {
  static constexpr FusedKernels kKernels{
      choose_decode_gradient,  choose_advance_moments, choose_advance_master, choose_decode, measure,
      choose_store_own_master, choose_commit};
  return &kKernels;
}

#else

const FusedKernels* all_kernels() { return nullptr; }

#endif

}  // namespace
}  // namespace fp8opt::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8opt::detail {

const FusedKernels* fused_kernels(InstructionSet instruction_set) {
  return FP8OPT_FOR_INSTRUCTION_SET(instruction_set, all_kernels)();
}

}  // namespace fp8opt::detail
#endif
