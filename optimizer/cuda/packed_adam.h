// Adam on packed moments, with the bits of optimizer/cpu/packed_update.cpp.
#pragma once

#include <cstdint>

#include "fp8opt/detail/optimizer/cuda/update_round.h"

namespace fp8opt::detail {

namespace scalar {
#define FP8OPT_LANE FP8OPT_HOST_DEVICE static inline
#include "fp8opt/detail/optimizer/packed_adam-inl.h"
#undef FP8OPT_LANE
}  // namespace scalar

namespace gpu {

// The moments of a thread's run. The whole warp has to take part.
template <class Run>
class PackedMoments {
 public:
  using Values = float[kHeld];

  // The directions' codes are the words of both.
  FP8OPT_DEVICE PackedMoments(const UpdateScalars& scalars, Run run, Codes<kHeld>& directions,
                              Codes<kHeld>& roots)
      : scalars_(scalars),
        run_(run),
        words_(directions.words),
        direction_code_(directions.scale_code),
        root_code_(roots.scale_code) {}

  // Replaces the codes, and moves the masters.
  FP8OPT_DEVICE void advance(bool decoupled, const Rounding& rounding, Values& grad, Values& master) {
    const RuleStep<float>& step = scalars_.step;
    if (!decoupled && step.weight_decay != 0) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) grad[i] = scalar::mul_add(step.weight_decay, master[i], grad[i]);
      clear_tail(grad, run_);
    }
    Values m;
    Values root;
    advance_moments(grad, m, root);
    std::uint32_t root_amax = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) root_amax = scalar::max_bits(root_amax, scalar::to_bits(root[i]));
    root_amax = max_across<kLanesOfBlock>(root_amax);
    Values direction;
    round_roots_and_divide(rounding, root_amax, m, root, direction);
    direction_code_ = scalar::direction_scale_code(
        max_across<kLanesOfBlock>(scalar::to_bits(amax_of(direction))), root_amax);
    round_directions_and_move(rounding, decoupled ? step.weight_decay : 0, direction, master);
    mark_if_not_finite();
  }

 private:
  static constexpr int kWords = kHeld / 2;

  FP8OPT_DEVICE static float twin(scalar::Twins twins, int i) { return i % 2 == 0 ? twins.even : twins.odd; }

  FP8OPT_DEVICE void advance_moments(const Values& grad, Values& m, Values& root) const {
    const RuleStep<float>& step = scalars_.step;
    const float unit = scalar::decayed_unit(step, direction_code_);
    const std::uint32_t leasts = scalar::least_roots(root_code_);
    Values v;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const scalar::Moments moments =
          scalar::advance_packed(step, scalars_.packed, twin(scalar::decode_counts(words_[i / 2]), i), unit,
                                 twin(scalar::decode_roots(words_[i / 2], leasts), i), grad[i]);
      m[i] = moments.m;
      v[i] = moments.v;
    }
    square_roots(root, v);
  }

  FP8OPT_DEVICE void round_roots_and_divide(const Rounding& rounding, std::uint32_t root_amax,
                                            const Values& m, Values& root, Values& direction) {
    root_code_ = scalar::root_scale_code(root_amax);
    Values denominator;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      root[i] = scalar::rounded_root(root[i], scalar::least_root(root_code_),
                                     scalar::root_dither(rounding.noise_at(Run::offset(i))));
      denominator[i] = scalar::add(root[i], scalars_.packed.offset);
    }
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      words_[word] =
          scalar::root_fields({root[2 * word], root[2 * word + 1]}, scalar::least_roots(root_code_));
    }
    quotients(direction, m, denominator);
  }

  FP8OPT_DEVICE void round_directions_and_move(const Rounding& rounding, float weight_decay,
                                               const Values& direction, Values& master) {
    const PackedStep& packed = scalars_.packed;
    const float payback = scalar::payback_unit(packed, direction_code_);
    Values count;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      count[i] = scalar::anchored_count(direction[i], scalar::e8m0_inverse(direction_code_),
                                        scalar::direction_dither(rounding.noise_at(Run::offset(i))));
      master[i] =
          scalar::move_master(master[i], scalar::packed_movement(packed, direction[i], count[i], payback),
                              scalars_.step.lr, weight_decay);
    }
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      words_[word] = scalar::with_counts(words_[word], {count[2 * word], count[2 * word + 1]});
    }
  }

  FP8OPT_DEVICE void mark_if_not_finite() {
    const bool is_finite = direction_code_ != scalar::kNanScaleCode;
#pragma unroll
    for (int word = 0; word < kWords; ++word) words_[word] = is_finite ? words_[word] : 0xFFFFFFFF;
    root_code_ = is_finite ? root_code_ : scalar::kNanScaleCode;
  }

  const UpdateScalars& scalars_;
  Run run_;
  std::uint32_t (&words_)[kHeld];
  std::uint32_t& direction_code_;
  std::uint32_t& root_code_;
};

}  // namespace gpu
}  // namespace fp8opt::detail
